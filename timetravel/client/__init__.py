"""What agents import. It loads no Django."""

from timetravel.formats.signatures import BadSignature, verify_webhook

from .application import Application
from .events import Event, FeedPage, Pending
from .handing import NotApplied
from .log_handler import LogHandler
from .log_stamps import LogFilter, bind, log_context
from .mirroring import Mirror, mirror
from .pushing import Pushed, apush, push
from .transport import PushError

__all__ = [
    "Application",
    "BadSignature",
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
    "log_context",
    "mirror",
    "push",
    "verify_webhook",
]
