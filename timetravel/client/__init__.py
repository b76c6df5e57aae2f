"""What agents import. It loads no Django."""

from .mirroring import Mirror, mirror
from .pushing import Pushed, apush, push
from .transport import PushError

__all__ = ["Mirror", "PushError", "Pushed", "apush", "mirror", "push"]
