from collections.abc import Callable

from django.utils import timezone

from timetravel.models import Run

from .finish import PREVIEW_LIFETIME
from .handover import alert_untaken, confirm_taken


def clear_previews() -> None:
    before = timezone.now() - PREVIEW_LIFETIME
    old = Run.objects.filter(kind=Run.Kind.OPERATION, live=False, created_at__lt=before)
    if old.exists():
        old.delete()


TASKS: list[tuple[float, Callable[[], object]]] = [
    (1, confirm_taken),
    (5, alert_untaken),
    (60, clear_previews),
]
