"""Inspect, correct and resume LangGraph threads."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from timetravel.sources.checkpointer.saver import Checkpointer as Checkpointer

# Of both distributions: timetravel-dashboard, and timetravel-client, which is a part of it.
__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    """Lazy, so that importing `timetravel.client` loads no Django."""
    if name != "Checkpointer":
        raise AttributeError(f"module 'timetravel' has no attribute {name!r}")
    # A runner and an editable client have the server's modules, but not what those import.
    if not all(map(find_spec, ("timetravel.sources", "django", "environ", "csp"))):
        raise ImportError(
            "timetravel.Checkpointer needs the server: install timetravel-dashboard in place of "
            "timetravel-client, or keep your own saver and wrap it in timetravel.client.mirror."
        )
    return import_module("timetravel.sources.checkpointer.saver").Checkpointer
