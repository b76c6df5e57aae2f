"""What agents import. It loads no Django."""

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
