"""The health figures beside their thresholds, and the alarms for those that stay crossed.

The four targets count as met only with samples enough to show it. Most other figures have no
threshold until one is set.
"""

import datetime as dt
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum
from fractions import Fraction

from django.utils import timezone

from timetravel import conf
from timetravel.accounts.masking import masked_text
from timetravel.archive.rollups import WINDOWS
from timetravel.conf import HealthConfig
from timetravel.formats.english import counted, duration, size
from timetravel.formats.measures import RESTORE, RESTORE_FAILED, SAVE, SAVE_FAILED
from timetravel.models import Alarm, Run, Source
from timetravel.monitoring.notifications.messages import alert
from timetravel.runs.cluster import Process

from . import collector
from .collector import CollectorLock
from .figures import Figures

FAILURES = (Run.Status.FAILED, Run.Status.TIMED_OUT, Run.Status.UNKNOWN)
# A histogram gives an edge that the figure is under, so reaching the threshold is not crossing it.
ROUNDED_UP = ("time_to_decision", "node_time")
_SAVES_NEEDED = 100

Show = Callable[[float], str]
CROSSED, RECOVERED = "health.crossed", "health.recovered"
# What stops while a queue has no worker.
QUEUES = {
    "runs": "decisions are not carried out",
    "ingest": "attached stores are not synced",
    "chores": "deadlines, notifications and health figures stand still",
}


class ThresholdState(StrEnum):
    MET = "met"
    CROSSED = "crossed"
    FEW = "too_few_samples"
    UNMEASURED = "not_measured"
    NO_THRESHOLD = "no_threshold"

    @property
    def words(self) -> str:
        return self.replace("_", " ")

    @property
    def badge(self) -> tuple[str, str] | None:
        """The CSS classes and the words with which a page marks it."""
        marks = {"met": ("status done", "✓ met"), "crossed": ("status failed", "✕ crossed")}
        return None if self == "no_threshold" else marks.get(self, ("status", self.words))


@dataclass(frozen=True, slots=True)
class ThresholdResult:
    """A figure and its state. `name` is its threshold's setting, in whose unit `value` is."""

    name: str
    title: str
    state: ThresholdState
    value: float | None
    shown: str
    target: str
    detail: str

    @property
    def is_blank(self) -> bool:
        """Whether it has neither a figure nor an alarm to show."""
        return not self.shown and self.state != ThresholdState.CROSSED

    @property
    def threshold(self) -> float:
        """The setting's value, which is 0 where it is off."""
        limit: float = getattr(conf.current().health, self.name)
        return limit


def check_thresholds(figures: Figures) -> list[ThresholdResult]:
    """The four targets, and then the figures of daily operation."""
    config = conf.current().health
    targets = [check(figures, config) for check in (_latency, _restores, _growth, _conflicts)]
    return targets + _daily_figures(figures, config)


def crossings(figures: Figures) -> list[tuple[Source, ThresholdResult]]:
    """What each source crosses by itself, since a sum can meet a target that one misses."""
    return [
        (source, result)
        for source in figures.sources
        if source.capabilities.live
        for result in check_thresholds(figures.of(source))
        if result.state == ThresholdState.CROSSED
    ]


def seconds(value: float) -> str:
    """A time, exact to a histogram's edges, which `duration` would round."""
    if value < 1:
        return f"{value * 1000:.3g} ms"
    return f"{value:.3g} s" if value < 60 else duration(value)


def volume(value: float) -> str:
    return f"{value / 10**9:,.1f} GB" if value >= 10**9 else size(round(value))


def number(value: float) -> str:
    return f"{value:,.0f}"


def _share(part: int, whole: int) -> tuple[float | None, str]:
    """A percentage, and its text with as many places as tell it from none and from all."""
    if not whole:
        return None, ""
    value, places = part / whole * 100, max(1, math.ceil(math.log10(whole)) - 1)
    return value, f"{value:.{places}f}".rstrip("0").rstrip(".") + "%"


def _nothing(verb: str) -> str:
    return f"No checkpoint was {verb} through timetravel in this period."


def _state(crossed: bool, samples: int, needed: int) -> ThresholdState:
    if not samples:
        return ThresholdState.UNMEASURED
    if crossed:
        return ThresholdState.CROSSED
    return ThresholdState.FEW if samples < needed else ThresholdState.MET


def _needs(state: ThresholdState, needed: int) -> str:
    return f" A verdict needs {needed:,}." if state == ThresholdState.FEW else ""


def _rate(bad: int, samples: int, allowed: Fraction) -> tuple[ThresholdState, str]:
    """A rate's state. A small sample crosses only if the missing ones could not make up for it."""
    needed = math.ceil(1 / allowed)
    state = _state(bad >= allowed * max(samples, needed), samples, needed)
    return state, _needs(state, needed)


def _latency(figures: Figures, config: HealthConfig) -> ThresholdResult:
    saves, failed = figures.tally(SAVE), figures.tally(SAVE_FAILED).count
    # A save that failed was not persisted in time either.
    samples = saves.count + failed
    late = samples - saves.under(config.save_ms / 1000)
    state = _state(late * 100 > max(samples, _SAVES_NEEDED), samples, _SAVES_NEEDED)
    p99, detail = saves.quantile(99), _nothing("saved")
    if samples:
        detail = f"{counted(samples, 'save')}: {late - failed:,} slow, {failed:,} failed."
        detail += _needs(state, _SAVES_NEEDED)
    elif reports := [s.report["p99_ms"] for s in figures.sources if s.report.get("calls")]:
        detail += f" A mirror last reported a p99 of {max(reports):.1f} ms over all kinds of call."
    value, shown = p99 and round(p99 * 1000, 3), seconds(p99) if p99 else ""
    title, target = "Checkpoint persistence latency", f"p99 under {config.save_ms:g} ms"
    return ThresholdResult("save_ms", title, state, value, shown, target, detail)


def _restores(figures: Figures, config: HealthConfig) -> ThresholdResult:
    good, bad = figures.tally(RESTORE).count, figures.tally(RESTORE_FAILED).count
    total = good + bad
    state, needs = _rate(bad, total, 1 - Fraction(str(config.restore_percent)) / 100)
    said = f"{counted(total, 'restore')}, {bad:,} failed.{needs}"
    detail = said if total else _nothing("restored")
    title, target = "Restore success rate", f"above {config.restore_percent}%"
    return ThresholdResult("restore_percent", title, state, *_share(good, total), target, detail)


def _growth(figures: Figures, config: HealthConfig) -> ThresholdResult:
    sizes, growth, value = figures.sampled(collector.SIZE), figures.growth, None
    state, detail = ThresholdState.FEW, f"The archive holds {volume(sum(sizes))}."
    if growth and growth.before:
        value = growth.per_day / growth.before * 100
    if not sizes:
        state, detail = ThresholdState.UNMEASURED, "No source's size has been counted yet."
    elif growth is None:
        detail += " A verdict needs a day of samples."
    elif value is None or growth.before < config.growth_from_mb * 10**6:
        detail += f" Growth is judged from {config.growth_from_mb:g} MB."
    else:
        state = ThresholdState.CROSSED if value >= config.growth_percent else ThresholdState.MET
        change = "gains" if growth.per_day >= 0 else "loses"
        detail += f" It {change} {volume(abs(growth.per_day))} a day."
    shown = "" if value is None else f"{value:+,.1f}% a day"
    target = f"under {config.growth_percent:g}% a day"
    return ThresholdResult("growth_percent", "Storage growth", state, value, shown, target, detail)


def _conflicts(figures: Figures, config: HealthConfig) -> ThresholdResult:
    total, bad = figures.tally(collector.WRITTEN).count, figures.tally(collector.CONFLICT).count
    state, needs = _rate(bad, total, Fraction(str(config.conflict_percent)) / 100)
    said = f"{counted(total, 'checkpoint')}, {bad:,} in conflict.{needs}"
    detail = said if total else _nothing("saved")
    title, target = "Concurrent write conflicts", f"under {config.conflict_percent:g}%"
    return ThresholdResult("conflict_percent", title, state, *_share(bad, total), target, detail)


def _wait(value: float) -> str:
    return duration(value) if value else "none"


def _daily_figures(figures: Figures, config: HealthConfig) -> list[ThresholdResult]:
    def check(
        name: str, title: str, value: float | None, show: Show, detail: str = ""
    ) -> ThresholdResult:
        limit, state = getattr(config, name), ThresholdState.NO_THRESHOLD
        if value is None:
            state = ThresholdState.UNMEASURED
        elif limit:
            crossed = value > limit if name in ROUNDED_UP else value >= limit
            state = ThresholdState.CROSSED if crossed else ThresholdState.MET
        shown = "" if value is None else show(value)
        target = f"under {show(limit)}" if limit else ""
        return ThresholdResult(name, title, state, value, shown, target, detail)

    def worst(measure: str) -> float | None:
        return max(figures.level(measure), default=None)

    def within(value: float) -> float | None:
        return value if figures.sources else None

    lag, decisions = worst(collector.SYNC_LAG), figures.tally(collector.DECISION)
    unsynced = "No attached store is being synced." if lag is None else ""
    attached = figures.level(collector.FAILING)
    unread = sum(attached) if attached else None
    troubles = [f"The source {each} {each.trouble}." for each in figures.sources if each.error]
    depth, queued = (int(sum(figures.level(name))) for name in (collector.REVIEWS, collector.RUNS))
    decided = f"{counted(decisions.count, 'decision')} in this period."
    if decisions.count >= 10 and (tail := decisions.quantile(90)):
        decided += f" Nine in ten took under {seconds(tail)}."
    runs = sorted(figures.by_label(collector.RUN).items())
    ended = ", ".join(f"{tally.count:,} {name.replace('_', ' ')}" for name, tally in runs)
    failed = sum(tally.count for name, tally in runs if name in FAILURES)
    run_wait = worst(collector.RUN_WAIT)
    nodes = figures.nodes
    errors = sum(node.errors for node in nodes)
    failing = f"Most in {masked_text(nodes[0].name)}." if errors else ""
    timed = [(p95, node.name) for node in nodes if (p95 := node.p95)]
    slowest, slow = max(timed, default=(None, ""))
    slow = f"It is {masked_text(slow)}." if slow else "No step was timed."
    largest = max((size / 10**6 for size in figures.sampled(collector.LARGEST)), default=None)
    return [
        check("failing_sources", "Failing sources", unread, number, " ".join(troubles)),
        check("sync_lag", "Sync lag", lag, _wait, unsynced),
        check("queue_depth", "Reviews waiting", within(depth), number),
        check("queue_age", "Oldest waiting review", worst(collector.REVIEW_AGE), _wait),
        check("time_to_decision", "Time to decision", decisions.quantile(50), seconds, decided),
        check("run_wait", "Oldest queued run", run_wait, _wait, f"{queued:,} queued."),
        check("failed_runs", "Failed runs", within(failed), number, f"{ended or 'No run ended'}."),
        check("node_errors", "Node errors", within(errors), number, failing),
        check("node_time", "Slowest node", slowest, seconds, slow),
        check("thread_mb", "Largest thread", largest, lambda mb: volume(mb * 10**6)),
    ]


def watch(lock: CollectorLock, sources: Sequence[Source]) -> None:
    """Tell people once when a threshold is crossed, and once when it no longer is.

    Each source is checked alone, so that a busy one cannot hide a sick one.
    """
    config = conf.current().health
    live = [source for source in sources if source.capabilities.live]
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
