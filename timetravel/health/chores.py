from collections.abc import Callable

from timetravel.models import Source

from .alarms import watch
from .levels import sample_levels
from .runs import count_runs
from .threads import count_threads
from .turns import Turn


def take_stock() -> None:
    if (turn := Turn.take()) is None:
        return
    with turn.held():
        sources = list(Source.objects.exclude(kind=Source.Kind.EXPERIMENTS))
        try:
            count_runs(turn)
            count_threads(turn, sources)
        finally:  # a fault in counting must not silence the alarms
            sample_levels(turn, sources)
            watch(turn, sources)


CHORES: list[tuple[float, Callable[[], object]]] = [(5, take_stock)]
