"""Each figure's definition, and its bar chart for inline SVG.

Places are percentages, so text and hatching never stretch.
"""

import datetime as dt
from dataclasses import dataclass

from django.utils import timezone

from timetravel.formats.measures import RESTORE, RESTORE_FAILED, SAVE
from timetravel.models import Bucket

from . import collector
from .figures import Figures, count, last, peak, quantile
from .thresholds import FAILURES, Show, number, seconds, volume

Points = list[float | None]

DEFINITIONS = {
    "save_ms": "The time under which 99 in 100 calls of the saver's put returned, serialising "
    "included. A save that fails counts against the target.",
    "restore_percent": "Calls of the saver's get_tuple that returned a checkpoint, of those that "
    "returned one or raised. A thread with no checkpoint yet is neither.",
    "growth_percent": "The change in the archive's stored bytes over the last day, as a share of "
    "the size then. Indexes, logs and the application's own store are not included.",
    "conflict_percent": "Checkpoints written onto a parent that another writer had already "
    "continued from, of all that timetravel saved or mirrored. Edits and replays do not count.",
    "failing_sources": "Attached stores whose last sync failed, paused or not.",
    "sync_lag": "Since the archive was last known to hold all of an attached store.",
    "queue_depth": "Reviews that wait for a reviewer now.",
    "queue_age": "Since the oldest of them was asked.",
    "time_to_decision": "The median, from a question being asked to its decision here.",
    "run_wait": "How long the oldest live run has waited to be taken up.",
    "failed_runs": "Live runs that failed, timed out, or ended with an unknown outcome.",
    "node_errors": "Errors that nodes left in their threads.",
    "node_time": "The highest p95 among the nodes, without waits for people.",
    "thread_mb": "Its stored bytes in the archive.",
}

_GAP = 0.2
# So that a single failure among a million still shows.
_LEAST, _LEAST_PART = 2, 8
# A threshold further above the highest bar would flatten them all.
_REACH = 10


@dataclass(frozen=True, slots=True)
class Series:
    """A chart's points. `part` is a share of each, and `scale` gives the threshold their unit."""

    caption: str
    show: Show
    points: Points
    scale: float = 0
    part_caption: str = ""
    part: Points | None = None


def series_of(figures: Figures) -> dict[str, Series]:
    over = figures.over_time

    def split(caption: str, whole: Points, part_caption: str, part: Points) -> Series:
        return Series(caption, number, whole, 0, part_caption, part)

    restores, failed = over(count, RESTORE, RESTORE_FAILED), over(count, RESTORE_FAILED)
    written, conflicts = over(count, collector.WRITTEN), over(count, collector.CONFLICT)
    runs, failures = over(count, collector.RUN), over(_failed_runs, collector.RUN)
    return {
        "save_ms": Series("p99", seconds, over(quantile(99), SAVE), 0.001),
        "restore_percent": split("restores", restores, "failed", failed),
        "growth_percent": Series("size", volume, over(last, collector.SIZE)),
        "conflict_percent": split("checkpoints", written, "in conflict", conflicts),
        "failing_sources": Series("failing", number, over(last, collector.FAILING), 1),
        "sync_lag": Series("highest lag", seconds, over(peak, collector.SYNC_LAG), 1),
        "queue_depth": Series("waiting", number, over(last, collector.REVIEWS), 1),
        "queue_age": Series("highest age", seconds, over(peak, collector.REVIEW_AGE), 1),
        "time_to_decision": Series("median", seconds, over(quantile(50), collector.DECISION), 1),
        "run_wait": Series("longest wait", seconds, over(peak, collector.RUN_WAIT), 1),
        "failed_runs": split("runs", runs, "failed", failures),
        "node_errors": Series("errors", number, over(count, collector.NODE_ERROR)),
        "node_time": Series("p95 of all nodes", seconds, over(quantile(95), collector.NODE_TIME)),
        "thread_mb": Series("size", volume, over(peak, collector.LARGEST), 10**6),
    }


def _failed_runs(buckets: list[Bucket]) -> float:
    return count(bucket for bucket in buckets if bucket.label in FAILURES)


@dataclass(frozen=True, slots=True)
class Bar:
    """One period. `boxes` are its rectangles: the whole, and over it the part if there is one."""

    time: str
    value: str
    part: str
    tooltip: str
    boxes: list[dict[str, str]]


@dataclass(frozen=True, slots=True)
class Chart:
    series: Series
    bars: list[Bar]
    top: str
    since: str
    line: str  # where the threshold is, if within reach
    description: str

    @property
    def legend(self) -> str:
        parts = [self.series.caption]
        if self.series.part:
            parts.append(f"▨ {self.series.part_caption}")
        if self.line:
            parts.append("╌ target")
        return " · ".join(parts)


def draw(series: Series, starts: range, threshold: float) -> Chart:
    show, slot, limit = series.show, 100 / len(starts), threshold * series.scale
    highest = max(filter(None, series.points), default=0)
    limit = limit if limit <= highest * _REACH else 0
    top, bars = max(highest, limit), []
    for at, point in enumerate(series.points):
        if point is None:
            continue
        part = (series.part[at] or 0) if series.part else 0
        when, height = _time(starts[at], starts.step), max(point / top * 100 if top else 0, _LEAST)
        tooltip, boxes = f"{when}: {show(point)}", [_box(at, slot, height, 0 < limit < point)]
        if part:
            tooltip += f", {show(part)} {series.part_caption}"
            boxes.append(_box(at, slot, max(part / top * 100, _LEAST_PART), marked=True))
        bars.append(Bar(when, show(point), show(part), tooltip, boxes))
    description = "Nothing was recorded."
    if bars:
        description = f"Latest {bars[-1].value}, at {bars[-1].time}. Highest {show(highest)}."
    line = f"{100 - limit / top * 100:.2f}%" if limit else ""
    return Chart(series, bars, show(top), _time(starts[0], starts.step), line, description)


def _box(at: int, slot: float, height: float, marked: bool) -> dict[str, str]:
    sizes = {"x": (at + _GAP / 2) * slot, "y": 100 - height, "w": (1 - _GAP) * slot, "h": height}
    return {"css": "marked" if marked else ""} | {k: f"{size:.2f}%" for k, size in sizes.items()}


def _time(start: int, span: int) -> str:
    time = dt.datetime.fromtimestamp(start, dt.UTC)
    if span >= 86400:  # these buckets are days in UTC
        return f"{time.day} {time:%b}"
    time = timezone.localtime(time)
    return f"{time.day} {time:%b %H:%M}"
