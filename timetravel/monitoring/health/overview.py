"""The figures that one actor may see."""

from timetravel import conf
from timetravel.archive.queries import listed_sources
from timetravel.archive.rollups import WINDOWS
from timetravel.audit.events import Actor
from timetravel.errors import Invalid
from timetravel.models import Source

from .figures import Figures
from .thresholds import ThresholdResult, ThresholdState, check_thresholds


def figures_for(actor: Actor, *, source: str = "", window: str = "") -> Figures:
    """By default of all the actor's sources, over the window that alarms use."""
    window, sources = window or conf.current().health.window, list(listed_sources(actor))
    if window not in WINDOWS:
        raise Invalid(f"window must be one of {', '.join(WINDOWS)}.", field="window")
    if source and not (sources := [found for found in sources if found.name == source]):
        raise Source.DoesNotExist
    return Figures.read(sources, WINDOWS[window])


def crossings(figures: Figures) -> list[tuple[Source, ThresholdResult]]:
    """Source by source, as alarms judge them: a sum can meet a target that one source misses."""
    return [
        (source, verdict)
        for source in figures.sources
        if source.kind != Source.Kind.UPLOAD
        for verdict in check_thresholds(figures.of(source))
        if verdict.state == ThresholdState.CROSSED
    ]
