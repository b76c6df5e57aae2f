"""A graph written for Agent Inbox: it books a call once a person has seen the invitation."""

from typing import TypedDict

from langgraph.graph import START, StateGraph
from langgraph.types import interrupt

from .marks import add_safe_sequence


class Outreach(TypedDict, total=False):
    account_id: str
    invitation: dict[str, str | int]
    booked: str


def draft_invitation(state: Outreach) -> Outreach:
    return {"invitation": {"topic": "Moving to the annual plan", "day": "Tuesday", "minutes": 30}}


def book_call(state: Outreach) -> Outreach:
    request = {
        "action_request": {"action": "book_call", "args": state["invitation"]},
        "config": {f"allow_{kind}": True for kind in ("accept", "edit", "respond", "ignore")},
        "description": f"**{state['account_id']}** has looked at the pricing page seven times.",
    }
    (answer,) = interrupt([request])
    if answer["type"] in ("accept", "edit"):
        args = answer["args"]["args"]
        return {"booked": f"{args['topic']}, {args['day']}, {int(args['minutes'])} minutes"}
    return {"booked": f"Not booked. {answer['args'] or ''}".strip()}


builder = StateGraph(Outreach)
add_safe_sequence(builder, draft_invitation, book_call)
graph = builder.add_edge(START, "draft_invitation").compile(name="outreach")
