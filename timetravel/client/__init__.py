"""What agents import. It loads no Django, and each name loads only the module that has it.

With all that it imports, this package is also the distribution timetravel-client.
"""

import re
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from timetravel.formats.signatures import BadSignature, verify_webhook
    from timetravel.runner.current import CurrentExperiment, current_experiment, in_experiment

    from .application import Application
    from .claims import AlreadyClaimed, claim
    from .client import Client
    from .events import Event, FeedPage, Pending
    from .handover import NotApplied
    from .http import ApiError, PushError
    from .logs import LogFilter, LogHandler, bind, log_context
    from .mirrors import Mirror, mirror
    from .pushes import Pushed, apush, push

__all__ = [
    "AlreadyClaimed",
    "ApiError",
    "Application",
    "BadSignature",
    "Client",
    "CurrentExperiment",
    "Event",
    "FeedPage",
    "LogFilter",
    "LogHandler",
    "Mirror",
    "NotApplied",
    "Pending",
    "PushError",
    "Pushed",
    "apush",
    "bind",
    "claim",
    "current_experiment",
    "in_experiment",
    "log_context",
    "mirror",
    "push",
    "verify_webhook",
]

_MODULES = {
    "timetravel.formats.signatures": ("BadSignature", "verify_webhook"),
    "timetravel.runner.current": ("CurrentExperiment", "current_experiment", "in_experiment"),
    ".application": ("Application",),
    ".claims": ("AlreadyClaimed", "claim"),
    ".client": ("Client",),
    ".events": ("Event", "FeedPage", "Pending"),
    ".handover": ("NotApplied",),
    ".http": ("ApiError", "PushError"),
    ".logs": ("LogFilter", "LogHandler", "bind", "log_context"),
    ".mirrors": ("Mirror", "mirror"),
    ".pushes": ("Pushed", "apush", "push"),
}


# The others need no LangGraph.
_FOR_GRAPHS = (".application", ".claims", ".handover", ".mirrors", ".pushes")
_OLDEST_LANGGRAPH = (0, 6)


def _require_langgraph(name: str) -> None:
    from importlib.metadata import PackageNotFoundError, version
    from importlib.util import find_spec

    try:
        found = version("langgraph")
    except PackageNotFoundError:
        if find_spec("langgraph") and find_spec("langgraph.pregel"):
            return  # a bundled application may have no metadata
        found = ""
    if tuple(map(int, re.findall(r"\d+", found)[:2])) < _OLDEST_LANGGRAPH:
        raise ImportError(
            f"timetravel.client.{name} needs LangGraph 0.6 or later, and this environment has "
            f"{found or 'none'}: pip install 'langgraph>=0.6'."
        )


def __dir__() -> list[str]:
    return __all__


if not TYPE_CHECKING:  # or a type checker would take any misspelt name for an export

    def __getattr__(name: str) -> Any:
        for module, names in _MODULES.items():
            if name in names:
                if module in _FOR_GRAPHS:
                    _require_langgraph(name)
                globals()[name] = value = getattr(import_module(module, __name__), name)
                return value
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
