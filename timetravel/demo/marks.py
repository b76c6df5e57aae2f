"""Marking the demo's nodes as safe, so that experiments run them without a set-up."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

from langgraph.graph import StateGraph

SAFE = {"timetravel_safe": True}


def add_safe_sequence(builder: StateGraph[Any, Any, Any, Any], *nodes: Callable[..., Any]) -> None:
    """Like `add_sequence`, for nodes that have no effect outside the state."""
    for node in nodes:
        builder.add_node(node, metadata=SAFE)
    for first, second in pairwise(nodes):
        builder.add_edge(first.__name__, second.__name__)
