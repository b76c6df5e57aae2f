from collections.abc import Callable

from .managing import forget_old
from .sending import send_due

CHORES: list[tuple[float, Callable[[], object]]] = [(0.5, send_due), (3600, forget_old)]
