"""What agents import. It loads no Django."""

from timetravel.formats.signatures import BadSignature, verify_webhook

from .application import Application
from .calling import ApiError
from .claims import AlreadyClaimed, claim
from .events import Event, FeedPage, Pending
from .experiments import CurrentExperiment, current_experiment, in_experiment
from .handing import NotApplied
from .log_handler import LogHandler
from .log_stamps import LogFilter, bind, log_context
from .mirroring import Mirror, mirror
from .pushing import Pushed, apush, push
from .remote import Client
from .transport import PushError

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
