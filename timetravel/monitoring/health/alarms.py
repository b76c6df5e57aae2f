"""Telling people once when a threshold is crossed, and once when it no longer is."""

import datetime as dt
from collections.abc import Iterable, Iterator, Sequence

from django.utils import timezone

from timetravel import conf
from timetravel.archive.rollups import WINDOWS
from timetravel.models import Source
from timetravel.models.health import Alarm
from timetravel.monitoring.notifications.messages import alert
from timetravel.runs.cluster import Process

from .collector import CollectorLock
from .figures import Figures
from .thresholds import ThresholdResult, ThresholdState, check_thresholds

CROSSED, RECOVERED = "health.crossed", "health.recovered"


def watch(turn: CollectorLock, sources: Sequence[Source]) -> None:
    """Each source is judged alone, so that a busy one cannot hide a sick one."""
    config = conf.current().health
    live = [source for source in sources if source.kind != Source.Kind.UPLOAD]
    figures = Figures.read(live, WINDOWS[config.window])
    alarms = {(alarm.source_id, alarm.name): alarm for alarm in Alarm.objects.all()}
    for source in live:
        for verdict in check_thresholds(figures.of(source)):
            alarm = alarms.get((source.pk, verdict.name))
            if alarm or verdict.state == ThresholdState.CROSSED:
                _follow(turn, alarm or Alarm(source=source, name=verdict.name), source, verdict)


def _follow(turn: CollectorLock, alarm: Alarm, source: Source, verdict: ThresholdResult) -> None:
    config, now = conf.current().health, timezone.now()
    crossed, before, kind = verdict.state == ThresholdState.CROSSED, alarm.turning_since, ""
    since = before if before and turn.unbroken else now
    if crossed == bool(alarm.raised_at):
        alarm.turning_since = None
    elif now - since < dt.timedelta(seconds=config.sustain if crossed else config.calm):
        alarm.turning_since = since
    else:
        alarm.raised_at, alarm.turning_since = now if crossed else None, None
        kind = CROSSED if crossed else RECOVERED
    if alarm.turning_since == before:
        return
    with turn.committing():
        if alarm.raised_at or alarm.turning_since:
            alarm.save()
        else:
            alarm.delete()
        if kind and verdict.name not in config.mute:
            alert(kind=kind, data=_describe(source, verdict), channels=config.notify)


def _describe(source: Source, verdict: ThresholdResult) -> dict[str, object]:
    said = f"{verdict.title}: {verdict.shown or 'no figure'} ({verdict.state.words})."
    target = f"The target is {verdict.target}." * bool(verdict.target)
    return {
        "title": f"{verdict.title} of {source.name}",
        "summary": " ".join(filter(None, (said, target, verdict.detail))),
        "source": source.name,
        "figure": verdict.name,
        "state": verdict.state.value,
        "value": verdict.value,
        "threshold": getattr(conf.current().health, verdict.name),
    }


# MERGED: With a broker: whether every kind of work has a worker.

# What stops while a queue has none.
QUEUES = {
    "runs": "decisions are not carried out",
    "ingest": "attached stores are not synced",
    "chores": "deadlines, notifications and health figures stand still",
}


def workers_by_queue(processes: Sequence[Process]) -> dict[str, int]:
    """Empty where one `serve` does everything."""
    alive = [process for process in processes if process.alive]
    return {name: sum(name in p.queues for p in alive) for name in QUEUES} if processes else {}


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
