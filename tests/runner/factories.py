"""Factories that need a key of the thread's config."""

from typing import TypedDict

from langchain_core.runnables import RunnableConfig
from langgraph.graph import START, StateGraph
from langgraph.types import interrupt


class State(TypedDict, total=False):
    outcome: str


def regional(config: RunnableConfig):
    region, safe = config["configurable"]["region"], {"timetravel_safe": True}
    builder = StateGraph(State).add_edge(START, "pack").add_edge("pack", "ship")
    builder.add_node("pack", lambda state: {"outcome": f"packed in {region}"}, metadata=safe)
    builder.add_node("ship", lambda s: {"outcome": f"{interrupt('Ship?')} {region}"}, metadata=safe)
    return builder.compile(interrupt_before=["ship"] if region == "us" else [])


def by_tenant(config):
    """Checkpoints do not keep a dict of the config, so only a hook can give it."""
    return regional({"configurable": config["configurable"]["tenant"]})


def tenant_hook(thread_id, metadata, state):
    return {"configurable": {"tenant": {"region": "eu"}}}


def keyless(config):
    regional(config)
    raise RuntimeError("No API key is set.")
