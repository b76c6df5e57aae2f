"""Finding the resumes and edits that were made outside the dashboard, and recording each once."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from django.db import transaction
from django.db.models import Exists, F, OuterRef, Q, QuerySet

from timetravel import conf
from timetravel.archive.graph_match import Catalog
from timetravel.archive.history import ArchivedHistory, Step, Steps
from timetravel.archive.status import lock_threads
from timetravel.audit.seals.actions import behind, move_marks
from timetravel.formats import channels
from timetravel.formats.outline import Contents
from timetravel.formats.rows import Key
from timetravel.formats.status import Stop
from timetravel.models import OutsideAction, Review, Run, Thread
from timetravel.models.kinds import kinds_where
from timetravel.reviews.notifications import announce
from timetravel.runs.finish import notice_repeats

from .events import SYSTEM, Event
from .log import record

Kind = OutsideAction.Kind
_PAGE = 100


@dataclass(frozen=True, slots=True)
class ExternalChange:
    """A resume, edit or fork that was found, and is not recorded yet."""

    kind: str
    key: Key
    details: dict[str, Any]
    review: Review | None = None


def notice_outside(threads: QuerySet[Thread] | None = None) -> int:
    """Record the new outside actions, and return their number.

    What happened before a source was attached does not count.
    """
    threads = (Thread.objects.all() if threads is None else threads).exclude(derived_version=0)
    expected = conf.current().audit.expect_outside
    has_runs = Exists(Run.objects.filter(thread=OuterRef("pk"), live=True))
    threads = threads.filter(~Q(source__name__in=expected) | has_runs)
    answered = Review.objects.filter(thread=OuterRef("pk"), closure=Review.Closure.ANSWERED)
    recent = threads.filter(Q(updated_at__gte=F("source__attached_at")) | Exists(answered))
    copies = kinds_where(lambda kind: not (kind.live or kind.for_experiments))
    due = behind(recent.exclude(source__kind__in=copies), "noticed")
    keys = list(due.order_by("pk").values_list("pk", flat=True))
    catalog, count = Catalog() if keys else Catalog([]), 0
    for start in range(0, len(keys), _PAGE):
        page = due.filter(pk__in=keys[start : start + _PAGE]).select_related("source")
        found: dict[Thread, list[ExternalChange]] = {}
        for thread in page.annotate(has_runs=has_runs):
            steps = Steps(thread)
            for run in notice_repeats(thread, steps) if thread.has_runs else ():
                if run.review:
                    announce(run.review, "ran_twice")
            outside = thread.source.name not in expected
            found[thread] = _ChangeSearch(thread, steps, catalog).changes() if outside else []
        count += _record(found)
    return count


@transaction.atomic
def _record(found: dict[Thread, list[ExternalChange]]) -> int:
    locked = lock_threads(Thread.objects.filter(pk__in=[thread.pk for thread in found]))
    generations = {thread.pk: thread.generation for thread in locked}
    # What was read while a thread changed may be half a step, so it waits for the next round.
    steady = [thread for thread in found if generations.get(thread.pk) == thread.generation]
    move_marks(steady, "noticed")
    count = 0
    for thread in steady:
        for change in found[thread]:
            _, new = OutsideAction.objects.get_or_create(
                thread=thread,
                kind=change.kind,
                review_key=change.review.pk if change.review else None,
                **change.key._asdict(),
            )
            if new:
                resumed, details = change.kind == Kind.RESUME, change.key._asdict() | change.details
                event = Event.RESUMED_OUTSIDE if resumed else Event.EDITED_OUTSIDE
                record(event, actor=SYSTEM, thread=thread, review=change.review, details=details)
                count += 1
    return count


class _ChangeSearch:
    """Looks through one thread's steps and reviews for outside actions."""

    def __init__(self, thread: Thread, steps: Steps, catalog: Catalog) -> None:
        self._thread, self._catalog = thread, catalog
        self._steps, self._history = steps, ArchivedHistory(thread)
        flagged = thread.outside_actions.values_list("kind", "ns", "checkpoint_id")
        self._flagged = {(kind, Key(*place)) for kind, *place in flagged}
        self._reviews = list(thread.reviews.defer("payload").order_by("pk"))
        self._gates = {r.key for r in self._reviews if r.kind == Review.Kind.BREAKPOINT}
        self._declared: dict[object, bool] = {}

    def changes(self) -> list[ExternalChange]:
        found = list(self._answers())
        self._flagged |= {(change.kind, change.key) for change in found}
        for step in self._foreign_steps():
            if (change := self._made(step)) and (change.kind, change.key) not in self._flagged:
                self._flagged.add((change.kind, change.key))
                found.append(change)
        return sorted(found, key=lambda change: change.key.checkpoint_id)

    def _foreign_steps(self) -> list[Step]:
        """The steps that no run from here made. Another dashboard has run tags of its own."""
        source, steps = self._thread.source, self._steps.values()
        recent = [step for step in steps if step.time and step.time >= source.attached_at]
        tags = {tag for step in recent if 0 < (tag := step.summary.get("run", 0)) < 2**63}
        runs = Run.objects.filter(pk__in=tags, live=True, thread__source=source)
        ours = set(runs.values_list("pk", flat=True))
        return [step for step in recent if step.summary.get("run") not in ours]

    def _answers(self) -> Iterator[ExternalChange]:
        """Questions that were answered with no run from here, even if no checkpoint followed."""
        closed = [r for r in self._reviews if r.closure == Review.Closure.ANSWERED and r.task_path]
        started = self._thread.runs.filter(live=True).exclude(started_at=None)
        tried = set(started.values_list("review_id", flat=True)) if closed else set()
        for review in (review for review in closed if review.pk not in tried):
            tasks = self._history.tasks(review.key)
            if any(t.path == review.task_path and len(t.answers) > review.number for t in tasks):
                yield ExternalChange(Kind.RESUME, review.key, {"nodes": [review.node]}, review)

    def _made(self, step: Step) -> ExternalChange | None:
        when = {"happened_at": step.time and step.time.isoformat()}
        if step.origin == "update":
            return ExternalChange(
                Kind.EDIT, step.key, when | {"fields": step.summary.get("changed", [])}
            )
        if step.origin == "fork" and not step.ns:
            return ExternalChange(Kind.FORK, step.key, when | {"forked_from": step.parent_id})
        paused = self._steps.get(step.parent)
        if step.origin == "loop" and paused and (nodes := self._waited_for(paused, step)):
            return ExternalChange(Kind.RESUME, paused.key, when | {"nodes": nodes})
        return None

    def _waited_for(self, paused: Step, step: Step) -> list[str]:
        """The nodes that somebody had to let run, if the thread was paused there."""
        summary = paused.summary
        # A subgraph's question or error is repeated at each level above it, and counts once.
        stopped = {*summary.get("asked", ()), *summary.get("raised", ())}
        if nodes := stopped and stopped - self._subgraphs_of(paused):
            return sorted(nodes) if self._was_resumed(paused, step) else []
        stop = Stop(paused.key, summary.get("next", []), summary.get("nodes", []))
        return stop.before if self._is_gate(stop) and self._was_resumed(paused, step) else []

    def _is_gate(self, stop: Stop) -> bool:
        """Whether the stop is a breakpoint. Cached, since a long thread repeats its stops."""
        place = channels.graph_path(stop.key.ns), tuple(stop.before), tuple(stop.after)
        if place not in self._declared:
            self._declared[place] = bool(self._catalog.breakpoint_at(self._thread, stop))
        return self._declared[place] or stop.key in self._gates

    def _subgraphs_of(self, paused: Step) -> set[str]:
        return {
            channels.graph_path(step.ns).rpartition("|")[2]
            for step in self._steps.values()
            if (step.enclosing_ns, step.enclosing_id) == paused.key
        }

    def _was_resumed(self, paused: Step, step: Step) -> bool:
        """Whether `step` came of a resume. Only that notes versions under `__interrupt__`."""
        before, after = self._history.outline(paused.key), self._history.outline(step.key)
        if before and after and after.listing:  # a server's API has no versions, but names runs
            return before.metadata.get("run_id") != after.metadata.get("run_id")
        noted = []
        for row in map(self._history.row, (paused.key, step.key)):
            seen = Contents(row).envelope.get("versions_seen") if row else None
            noted.append(seen.get(channels.INTERRUPT) if isinstance(seen, dict) else None)
        return bool(noted[1]) and noted[0] != noted[1]
