"""Asking for a live action or its preview, and retrying all threads that have one error."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from django.db import IntegrityError, transaction
from django.db.models import QuerySet

from timetravel.accounts.masking import masked_text
from timetravel.accounts.permissions import Permission, require, require_somewhere, visible
from timetravel.archive.graph_match import Catalog
from timetravel.archive.status import lock_thread
from timetravel.audit.events import Actor
from timetravel.audit.log import record
from timetravel.errors import Conflict, Invalid, TimetravelError
from timetravel.formats.texts import error_signature
from timetravel.models import (
    BulkResult,
    BulkRetry,
    Operation,
    OperationApproval,
    Review,
    Run,
    Tag,
    Thread,
)
from timetravel.models.kinds import experiment_kinds
from timetravel.reviews.actions import changes_of
from timetravel.reviews.validation import check_reason
from timetravel.runs.queue import IdempotencyKey, wake_workers

from . import approvals
from .definitions import DEFINITIONS, Action, ActionRequest
from .preconditions import MOVED, Position
from .preview import ActionPreview, really_ran

MAX_THREADS = 200
RETRY = ActionRequest(Operation.Action.RETRY)
_NEEDS_CARE = "It has a warning or a confirmation of its own. Retry it from its page."
_OTHER_ERROR = "It is not stopped by this error now."


@transaction.atomic
def operate(
    *,
    actor: Actor,
    thread: Thread,
    intent: ActionRequest,
    reason: str,
    seen: str | None = None,
    confirm_stalled: bool = False,
    confirm_repeat: bool = False,
    idempotency_key: str = "",
) -> Run | None:
    """Record the action and queue its run. Of many callers, one wins and the rest get Conflict.

    `seen` is the `Position.seen` that the person previewed. Without it, the thread must stay as
    the archive has it now. There is no run while a second approval is awaited.
    """
    require(actor, Permission.OPERATE, thread.source)
    thread = lock_thread(thread.pk)
    key = IdempotencyKey(actor, idempotency_key)
    if done := key.used_in(thread.operations.all()).first():
        return done.run
    if key.used_in(thread.operation_approvals.all()).exists():
        return None
    preview = _possible(thread, intent, seen)
    edits = preview.checked(intent.edits)
    if intent.action == Action.EDIT and not edits:
        raise Invalid("There is nothing to save: no field was changed.", field="edits")
    require_reason(reason)
    preview.position.require_confirmed(
        intent.action, stalled=confirm_stalled, repeat=confirm_repeat
    )
    confirmed = dict.fromkeys(preview.confirmations, True)
    details = _details(preview, edits) | {"reason": reason} | confirmed
    queues = approvals.guarding_queues(preview, edits)
    first = approvals.seconded(actor, preview, edits, queues) if queues else None
    if queues and not first:
        approvals.approve_first(actor, preview, edits, details, key.digest)
        return None
    stored = {"edits": edits, "reason": reason, "idempotency_key": key.digest}
    run = enqueue(actor, preview, live=True, **stored, **confirmed)
    if first:
        details |= approvals.use(first, run)
    event = DEFINITIONS[Action(intent.action)].event
    record(event, actor=actor, thread=thread, run=run, details=details)
    return run


@transaction.atomic
def turn_down(*, actor: Actor, approval: OperationApproval) -> None:
    """Void the first of two approvals of a live action. One person is enough for that."""
    require(actor, Permission.OPERATE, approval.thread.source)
    thread = lock_thread(approval.thread_id)
    approval.refresh_from_db()
    if approval.operation_id:
        raise Conflict("Somebody gave the second approval first.")
    if not approval.voided:
        approvals.void_unused(actor, thread)


@transaction.atomic
def preview_operation(
    *, actor: Actor, thread: Thread, intent: ActionRequest, seen: str | None = None
) -> tuple[Run, ActionPreview]:
    """Queue a rehearsal on a scratch copy. It runs no node and does not touch the source."""
    require(actor, Permission.OPERATE, thread.source)
    preview = _possible(thread, intent, seen)
    return enqueue(actor, preview, live=False, edits=preview.checked(intent.edits)), preview


def require_reason(reason: str) -> None:
    if not reason.strip():
        raise Invalid("Give a reason, for the audit trail.", field="reason")
    check_reason(reason)


def _possible(thread: Thread, intent: ActionRequest, seen: str | None) -> ActionPreview:
    preview = ActionPreview(thread, intent)
    if seen not in (None, preview.position.seen):
        raise Conflict(MOVED)
    preview.require_possible()
    return preview


def enqueue(actor: Actor, preview: ActionPreview, *, live: bool, **fields: Any) -> Run:
    thread, experiment = preview.thread, preview.intent.experiment
    failed_at = [key for key, _ in preview.position.standing.failures]
    request: dict[str, Any] = {"head": thread.head_id, "failed_at": failed_at}
    if review := preview.intent.review:
        request["review_status"] = review.status
    elif stuck := thread.reviews.filter(status=Review.Status.STUCK).values_list("pk", flat=True):
        request["stuck"] = list(stuck)  # their receipts show this run too
    run = Run.objects.create(
        kind=Run.Kind.OPERATION,
        live=live,
        thread=thread,
        graph=preview.review_context.graph_name,
        review=review,
        request=request,
    )
    Operation.objects.create(
        run=run,
        thread=thread,
        action=preview.action,
        ns=preview.key.ns,
        checkpoint_id=preview.key.checkpoint_id,
        adopted=experiment.thread if experiment else None,
        adopted_name=experiment.name if experiment else "",
        nodes=preview.nodes,
        results=preview.intent.results,
        seen=preview.position.seen,
        actor=actor.key,
        actor_name=actor.name,
        **fields,
    )
    wake_workers()
    return run


def _details(preview: ActionPreview, edits: dict[str, Any]) -> dict[str, Any]:
    details: dict[str, Any] = {"head": preview.thread.head_id, **preview.key._asdict()}
    if preview.nodes:
        details["undone" if preview.action == Action.ROLLBACK else "nodes"] = preview.nodes
    if edits:
        details["changes"] = changes_of(edits, preview.review_context.fields)
    if experiment := preview.intent.experiment:
        details["experiment"] = experiment.name
        details["changed_fields"] = [change.name for change in preview.changes({})]
    return details


def errors_at_head(position: Position) -> list[int]:
    source = position.thread.source
    errors = [masked_text(task.error or "", source) for _, task in position.standing.failures]
    return [Tag.digest_of(Tag.Kind.ERROR, "", error_signature(error)) for error in errors]


@dataclass(frozen=True, slots=True)
class Candidate:
    thread: Thread
    seen: str
    nodes: list[str]
    obstacle: str


def failed_with(actor: Actor, error: int) -> QuerySet[Thread]:
    """The failed threads that have had this error, oldest first."""
    tagged = Tag.objects.filter(kind=Tag.Kind.ERROR, digest=error).values("thread_id")
    threads = Thread.objects.filter(pk__in=tagged, standing=Thread.Standing.FAILED, deleted_at=None)
    threads = threads.exclude(source__kind__in=experiment_kinds()).select_related("source")
    return visible(actor, threads, "source", Permission.OPERATE).order_by("pk")


def error_text(actor: Actor, error: int) -> str:
    tags = visible(actor, Tag.objects.filter(kind=Tag.Kind.ERROR, digest=error), "thread__source")
    return tags.values_list("value", flat=True).first() or ""


def candidates(actor: Actor, error: int, after: int = 0) -> list[Candidate]:
    """Up to `MAX_THREADS` of them, from the first whose key is above `after`."""
    threads, catalog = failed_with(actor, error).filter(pk__gt=after), Catalog()
    return [_candidate(thread, error, catalog) for thread in threads[:MAX_THREADS]]


def _candidate(thread: Thread, error: int, catalog: Catalog) -> Candidate:
    preview = ActionPreview(thread, RETRY, catalog)
    obstacle = _other_error(preview.position, error) or preview.obstacle
    if not obstacle and (preview.confirmations or really_ran(thread)):
        obstacle = _NEEDS_CARE
    return Candidate(thread, preview.position.seen, preview.next, obstacle)


def _other_error(position: Position, error: int) -> str:
    return "" if error in errors_at_head(position) else _OTHER_ERROR


def retry_all(
    *, actor: Actor, error: int, seen: Mapping[int, str], reason: str, idempotency_key: str = ""
) -> BulkRetry:
    """Retry the threads in `seen`, each in a run and with checks of its own.

    `seen` maps the key of each thread that was previewed to its `Candidate.seen`.

    No other thread is touched, and one that is refused does not hold the rest back.
    """
    require_somewhere(actor, Permission.OPERATE)
    if not 0 < len(seen) <= MAX_THREADS:
        raise Invalid(f"Choose from 1 to {MAX_THREADS} threads.", field="threads")
    require_reason(reason)
    threads = Thread.objects.filter(pk__in=seen).select_related("source").order_by("pk")
    chosen = list(visible(actor, threads, "source"))
    if missing := seen.keys() - {thread.pk for thread in chosen}:
        raise Invalid(f"No thread has the key {min(missing)}.", field="threads")
    key = IdempotencyKey(actor, idempotency_key)
    try:
        with transaction.atomic():
            bulk = BulkRetry.objects.create(
                error=error, actor=actor.key, actor_name=actor.name, idempotency_key=key.digest
            )
    except IntegrityError:
        return key.used_in(BulkRetry.objects.all()).get()
    # A transaction each, since the audit head is locked after a thread, never before the next.
    for thread in chosen:
        with transaction.atomic():
            run, refusal = _retry(actor, thread, error, seen[thread.pk], reason)
            BulkResult.objects.create(bulk=bulk, thread=thread, run=run, refusal=refusal)
    return bulk


def _retry(
    actor: Actor, thread: Thread, error: int, seen: str, reason: str
) -> tuple[Run | None, str]:
    try:
        if refusal := _other_error(Position(thread), error):
            raise Conflict(refusal)
        return operate(actor=actor, thread=thread, intent=RETRY, reason=reason, seen=seen), ""
    except TimetravelError as refused:
        return None, str(refused)


def results_of(actor: Actor, bulk: BulkRetry) -> list[BulkResult]:
    results = bulk.results.select_related("thread__source", "run").order_by("pk")
    found = list(visible(actor, results, "thread__source"))
    if not found and bulk.actor != actor.key:
        raise BulkRetry.DoesNotExist
    return found
