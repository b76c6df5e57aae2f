"""Chains with breakpoints."""

import operator
from typing import Annotated, TypedDict

from langgraph.graph import START, StateGraph


class State(TypedDict):
    ran: Annotated[list, operator.add]


def _chain(**breakpoints):
    builder = StateGraph(State).add_edge(START, "draft")
    for name in ("draft", "check", "pay"):
        builder.add_node(
            name, lambda _, name=name: {"ran": [name]}, metadata={"timetravel_safe": True}
        )
    return builder.add_edge("draft", "check").add_edge("check", "pay").compile(**breakpoints)


ahead = _chain(interrupt_before=["check", "pay"])
behind = _chain(interrupt_after=["draft", "check"])
everywhere = _chain(interrupt_before="*")
nested = StateGraph(State).add_node("inner", ahead).add_edge(START, "inner").compile()
