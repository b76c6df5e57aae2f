"""The periodic tasks of runs, each with its interval in seconds."""

from collections.abc import Callable

from .handover import alert_untaken, confirm_taken

TASKS: list[tuple[float, Callable[[], object]]] = [(1, confirm_taken), (5, alert_untaken)]
