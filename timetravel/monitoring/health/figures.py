"""Reading the rollups. The number of queries is the same whatever the archive holds."""

import datetime as dt
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from django.db.models import Count, Max, Min, Q, QuerySet, Sum
from django.utils import timezone

from timetravel.archive.rollups import ALL_TIME, Entries, Window, tally_of
from timetravel.formats.measures import Tally
from timetravel.models import Review, Run, Source
from timetravel.models.health import Bucket, ThreadCount

from . import collector
from .collector import NODE_ERROR, NODE_TIME, RECENT, SIZE, CollectorLock

# MERGED: How things stand now: lag, queues and size.


def levels_of(sources: Sequence[Source]) -> dict[int, dict[str, float]]:
    """By source. Only rows that wait are read, through the queues' indexes."""
    now = timezone.now()

    def age(time: dt.datetime) -> float:
        return max(0, (now - time).total_seconds())

    idle = dict.fromkeys(
        (collector.REVIEWS, collector.REVIEW_AGE, collector.RUNS, collector.RUN_WAIT), 0.0
    )
    levels = {source.pk: dict(idle) for source in sources}
    for source in sources:
        if source.kind not in Source.ATTACHED:
            continue
        levels[source.pk][collector.FAILING] = 1.0 if source.error else 0.0
        # Pausing a source that cannot be read does not mend it.
        if source.error or not source.paused:
            levels[source.pk][collector.SYNC_LAG] = age(source.synced_at or source.attached_at)
    runs = Run.objects.filter(status=Run.Status.QUEUED, live=True)
    for rows, since, depth, wait in (
        (Review.objects.work(), "asked_at", collector.REVIEWS, collector.REVIEW_AGE),
        (runs, "created_at", collector.RUNS, collector.RUN_WAIT),
    ):
        queues = rows.values_list("thread__source").annotate(count=Count("pk"), first=Min(since))
        for key, count, first in queues:
            if key in levels:
                levels[key] |= {depth: count, wait: age(first)}
    return levels


def sample_levels(turn: CollectorLock, sources: Sequence[Source]) -> None:
    totals = ThreadCount.objects.values_list("source").annotate(sum=Sum("size"), max=Max("size"))
    sizes = {key: (total, largest) for key, total, largest in totals}
    known = Bucket.objects.filter(measure=collector.SIZE, span=ALL_TIME)
    sized, levels = set(known.values_list("source", flat=True)), levels_of(sources)
    for source in sources:
        entries, found = Entries(source.pk), levels[source.pk]
        if source.pk in sized or _wholly_counted(source):
            found[collector.SIZE], found[collector.LARGEST] = sizes.get(source.pk, (0, 0))
        for measure, level in found.items():
            entries.sample(measure, float(level))
        with turn.committing():
            entries.save()


def _wholly_counted(source: Source) -> bool:
    """Before that, catching up would pass for growth."""
    if source.progress or (source.kind in Source.ATTACHED and source.synced_at is None):
        return False
    old = source.threads.filter(started_at__lt=timezone.now() - RECENT).exclude(derived_version=0)
    return not old.filter(counted=None).exists()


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


@dataclass(frozen=True)
class Figures:
    """Of some sources, over one window."""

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
        """None where nothing was recorded."""
        found = defaultdict(list)
        for measure in measures:
            for bucket in self.buckets[measure]:
                found[bucket.start].append(bucket)
        return [value(found[start]) if found[start] else None for start in self.starts]

    def level(self, measure: str) -> list[float]:
        """Now, for each source that has it."""
        return [levels[measure] for levels in self.levels.values() if measure in levels]

    def sampled(self, measure: str) -> list[float]:
        """As last sampled, for each source that has it."""
        return [bucket.last for bucket in self.totals if bucket.measure == measure]

    @property
    def nodes(self) -> list[NodeFigures]:
        """Those that fail most first, then those that take the most time in all."""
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


def _merged(buckets: Iterable[Bucket]) -> Tally:
    tally = Tally()
    for bucket in buckets:
        tally.add(tally_of(bucket))
    return tally


def quantile(percent: int) -> Callable[[list[Bucket]], float | None]:
    return lambda buckets: _merged(buckets).quantile(percent)


def count(buckets: Iterable[Bucket]) -> float:
    return sum(bucket.count for bucket in buckets)


def peak(buckets: list[Bucket]) -> float:
    return max(bucket.peak for bucket in buckets)


def last(buckets: list[Bucket]) -> float:
    return sum(bucket.last for bucket in buckets)


def largest_threads(sources: Sequence[Source], limit: int = 10) -> QuerySet[ThreadCount]:
    counts = ThreadCount.objects.filter(source__in=[source.pk for source in sources])
    listed = counts.filter(thread__checkpoint_count__gt=0).select_related("thread__source")
    return listed.order_by("-size")[:limit]
