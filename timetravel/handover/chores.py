from collections.abc import Callable

from .alerting import alert_untaken
from .confirming import confirm_taken

CHORES: list[tuple[float, Callable[[], object]]] = [(1, confirm_taken), (5, alert_untaken)]
