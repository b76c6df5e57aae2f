"""What agents import. It loads no Django, and each name loads only the module that has it."""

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


def __dir__() -> list[str]:
    return __all__


if not TYPE_CHECKING:  # or a type checker would take any misspelt name for an export

    def __getattr__(name: str) -> Any:
        for module, names in _MODULES.items():
            if name in names:
                globals()[name] = value = getattr(import_module(module, __name__), name)
                return value
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
