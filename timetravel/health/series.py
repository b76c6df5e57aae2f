"""What each figure's chart shows over time, and how the figure is defined."""

from collections.abc import Collection
from dataclasses import dataclass

from timetravel.formats.measures import RESTORE, RESTORE_FAILED, SAVE
from timetravel.models.health import Bucket

from . import names
from .figures import Figures, count, last, peak, quantile
from .signals import FAILURES
from .verdicts import Show, number, seconds, volume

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


@dataclass(frozen=True, slots=True)
class Series:
    """`part` is a share of each point, and `scale` turns the threshold into the points' unit."""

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
    written, conflicts = over(count, names.WRITTEN), over(count, names.CONFLICT)
    runs, failures = over(count, names.RUN), over(lambda b: _labelled(b, FAILURES), names.RUN)
    return {
        "save_ms": Series("p99", seconds, over(quantile(99), SAVE), 0.001),
        "restore_percent": split("restores", restores, "failed", failed),
        "growth_percent": Series("size", volume, over(last, names.SIZE)),
        "conflict_percent": split("checkpoints", written, "in conflict", conflicts),
        "failing_sources": Series("failing", number, over(last, names.FAILING), 1),
        "sync_lag": Series("highest lag", seconds, over(peak, names.SYNC_LAG), 1),
        "queue_depth": Series("waiting", number, over(last, names.REVIEWS), 1),
        "queue_age": Series("highest age", seconds, over(peak, names.REVIEW_AGE), 1),
        "time_to_decision": Series("median", seconds, over(quantile(50), names.DECISION), 1),
        "run_wait": Series("longest wait", seconds, over(peak, names.RUN_WAIT), 1),
        "failed_runs": split("runs", runs, "failed", failures),
        "node_errors": Series("errors", number, over(count, names.NODE_ERROR)),
        "node_time": Series("p95 of all nodes", seconds, over(quantile(95), names.NODE_TIME)),
        "thread_mb": Series("size", volume, over(peak, names.LARGEST), 10**6),
    }


def _labelled(buckets: list[Bucket], labels: Collection[str]) -> float:
    return count(bucket for bucket in buckets if bucket.label in labels)
