"""What agents import. It loads no Django."""

from .log_handler import LogHandler
from .log_stamps import LogFilter, bind, log_context
from .mirroring import Mirror, mirror
from .pushing import Pushed, apush, push
from .transport import PushError

__all__ = [
    "LogFilter",
    "LogHandler",
    "Mirror",
    "PushError",
    "Pushed",
    "apush",
    "bind",
    "log_context",
    "mirror",
    "push",
]
