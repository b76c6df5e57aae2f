"""Alarms: thresholds that stay crossed, and work that has no worker."""

import datetime as dt
from collections.abc import Iterable, Iterator, Sequence

from django.utils import timezone

from timetravel import conf
from timetravel.archive.rollups import WINDOWS
from timetravel.models import Alarm, Source
from timetravel.monitoring.notifications.messages import alert
from timetravel.runs.cluster import Process

from .collector import CollectorLock
from .figures import Figures
from .thresholds import ThresholdResult, ThresholdState, check_thresholds

CROSSED, RECOVERED = "health.crossed", "health.recovered"
# What stops while a queue has no worker.
QUEUES = {
    "runs": "decisions are not carried out",
    "ingest": "attached stores are not synced",
    "chores": "deadlines, notifications and health figures stand still",
}


def watch(lock: CollectorLock, sources: Sequence[Source]) -> None:
    """Tell people once when a threshold is crossed, and once when it no longer is.

    Each source is checked alone, so that a busy one cannot hide a sick one.
    """
    config = conf.current().health
    live = [source for source in sources if source.kind != Source.Kind.UPLOAD]
    figures = Figures.read(live, WINDOWS[config.window])
    alarms = {(alarm.source_id, alarm.name): alarm for alarm in Alarm.objects.all()}
    for source in live:
        for result in check_thresholds(figures.of(source)):
            alarm = alarms.get((source.pk, result.name))
            if alarm or result.state == ThresholdState.CROSSED:
                _follow(lock, alarm or Alarm(source=source, name=result.name), source, result)


def _follow(lock: CollectorLock, alarm: Alarm, source: Source, result: ThresholdResult) -> None:
    config, now = conf.current().health, timezone.now()
    crossed, before, kind = result.state == ThresholdState.CROSSED, alarm.turning_since, ""
    since = before if before and lock.unbroken else now
    if crossed == bool(alarm.raised_at):
        alarm.turning_since = None
    elif now - since < dt.timedelta(seconds=config.sustain if crossed else config.calm):
        alarm.turning_since = since
    else:
        alarm.raised_at, alarm.turning_since = now if crossed else None, None
        kind = CROSSED if crossed else RECOVERED
    if alarm.turning_since == before:
        return
    with lock.committing():
        if alarm.raised_at or alarm.turning_since:
            alarm.save()
        else:
            alarm.delete()
        if kind and result.name not in config.mute:
            alert(kind=kind, data=_describe(source, result), channels=config.notify)


def _describe(source: Source, result: ThresholdResult) -> dict[str, object]:
    said = f"{result.title}: {result.shown or 'no figure'} ({result.state.words})."
    target = f"The target is {result.target}." if result.target else ""
    return {
        "title": f"{result.title} of {source.name}",
        "summary": " ".join(filter(None, (said, target, result.detail))),
        "source": source.name,
        "figure": result.name,
        "state": result.state.value,
        "value": result.value,
        "threshold": result.threshold,
    }


def workers_by_queue(processes: Sequence[Process]) -> dict[str, int]:
    """How many live workers serve each queue. It is empty where one `serve` does everything."""
    alive = [process for process in processes if process.alive]
    counts = {name: sum(1 for process in alive if name in process.queues) for name in QUEUES}
    return counts if processes else {}


def worker_problems(
    processes: Sequence[Process], graphs: Iterable[str], queues: Iterable[str] = QUEUES
) -> Iterator[str]:
    """Why work for these queues and graphs is waiting. Nothing, where one `serve` does it all."""
    if not (alive := [process for process in processes if process.alive]):
        return
    counts = workers_by_queue(alive)
    for queue in queues:
        if not counts[queue]:
            yield f"No worker serves the queue {queue}, so {QUEUES[queue]}."
    if counts["runs"]:
        for graph in sorted(set(graphs).difference(*(process.loaded for process in alive))):
            yield f"No worker has loaded the graph {graph}, so its runs wait."
