"""Scoring a sales lead, with weights and a threshold that are worth experimenting on."""

from typing import Literal, TypedDict

from langgraph.graph import START, StateGraph

from .marks import add_safe_sequence


class Lead(TypedDict, total=False):
    account_id: str
    seats: int
    active_days: int
    pricing_visits: int
    features: dict[str, float]
    weights: dict[str, float]
    score: float
    threshold: float
    tier: Literal["priority", "nurture"]
    summary: str


def load_policy(state: Lead) -> Lead:
    return {"weights": {"size": 0.5, "usage": 0.3, "interest": 0.2}, "threshold": 0.7}


def extract_features(state: Lead) -> Lead:
    features = {
        "size": state["seats"] / 200,
        "usage": state["active_days"] / 30,
        "interest": state["pricing_visits"] / 10,
    }
    return {"features": {name: round(min(value, 1.0), 2) for name, value in features.items()}}


def weigh_features(state: Lead) -> Lead:
    score = sum(state["weights"].get(name, 0) * value for name, value in state["features"].items())
    return {"score": round(score, 2)}


def assign_tier(state: Lead) -> Lead:
    measured = f"The score is {state['score']} against a threshold of {state['threshold']}"
    if state["score"] >= state["threshold"]:
        return {"tier": "priority", "summary": f"{measured}, so sales should call this week."}
    return {"tier": "nurture", "summary": f"{measured}, so the account gets the newsletter."}


builder = StateGraph(Lead)
add_safe_sequence(builder, load_policy, extract_features, weigh_features, assign_tier)
builder.add_edge(START, "load_policy")
graph = builder.compile(name="scoring")
