"""Telling people once when a threshold is crossed, and once when it no longer is."""

import datetime as dt
from collections.abc import Sequence

from django.utils import timezone

from timetravel import conf
from timetravel.archive.buckets import WINDOWS
from timetravel.delivery.alerting import alert
from timetravel.models import Source
from timetravel.models.health import Alarm

from .figures import Figures
from .signals import verdicts_on
from .turns import Turn
from .verdicts import State, Verdict

CROSSED, RECOVERED = "health.crossed", "health.recovered"


def watch(turn: Turn, sources: Sequence[Source]) -> None:
    """Each source is judged alone, so that a busy one cannot hide a sick one."""
    config = conf.current().health
    live = [source for source in sources if source.kind != Source.Kind.UPLOAD]
    figures = Figures.read(live, WINDOWS[config.window])
    alarms = {(alarm.source_id, alarm.name): alarm for alarm in Alarm.objects.all()}
    for source in live:
        for verdict in verdicts_on(figures.of(source)):
            alarm = alarms.get((source.pk, verdict.name))
            if alarm or verdict.state == State.CROSSED:
                _follow(turn, alarm or Alarm(source=source, name=verdict.name), source, verdict)


def _follow(turn: Turn, alarm: Alarm, source: Source, verdict: Verdict) -> None:
    config, now = conf.current().health, timezone.now()
    crossed, before, kind = verdict.state == State.CROSSED, alarm.turning_since, ""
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


def _describe(source: Source, verdict: Verdict) -> dict[str, object]:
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
