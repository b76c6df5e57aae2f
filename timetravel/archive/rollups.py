"""Adding to the health figures. Each is kept at several resolutions, so thinning only deletes."""

import time
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import NamedTuple

from django.db import transaction
from django.db.models import Q

from timetravel.formats.measures import Readings, Tally
from timetravel.models import Bucket, Source

from . import sql

ALL_TIME = 0
MAX_LABELS, MAX_LABEL_CHARS = 100, 100
OTHER = "(other)"
# Growth is taken from a sample that is a whole day old.
_SPARE = 2
_FINEST = 300


@dataclass(frozen=True, slots=True)
class Window:
    """The bucket that is filling now, and those before it."""

    title: str
    span: int
    points: int

    def starts(self, now: float) -> range:
        newest = int(now) // self.span * self.span
        return range(newest - (self.points - 1) * self.span, newest + 1, self.span)

    def kept_from(self, now: float) -> int:
        return self.starts(now)[0] - _SPARE * self.span


WINDOWS = {
    "3h": Window("3 hours", _FINEST, 36),
    "24h": Window("24 hours", 3600, 24),
    "7d": Window("7 days", 6 * 3600, 28),
    "90d": Window("90 days", 86400, 90),
}


class _Place(NamedTuple):
    span: int
    start: int
    measure: str
    label: str


def tally_of(bucket: Bucket) -> Tally:
    return Tally(bucket.count, bucket.total, Counter(dict(bucket.bins)))


class Entries:
    """What one source's figures are to gain."""

    def __init__(self, source_key: int) -> None:
        self._source, self._now = source_key, time.time()
        self._events: dict[tuple[str, str, int], Tally] = {}
        self._levels: dict[str, float] = {}

    def at(self, when: float, measure: str, label: str = "") -> Tally:
        """A time ahead of our clock counts as now."""
        start = int(min(when, self._now)) // _FINEST * _FINEST
        return self._events.setdefault((measure, label[:MAX_LABEL_CHARS], start), Tally())

    def add(self, when: float, readings: Readings) -> None:
        for measure, tally in readings.items():
            self.at(when, measure).add(tally)

    def sample(self, measure: str, level: float) -> None:
        self._levels[measure] = level

    @transaction.atomic
    def save(self) -> None:
        """Store the gains. The source's row is the lock, so take no thread's lock after this."""
        source = Source.objects.select_for_update(no_key=True).filter(pk=self._source)
        if not (self._events or self._levels) or not list(source.values("pk")):
            return
        gains: dict[_Place, Tally] = {}
        bounded = self._labels()
        for (measure, label, start), tally in self._events.items():
            for place in self._places(start, measure, bounded(measure, label)):
                gains.setdefault(place, Tally()).add(tally)
        for measure in self._levels:
            gains |= {place: Tally(1) for place in self._places(int(self._now), measure, "")}
        held = self._held(gains)
        rows = []
        for place, tally in gains.items():
            bucket = held.get(place) or Bucket()
            tally.add(tally_of(bucket))
            row = place._asdict() | {"source_id": self._source, "bins": sorted(tally.bins.items())}
            row |= {"count": tally.count, "total": tally.total, "sampled_at": self._now}
            level = self._levels.get(place.measure, 0)
            row |= {"last": level, "peak": max(level, bucket.peak)}
            rows.append(row | {"id": bucket.pk} if bucket.pk else row)
        sql.update(Bucket, [row for row in rows if "id" in row])
        sql.insert(Bucket, [row for row in rows if "id" not in row])
        if len(held) < len(gains):
            self._thin()

    def _places(self, when: int, measure: str, label: str) -> list[_Place]:
        places = [_Place(ALL_TIME, 0, measure, label)]
        for window in WINDOWS.values():
            if when >= window.kept_from(self._now):
                places.append(_Place(window.span, when - when % window.span, measure, label))
        return places

    def _held(self, places: Collection[_Place]) -> dict[_Place, Bucket]:
        wanted = Q()
        for span in {place.span for place in places}:
            wanted |= Q(span=span, start__in={p.start for p in places if p.span == span})
        measures = {place.measure for place in places}
        found = Bucket.objects.filter(wanted, source=self._source, measure__in=measures)
        return {
            key: b for b in found if (key := _Place(b.span, b.start, b.measure, b.label)) in places
        }

    def _labels(self) -> Callable[[str, str], str]:
        """A function that bounds labels: graph code names the nodes, so they may have no end."""
        known: dict[str, set[str]] = {name: set() for name, label, _ in self._events if label}
        totals = Bucket.objects.filter(source=self._source, span=ALL_TIME, measure__in=known)
        for measure, label in totals.values_list("measure", "label"):
            known[measure].add(label)

        def bounded(measure: str, label: str) -> str:
            if label and len(known[measure]) < MAX_LABELS:
                known[measure].add(label)
            return label if not label or label in known[measure] else OTHER

        return bounded

    def _thin(self) -> None:
        """Delete old buckets: here, so that the bound holds where no server runs its tasks."""
        old = Q()
        for window in WINDOWS.values():
            old |= Q(span=window.span, start__lt=window.kept_from(self._now))
        Bucket.objects.filter(old, source=self._source).delete()


def save_readings(source_key: int, readings: Readings) -> None:
    entries = Entries(source_key)
    entries.add(time.time(), readings)
    entries.save()
