from collections.abc import Callable

from django.utils import timezone

from timetravel.executor.ending import PREVIEW_LIFETIME
from timetravel.models import Run


def clear_previews() -> None:
    before = timezone.now() - PREVIEW_LIFETIME
    old = Run.objects.filter(kind=Run.Kind.OPERATION, live=False, created_at__lt=before)
    if old.exists():
        old.delete()


CHORES: list[tuple[float, Callable[[], object]]] = [(60, clear_previews)]
