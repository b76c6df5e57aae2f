from collections.abc import Callable

from timetravel.models import Source

from .alarms import watch
from .collector import CollectorLock, count_runs, count_threads
from .figures import sample_levels


def take_stock() -> None:
    if (turn := CollectorLock.take()) is None:
        return
    with turn.held():
        sources = list(Source.objects.exclude(kind=Source.Kind.EXPERIMENTS))
        try:
            count_runs(turn)
            count_threads(turn, sources)
        finally:  # a fault in counting must not silence the alarms
            sample_levels(turn, sources)
            watch(turn, sources)


TASKS: list[tuple[float, Callable[[], object]]] = [(5, take_stock)]
