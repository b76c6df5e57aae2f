"""The figures, read from the rollups. The number of queries is the same for any archive."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from django.db.models import Q, QuerySet

from timetravel import conf
from timetravel.archive.queries import listed_sources
from timetravel.archive.rollups import ALL_TIME, WINDOWS, Window, tally_of
from timetravel.audit.events import Actor
from timetravel.errors import Invalid
from timetravel.formats.measures import Tally
from timetravel.models import Bucket, Source, ThreadCount

from .collector import NODE_ERROR, NODE_TIME, SIZE, levels_of

DAY = 86400


@dataclass(frozen=True, slots=True)
class Growth:
    before: float
    per_day: float


@dataclass(frozen=True, slots=True)
class NodeFigures:
    name: str
    time: Tally
    errors: int

    @property
    def p50(self) -> float | None:
        return self.time.quantile(50)

    @property
    def p95(self) -> float | None:
        return self.time.quantile(95)


@dataclass(frozen=True)
class Figures:
    """All that is known of some sources over one window."""

    sources: Sequence[Source]
    window: Window
    now: float
    levels: dict[int, dict[str, float]]
    buckets: dict[str, list[Bucket]]  # in the window, by measure
    totals: list[Bucket]  # of all time
    sizes: list[Bucket]  # at every resolution

    @classmethod
    def read(cls, sources: Sequence[Source], window: Window) -> "Figures":
        now, ours = time.time(), Bucket.objects.filter(source__in=[s.pk for s in sources])
        recent = Q(span=window.span, start__gte=window.starts(now)[0])
        buckets: dict[str, list[Bucket]] = defaultdict(list)
        for bucket in ours.filter(recent):
            buckets[bucket.measure].append(bucket)
        totals, sizes = list(ours.filter(span=ALL_TIME)), list(ours.filter(measure=SIZE))
        return cls(sources, window, now, levels_of(sources), buckets, totals, sizes)

    def of(self, source: Source) -> "Figures":
        def own(buckets: list[Bucket]) -> list[Bucket]:
            return [bucket for bucket in buckets if bucket.source_id == source.pk]

        buckets = defaultdict(list, {name: own(found) for name, found in self.buckets.items()})
        levels = {source.pk: self.levels[source.pk]}
        totals, sizes = own(self.totals), own(self.sizes)
        return Figures([source], self.window, self.now, levels, buckets, totals, sizes)

    @property
    def starts(self) -> range:
        return self.window.starts(self.now)

    def tally(self, *measures: str) -> Tally:
        return _merged(bucket for measure in measures for bucket in self.buckets[measure])

    def by_label(self, measure: str) -> dict[str, Tally]:
        found: dict[str, Tally] = defaultdict(Tally)
        for bucket in self.buckets[measure]:
            found[bucket.label].add(tally_of(bucket))
        return dict(found)

    def over_time(
        self, value: Callable[[list[Bucket]], float | None], *measures: str
    ) -> list[float | None]:
        """A value for each period of the window, or None where nothing was measured."""
        found = defaultdict(list)
        for measure in measures:
            for bucket in self.buckets[measure]:
                found[bucket.start].append(bucket)
        return [value(found[start]) if found[start] else None for start in self.starts]

    def level(self, measure: str) -> list[float]:
        """The level now, for each source that has it."""
        return [levels[measure] for levels in self.levels.values() if measure in levels]

    def sampled(self, measure: str) -> list[float]:
        """The level as last sampled, for each source that has it."""
        return [bucket.last for bucket in self.totals if bucket.measure == measure]

    @property
    def nodes(self) -> list[NodeFigures]:
        """The nodes, those that fail most first, then those that take the most time in all."""
        times, errors = self.by_label(NODE_TIME), self.by_label(NODE_ERROR)
        found = [
            NodeFigures(name, times.get(name, Tally()), errors.get(name, Tally()).count)
            for name in times.keys() | errors.keys()
        ]
        return sorted(found, key=lambda node: (-node.errors, -node.time.total, node.name))

    @property
    def growth(self) -> Growth | None:
        """Each source's size against its newest sample that is at least a day older."""
        found = []
        for now in (bucket for bucket in self.sizes if bucket.span == ALL_TIME):
            own = (bucket for bucket in self.sizes if bucket.source_id == now.source_id)
            if older := [bucket for bucket in own if bucket.sampled_at <= now.sampled_at - DAY]:
                then = max(older, key=lambda bucket: bucket.sampled_at)
                days = (now.sampled_at - then.sampled_at) / DAY
                found.append((then.last, (now.last - then.last) / days))
        return Growth(*map(sum, zip(*found, strict=True))) if found else None


def figures_for(actor: Actor, *, source: str = "", window: str = "") -> Figures:
    """What an actor may see: by default of all their sources, over the alarms' window."""
    window, sources = window or conf.current().health.window, list(listed_sources(actor))
    if window not in WINDOWS:
        raise Invalid(f"window must be one of {', '.join(WINDOWS)}.", field="window")
    if source and not (sources := [found for found in sources if found.name == source]):
        raise Source.DoesNotExist
    return Figures.read(sources, WINDOWS[window])


def largest_threads(sources: Sequence[Source], limit: int = 10) -> QuerySet[ThreadCount]:
    counts = ThreadCount.objects.filter(source__in=[source.pk for source in sources])
    listed = counts.filter(thread__checkpoint_count__gt=0).select_related("thread__source")
    return listed.order_by("-size")[:limit]


# Ways to make one point of a chart from the buckets of one period


def quantile(percent: int) -> Callable[[list[Bucket]], float | None]:
    return lambda buckets: _merged(buckets).quantile(percent)


def count(buckets: Iterable[Bucket]) -> float:
    return sum(bucket.count for bucket in buckets)


def peak(buckets: list[Bucket]) -> float:
    return max(bucket.peak for bucket in buckets)


def last(buckets: list[Bucket]) -> float:
    return sum(bucket.last for bucket in buckets)


def _merged(buckets: Iterable[Bucket]) -> Tally:
    tally = Tally()
    for bucket in buckets:
        tally.add(tally_of(bucket))
    return tally
