from collections.abc import Callable

from .confirming import confirm_taken

CHORES: list[tuple[float, Callable[[], object]]] = [(1, confirm_taken)]
