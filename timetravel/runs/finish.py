"""How a run ends, what that means for its review, and whether somebody else ran its step too.

An application that takes no store claim shows only by a second child of the run's first checkpoint.
"""

import datetime as dt
import logging
from collections import Counter
from collections.abc import Iterable
from typing import Any

from django.db import transaction
from django.db.models import QuerySet
from django.db.models.functions import Now
from django.utils import timezone

from timetravel.accounts.masking import mask_urls
from timetravel.accounts.permissions import Permission, require, require_reviewer
from timetravel.archive import open_reviews
from timetravel.archive.graph_match import Catalog
from timetravel.archive.history import ArchivedHistory, Steps
from timetravel.archive.status import lock_thread, refresh_status
from timetravel.audit.events import SYSTEM, Actor, Event
from timetravel.audit.log import record
from timetravel.errors import Conflict, Invalid, SourceError
from timetravel.formats.rows import Key
from timetravel.models import Attempt, Decision, Review, Run, Thread
from timetravel.monitoring.notifications.feed import publish_outcome
from timetravel.runs.live_actions.preconditions import Position, runs_nodes
from timetravel.sources.sync import sync_thread

from . import queue
from .kinds import kind_of

log = logging.getLogger(__name__)

Status = Run.Status
PREVIEW_LIFETIME = dt.timedelta(minutes=10)
Step = tuple[Key, dict[str, Any]]  # a checkpoint, with its summary


def catch_up(run: Run, *, full: bool = False) -> None:
    """Archive what the run did. If the store is out of reach, ordinary sync will do it later."""
    try:
        sync_thread(run.thread, full=full)
    except SourceError as error:
        log.warning("Run %s could not re-read its thread: %s", run.pk, error)


@transaction.atomic
def end(
    run: Run,
    status: str,
    *,
    only: QuerySet[Run] | None = None,
    actor: Actor = SYSTEM,
    event: Event = Event.RUN_ENDED,
    error: str = "",
    traceback: str = "",
    result: dict[str, Any] | None = None,
) -> bool:
    """End the run if `only` still selects it; by default, if our lease stands."""
    thread = lock_thread(run.thread_id)
    error, result = mask_urls(error), result or {}
    kept = {name: run.result[name] for name in ("code",) if name in run.result} | result
    values = {"status": status, "error": error, "traceback": mask_urls(traceback), "result": kept}
    selected = queue.leased_run(run) if only is None else only
    if not selected.update(**values, finished_at=timezone.now(), lease_until=None):
        return False
    run.refresh_from_db()
    if run.live:
        if run.review_id:
            _update_review(run, thread)
        kind_of(run).release(run, thread)
        _note_unfinished(run, thread)
        publish_outcome(run, thread)
        details = {"status": status, "error": error} | result
        details.pop("measures", None)  # timings for the health page
        record(event, actor=actor, thread=thread, review=run.review, run=run, details=details)
        queue.wake_workers()
    return True


def _update_review(run: Run, thread: Thread) -> None:
    """Give the run's review the status that says what it needs now."""
    if run.status == Status.UNKNOWN:
        stuck = Review.objects.filter(pk=run.review_id or 0)
        stuck.update(status=Review.Status.STUCK, trouble_told=False)
        return
    history = ArchivedHistory(thread)
    refresh_status([history])  # moves the review to the checkpoint that the run's edit made
    review = Review.objects.get(pk=run.review_id or 0)
    only_saved = run.decision is not None and run.decision.action == Decision.Action.SAVE
    pending = open_reviews.is_pending(review, history)
    if only_saved or run.status == Status.REFUSED or run.started_at is None:
        review.status = run.request["review_status"]
    elif pending and run.status in (Status.CANCELLED, Status.TIMED_OUT):
        review.status = run.request["review_status"]  # it stopped before the node ran
    else:
        review.status = _status_after(run, review, history, pending=pending)
        if review.needs_attention and not run.was_settled:
            review.trouble_told = False
    review.save(update_fields=["status", "trouble_told"])
    if pending and run.started_at and not only_saved and review.status != Review.Status.OPEN:
        Attempt.objects.get_or_create(digest=Attempt.digest_of(review))
    refresh_status([history])  # closes it again if its question has gone


def _status_after(run: Run, review: Review, history: ArchivedHistory, *, pending: bool) -> str:
    """The review's next status. One whose step took effect is never to be answered again."""
    if run.status == Status.SUCCEEDED:
        return Review.Status.DECIDED
    if pending:
        paid = Position(history.thread).took_effect
        return Review.Status.STUCK if paid else Review.Status.FAILED
    others = history.thread.reviews.filter(status__in=Review.TROUBLED).exclude(pk=review.pk)
    stuck = open_reviews.is_stuck(review, history, open_reviews.pauses(history, Catalog()))
    return Review.Status.STUCK if stuck and not others.exists() else Review.Status.DECIDED


def _note_unfinished(run: Run, thread: Thread) -> None:
    """Keep the work that the run left, for its receipt. The next run overwrites the store's."""
    broke_off = run.started_at and run.status != Status.SUCCEEDED
    if broke_off and runs_nodes(run) and thread.derived_version and not run.was_settled:
        left = [
            {"id": work.id, "call": work.call_id, "name": work.name, "progress": work.progress}
            for work in Position(thread, recovering=_review_of(run)).work
        ]
        run.request |= {"unfinished": left}
        Run.objects.filter(pk=run.pk).update(request=run.request)


def _review_of(run: Run) -> Review | None:
    return Review.objects.filter(pk=run.review_id or 0).first()


def sweep() -> None:
    """Deal with runs whose worker went silent. Only one that ran nothing is queued again."""
    expired = Run.objects.filter(status=Status.RUNNING, lease_until__lt=Now())
    for run in expired.select_related("thread__source", "decision", "review"):
        same = expired.filter(pk=run.pk, lease=run.lease)
        if run.on_server:
            continue  # its server goes on with it, and a worker takes it over
        if run.suspended:
            queue.requeue(same.filter(lease_until=run.lease_until))  # going on renews the lease
        elif run.started_at:
            kind_of(run).recover(run, "The worker stopped answering.", only=same)
        elif run.cancel_requested:
            end(run, Status.CANCELLED, only=same.filter(started_at=None))
        else:
            queue.requeue(same.filter(started_at=None))
    clear_previews()


def clear_previews() -> None:
    previews = Run.objects.filter(live=False).exclude(kind=Run.Kind.EXPERIMENT)
    old = previews.filter(created_at__lt=timezone.now() - PREVIEW_LIFETIME)
    if old.exists():
        old.delete()


def permission_for(run: Run) -> Permission:
    """What it takes to cancel or settle a run."""
    return kind_of(run).permission(run)


def require_say(actor: Actor, run: Run) -> None:
    """Raise unless the actor may cancel or settle the run.

    Settling can let a payment be made again, so a decision's run stays with its queue.
    """
    require(actor, permission_for(run), run.thread.source)
    if run.live and run.review:
        require_reviewer(actor, run.review)


@transaction.atomic
def cancel_run(*, actor: Actor, run: Run) -> None:
    """Cancel a run: a queued one ends at once, and a running one stops at its next step."""
    require_say(actor, run)
    thread = lock_thread(run.thread_id)
    this = Run.objects.filter(pk=run.pk)
    if not this.filter(status__in=Run.ACTIVE).update(cancel_requested=True):
        raise Conflict("This run has already ended.")
    if run.live:
        record(Event.RUN_CANCELLED, actor=actor, thread=thread, review=run.review, run=run)
    end(run, Status.CANCELLED, only=this.filter(status=Status.QUEUED))


def settle_run(*, actor: Actor, run: Run, took_effect: bool, reason: str) -> None:
    """Record what a person found out about an unknown run, which unlocks its thread.

    Either way it has failed, unless the thread has got further since: the store lacks the step.
    """
    require_say(actor, run)
    if not reason.strip():
        raise Invalid("Say how you checked, for the audit trail.", field="reason")
    catch_up(run)
    status, error = Status.FAILED, "It was cut off, and was found to have had no effect."
    if took_effect and _left_unfinished(run):
        error = "It was cut off after it had taken effect, so the thread lacks the step's result."
    elif took_effect:
        status, error = Status.SUCCEEDED, ""
    settled = end(
        run,
        status,
        only=Run.objects.filter(pk=run.pk, status=Status.UNKNOWN),
        actor=actor,
        event=Event.RUN_SETTLED,
        error=error,
        result={"settled_by": actor.name, "took_effect": took_effect, "reason": reason},
    )
    if not settled:
        raise Conflict("Only a run whose outcome is unknown can be settled.")


def _left_unfinished(run: Run) -> bool:
    position = Position(Thread.objects.get(pk=run.thread_id))
    review, history = _review_of(run), position.history
    if review is None:
        return bool(position.standing.failures or position.standing.busy)
    if open_reviews.edited_from(history).get(review.key):  # the run's own edit is still the head
        return True
    return open_reviews.is_stuck(review, history, position.pauses)


def repeated_nodes(run: Run, steps: Steps) -> list[str]:
    """The nodes that somebody else ran from a checkpoint that this run went on from."""
    ours = [step for step in steps.values() if step.summary.get("run") == run.pk]
    parents = {step.parent for step in ours if step.parent_id and step.origin != "fork"}
    rivals = [
        step
        for step in steps.values()
        if step.parent in parents and step.origin == "loop" and step.summary.get("run") != run.pk
    ]
    return sorted({node for step in rivals for node in step.summary.get("nodes") or ["A node"]})


def repeat_warning(run: Run, nodes: list[str]) -> str:
    names = ", ".join(nodes) or (run.review.node if run.review else "The step")
    if runs_nodes(run):
        return (
            f"{names} ran twice: the application resumed the same step without taking a claim. "
            "Check whether its effect happened twice."
        )
    return f"{names} ran all the same: the application resumed the step without taking a claim."


def with_any_repeat(run: Run, result: dict[str, Any]) -> dict[str, Any]:
    """A result for a run that is ending. Its `ran_twice` is True if the run itself saw a repeat."""
    nodes = repeated_nodes(run, Steps(run.thread))
    if not (nodes or result.get("ran_twice")):
        return result
    return _with_repeat(result, repeat_warning(run, nodes))


def _with_repeat(result: dict[str, Any], warning: str) -> dict[str, Any]:
    return result | {"ran_twice": warning, "warnings": [warning, *result.get("warnings", ())]}


def notice_repeats(thread: Thread, steps: Steps) -> list[Run]:
    """Mark the runs whose step was repeated after they had ended, and return them."""
    marked = []
    for run in thread.runs.filter(live=True, started_at__isnull=False, finished_at__isnull=False):
        nodes = [] if "ran_twice" in run.result else repeated_nodes(run, steps)
        if nodes and _mark(run, repeat_warning(run, nodes)):
            marked.append(run)
    return marked


@transaction.atomic
def _mark(run: Run, warning: str) -> bool:
    thread = lock_thread(run.thread_id)
    run.refresh_from_db()
    if "ran_twice" in run.result:
        return False
    run.result = _with_repeat(run.result, warning)
    run.save(update_fields=["result"])
    subject: dict[str, Any] = {"thread": thread, "review": run.review, "run": run}
    record(Event.RUN_REPEATED, actor=SYSTEM, details={"warning": warning}, **subject)
    return True


def note_finished(run: Run, history: ArchivedHistory) -> None:
    """Keep the parallel tasks that had finished before the run. Later, the store cannot tell."""
    finished = {
        head.ns: [task.name for task in history.tasks(head) if task.scheduled and task.finished]
        for head in history.standing.heads
    }
    if any(finished.values()):
        run.request |= {"finished": finished}
        Run.objects.filter(pk=run.pk).update(request=run.request)


def without_finished(run: Run, steps: Iterable[Step]) -> list[Step]:
    """The run's checkpoints, oldest first, each naming only the nodes that the run itself ran."""
    finished, own = dict(run.request.get("finished", {})), []
    for key, summary in steps:
        if nodes := Counter[str](summary.get("nodes", ())):
            nodes -= Counter(finished.pop(key.ns, ()))
        own.append((key, summary | {"nodes": list(nodes.elements())}))
    return own
