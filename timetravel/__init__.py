"""Inspect, correct and resume LangGraph threads."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from timetravel.sources.checkpointer.saver import Checkpointer as Checkpointer


def __getattr__(name: str) -> Any:
    """Lazy, so that importing `timetravel.client` loads no Django."""
    if name == "Checkpointer":
        return import_module("timetravel.sources.checkpointer.saver").Checkpointer
    raise AttributeError(f"module 'timetravel' has no attribute {name!r}")
