"""The collector, which counts what has changed, so that no page or scrape has to read threads.

One process collects at a time, and each count commits with the cursor that covers it.
"""

import datetime as dt
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from django.db import IntegrityError, models, transaction
from django.db.models import Count, F, Func, Max, Min, OuterRef, Q, QuerySet, Subquery, Sum
from django.db.models.functions import Cast, Coalesce, Length
from django.utils import timezone

from timetravel.archive.graph_match import Catalog
from timetravel.archive.history import ArchivedHistory
from timetravel.archive.queries import thread_batches
from timetravel.archive.rollups import ALL_TIME, Entries
from timetravel.formats import channels, measures
from timetravel.models import (
    Bucket,
    Checkpoint,
    Decision,
    Graph,
    Item,
    Review,
    Revision,
    Run,
    Source,
    Survey,
    Thread,
    ThreadCount,
    Write,
)
from timetravel.models.kinds import experiment_kinds

# The measures of events and of levels. A saver's own are in `formats.measures`.
WRITTEN, CONFLICT = "written", "conflict"
NODE_TIME, NODE_ERROR = "node_time", "node_error"
DECISION, RUN = "decision", "run"
SIZE, LARGEST = "size", "largest"
FAILING, SYNC_LAG = "failing", "sync_lag"
REVIEWS, REVIEW_AGE = "reviews", "review_age"
RUNS, RUN_WAIT = "runs", "run_wait"

AT_ONCE = 1.0  # seconds within which two branches count as a race
SWEEP = 20_000  # thread keys that one turn looks through
# After so long without a turn, nobody can say what a figure did meanwhile.
SILENCE = dt.timedelta(minutes=10)

_WORK_SECONDS = 2
_LEASE = dt.timedelta(minutes=2)
_LEAST_REST, _LONGEST_REST, _REST_FACTOR = 8, 120, 9
_RECENT = dt.timedelta(minutes=10)
_GRAPHS_DUE = time.monotonic() + 120
_COLUMNS = (
    *("thread", "ns", "checkpoint_id", "parent_id"),
    *("revision", "gone", "time", "step", "origin", "summary"),
)
_DELIBERATE = ("fork", "update")
_PAGE = 2000
# Keys are not in commit order, so one that is missing may yet appear.
_LATE_SECONDS, _LATE_KEYS = 600, 100

# Counts a row, or returns False if it must be looked at again.
_CountRow = Callable[[Entries, dict[str, Any]], bool]


class Superseded(Exception):
    """The turn took so long that another process has begun the next."""


class CollectorLock:
    """One process's turn at collecting, with the cursors that say how far counting has come."""

    def __init__(self, survey: Survey) -> None:
        self.cursors, self.behind = survey.cursors, False
        self.unbroken = bool(survey.ended_at and timezone.now() - survey.ended_at < SILENCE)
        self._ours = Survey.objects.filter(pk=survey.pk, turn=survey.turn + 1)
        self._began = time.monotonic()

    @classmethod
    def take(cls) -> "CollectorLock | None":
        """Begin a turn, if one is due and no other process was first."""
        survey, now = Survey.objects.get_or_create(pk=1)[0], timezone.now()
        due = Survey.objects.filter(pk=1, turn=survey.turn, due_at__lte=now)
        if survey.due_at > now or not due.update(turn=survey.turn + 1, due_at=now + _LEASE):
            return None
        survey.refresh_from_db(fields=["cursors"])
        return cls(survey)

    @property
    def spent(self) -> bool:
        return time.monotonic() - self._began > _WORK_SECONDS

    @contextmanager
    def committing(self, **cursors: object) -> Iterator[None]:
        """A transaction that also moves these cursors. It raises if the turn is over."""
        moved = self.cursors | cursors
        with transaction.atomic():
            if not self._ours.update(cursors=moved):
                raise Superseded
            yield
        self.cursors = moved

    @contextmanager
    def working(self) -> Iterator[None]:
        """Do the turn's work. The rest that follows keeps collecting to a tenth of the time."""
        try:
            with suppress(Superseded):
                yield
        finally:
            rest = (time.monotonic() - self._began) * _REST_FACTOR
            rest, now = min(max(rest, _LEAST_REST), _LONGEST_REST), timezone.now()
            due_at = now + dt.timedelta(seconds=rest)
            self._ours.update(due_at=due_at, ended_at=now, behind=self.behind)


# Threads


def count_threads(lock: CollectorLock, sources: Sequence[Source]) -> None:
    """Count recent threads, then the next stretch of all, for late arrivals and thinning."""
    catalog = Catalog()
    unknown = any(g.state == Graph.State.LOADING and not g.info for g in catalog.graphs)
    if unknown and time.monotonic() < _GRAPHS_DUE:  # a wait at a breakpoint would pass for work
        lock.behind = True
        return
    quiet = {source.pk: source for source in sources if not source.progress}
    threads = Thread.objects.filter(source__in=quiet).exclude(derived_version=0)
    stale = threads.alias(seen=Coalesce("counted__generation", 0)).exclude(seen=F("generation"))
    start = lock.cursors.get("thread", 0)
    stretch = Q(pk__gt=start, pk__lte=start + SWEEP)
    for which in (Q(updated_at__gte=timezone.now() - _RECENT), stretch):
        for number, (source, batch) in enumerate(thread_batches(stale.filter(which))):
            if number and lock.spent:
                lock.behind = True
                break
            with suppress(IntegrityError):  # one was erased meanwhile; the rest are still stale
                _count(lock, quiet[source], threads.filter(pk__in=batch), catalog)
        else:
            if which is stretch:
                last = Thread.objects.aggregate(last=Max("pk"))["last"] or 0
                with lock.committing(thread=start + SWEEP if start + SWEEP < last else 0):
                    pass


def _count(lock: CollectorLock, source: Source, wanted: QuerySet[Thread], catalog: Catalog) -> None:
    """Count a batch of threads, each from its own cursor. Its rows get keys in commit order."""
    base = Cast(OuterRef("pk"), models.BigIntegerField()) * Item.key_of(1, 0)
    items = Item.objects.filter(pk__gte=base, pk__lt=base + Item.key_of(1, 0))
    total = items.values(size=Func(Length("data"), function="SUM"))
    threads = list(wanted.annotate(item_bytes=Coalesce(Subquery(total), 0)))
    keys = [thread.pk for thread in threads]
    before = ThreadCount.objects.in_bulk(keys)
    sizes = {thread.pk: thread.item_bytes for thread in threads}
    for model in (Checkpoint, Write, Revision):
        rows = model.objects.filter(thread__in=keys).values_list("thread")
        for key, size in rows.annotate(size=Sum(Length("stored"))):
            sizes[key] += size
    steps, errors = defaultdict(list), defaultdict(list)
    for step in Checkpoint.objects.filter(thread__in=keys).only(*_COLUMNS).order_by("pk"):
        steps[step.thread_id].append(step)
    for write in Write.objects.filter(thread__in=keys, channel=channels.ERROR).defer("stored"):
        errors[write.thread_id].append(write)

    entries, counts = Entries(source.pk), []
    for thread in threads:
        thread.source, key = source, thread.pk
        count = before.get(key) or ThreadCount(
            pk=key, source=source, last_checkpoint=0, last_write=0
        )
        _count_steps(entries, thread, steps[key], count.last_checkpoint, catalog)
        if new := [write for write in errors[key] if write.pk > count.last_write]:
            _count_errors(entries, thread, new, steps[key])
        count.last_checkpoint = max([count.last_checkpoint, *(step.pk for step in steps[key])])
        count.last_write = max([count.last_write, *(write.pk for write in new)])
        count.size, count.generation = sizes[key], thread.generation
        counts.append(count)
    with lock.committing():
        entries.save()
        ThreadCount.objects.bulk_create(
            counts,
            update_conflicts=True,
            unique_fields=["thread"],
            update_fields=["size", "generation", "last_checkpoint", "last_write"],
        )


def _count_errors(
    entries: Entries, thread: Thread, writes: list[Write], steps: list[Checkpoint]
) -> None:
    """Count errors at their step's time or, for one that replaced another, at the present."""
    history, times = ArchivedHistory(thread), {step.key: step.time for step in steps}
    for write in writes:
        began = None if write.revision else times.get(write.key)
        task = next((t for t in history.tasks(write.key) if t.id == write.task_id), None)
        if task and (task.error or "").startswith("CancelledError("):  # its sibling failed
            continue
        label = _node_label(write.ns, (task and task.name) or "(unknown)")
        entries.at((began or timezone.now()).timestamp(), NODE_ERROR, label).count += 1


def _node_label(ns: str, node: str) -> str:
    return "/".join(filter(None, (*channels.graph_path(ns).split("|"), node)))


def _count_steps(
    entries: Entries, thread: Thread, steps: Sequence[Checkpoint], after: int, catalog: Catalog
) -> None:
    """Count node times and conflicts past `after`, from all of a thread's steps in key order."""
    source, stops = thread.source, _breakpoints(thread, catalog)
    watched = source.capabilities.is_store or bool(source.report)
    by_key = {(step.ns, step.checkpoint_id): step for step in steps}
    latest: dict[tuple[str, str], Checkpoint] = {}  # child of each parent
    for step in steps:
        place = step.ns, step.parent_id
        parent, sibling = by_key.get(place), latest.get(place)
        if not step.gone:
            latest[place] = step
        if step.pk <= after or step.revision or step.time is None:
            continue
        when = step.time.timestamp()
        if parent and parent.time and _only_worked(parent, step, stops):
            for node in set(step.summary.get("nodes", ())) - {channels.START}:
                seconds = max(0, when - parent.time.timestamp())
                entries.at(when, NODE_TIME, _node_label(step.ns, node)).time(seconds)
        ours = step.summary.get("run") or (sibling and sibling.summary.get("run"))
        clash = sibling is not None and _conflict(parent, sibling, step)
        if watched or step.summary.get("run") or (ours and clash):
            entries.at(when, WRITTEN).count += 1
            if clash:
                entries.at(when, CONFLICT).count += 1


def _conflict(parent: Checkpoint | None, *children: Checkpoint) -> bool:
    """Whether two children of one checkpoint came from writers that raced.

    A replay or an edit begins with a checkpoint that says so. New input at an old one does not,
    and neither does a second run from an edit, so those count only if both came at once.
    """
    first, second = sorted(children, key=lambda child: child.checkpoint_id)
    if second.origin in _DELIBERATE:
        return False
    if second.origin == "loop" and parent and parent.origin not in _DELIBERATE:
        return True
    if first.time is None or second.time is None:
        return False
    return abs((second.time - first.time).total_seconds()) < AT_ONCE


def _breakpoints(thread: Thread, catalog: Catalog) -> dict[str, set[str]]:
    """The nodes that pause a thread, by the part of a checkpoint's summary that shows them."""
    stops: dict[str, set[str]] = defaultdict(set)
    levels = [{"before": thread.source.interrupt_before, "after": thread.source.interrupt_after}]
    for graph in catalog.described(thread).candidates:
        levels += graph.info.get("levels", {}).values()
    for level in levels:
        stops["next"].update(level.get("before", ()))
        stops["nodes"].update(level.get("after", ()))
    return stops


def _only_worked(parent: Checkpoint, step: Checkpoint, stops: dict[str, set[str]]) -> bool:
    """Whether a step's time was all the nodes', with no wait for a person or a retry."""
    before = parent.summary
    if (parent.origin, step.origin) != ("loop", "loop") or parent.step is None:
        return False
    if step.step != parent.step + 1 or before.get("run") != step.summary.get("run"):
        return False
    stopped = any(names & {"*", *before.get(part, ())} for part, names in stops.items())
    return not (stopped or before.keys() & {"asked", "raised"})


# Decisions and live runs


def count_runs(lock: CollectorLock) -> None:
    """Count new decisions, and live runs that have ended, each once."""
    runs = Run.objects.values("pk", "live", "status", "finished_at", "result", "thread__source")
    _follow(lock, "run", runs, "thread__source", _count_run)
    source = "review__thread__source"
    decisions = Decision.objects.values("pk", "action", "created_at", "review__asked_at", source)
    _follow(lock, "decision", decisions, source, _count_decision)


def _count_run(entries: Entries, run: Mapping[str, Any]) -> bool:
    if not run["live"]:
        return True
    if run["status"] in Run.ACTIVE:
        return False
    when = run["finished_at"].timestamp() if run["finished_at"] else time.time()
    outcome = Run.Status.UNKNOWN if "settled_by" in run["result"] else run["status"]
    entries.at(when, RUN, str(outcome)).count += 1
    entries.add(when, measures.load(run["result"].get("measures", {})))
    return True


def _count_decision(entries: Entries, decision: Mapping[str, Any]) -> bool:
    if decision["action"] != Decision.Action.SAVE:
        waited = (decision["created_at"] - decision["review__asked_at"]).total_seconds()
        entries.at(decision["created_at"].timestamp(), DECISION).time(max(0, waited))
    return True


def _follow(
    lock: CollectorLock, name: str, rows: QuerySet[Any, Any], path: str, count: _CountRow
) -> None:
    """Count new rows. The cursor is the last key read, with earlier ones that are awaited."""
    last, awaited = lock.cursors.get(name, (0, []))
    now, again = time.time(), dict(awaited)
    found = list(rows.filter(Q(pk__gt=last) | Q(pk__in=again)).order_by("pk")[: _PAGE + len(again)])
    sources = Source.objects.exclude(kind__in=experiment_kinds()).values_list("pk", flat=True)
    entries = {key: Entries(key) for key in sources}
    for row in found:
        key = row["pk"]
        again |= dict.fromkeys(range(max(last + 1, key - _LATE_KEYS), key), now)
        again[key], last = now, max(last, key)
        if row[path] not in entries or count(entries[row[path]], row):
            del again[key]
    if len(found) >= _PAGE + len(awaited):
        lock.behind = True
    if found or awaited:
        waiting = [pair for pair in again.items() if pair[1] > now - _LATE_SECONDS]
        with lock.committing(**{name: (last, waiting)}):
            for key in sorted({row[path] for row in found} & entries.keys()):
                entries[key].save()


# Levels: lag, queues and size


def levels_of(sources: Sequence[Source]) -> dict[int, dict[str, float]]:
    """Each source's levels now. Only rows that wait are read, through the queues' indexes."""
    now = timezone.now()

    def age(time: dt.datetime) -> float:
        return max(0, (now - time).total_seconds())

    idle = dict.fromkeys((REVIEWS, REVIEW_AGE, RUNS, RUN_WAIT), 0.0)
    levels = {source.pk: dict(idle) for source in sources}
    for source in sources:
        if not source.capabilities.synced:
            continue
        levels[source.pk][FAILING] = 1.0 if source.error else 0.0
        # Pausing a source that cannot be read does not mend it.
        if source.error or not source.paused:
            levels[source.pk][SYNC_LAG] = age(source.synced_at or source.attached_at)
    runs = Run.objects.filter(status=Run.Status.QUEUED, live=True)
    for rows, since, depth, wait in (
        (Review.objects.work(), "asked_at", REVIEWS, REVIEW_AGE),
        (runs, "created_at", RUNS, RUN_WAIT),
    ):
        queues = rows.values_list("thread__source").annotate(count=Count("pk"), first=Min(since))
        for key, count, first in queues:
            if key in levels:
                levels[key] |= {depth: count, wait: age(first)}
    return levels


def sample_levels(lock: CollectorLock, sources: Sequence[Source]) -> None:
    totals = ThreadCount.objects.values_list("source").annotate(sum=Sum("size"), max=Max("size"))
    sizes = {key: (total, largest) for key, total, largest in totals}
    known = Bucket.objects.filter(measure=SIZE, span=ALL_TIME)
    sized, levels = set(known.values_list("source", flat=True)), levels_of(sources)
    for source in sources:
        entries, found = Entries(source.pk), levels[source.pk]
        if source.pk in sized or _wholly_counted(source):
            found[SIZE], found[LARGEST] = sizes.get(source.pk, (0, 0))
        for measure, level in found.items():
            entries.sample(measure, float(level))
        with lock.committing():
            entries.save()


def _wholly_counted(source: Source) -> bool:
    """Whether all of a source has been counted once. Until then, that would pass for growth."""
    if source.progress or (source.capabilities.synced and source.synced_at is None):
        return False
    old = source.threads.filter(started_at__lt=timezone.now() - _RECENT).exclude(derived_version=0)
    return not old.filter(counted=None).exists()
