"""Periodic work: collecting the figures, and raising alarms."""

from collections.abc import Callable

from timetravel.models import Source

from .alarms import watch
from .collector import CollectorLock, count_runs, count_threads, sample_levels


def take_stock() -> None:
    if (lock := CollectorLock.take()) is None:
        return
    with lock.working():
        sources = list(Source.objects.exclude(kind=Source.Kind.EXPERIMENTS))
        try:
            count_runs(lock)
            count_threads(lock, sources)
        finally:  # a fault in counting must not silence the alarms
            sample_levels(lock, sources)
            watch(lock, sources)


TASKS: list[tuple[float, Callable[[], object]]] = [(5, take_stock)]
