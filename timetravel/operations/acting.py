"""Asking for a live action, or for its preview. Pages and the API both call these."""

from typing import Any

from django.db import transaction

from timetravel.access.permissions import Permission, require
from timetravel.access.tokens import digest_of
from timetravel.archive.settling import lock_thread
from timetravel.audit.actors import Actor
from timetravel.audit.chain import record
from timetravel.audit.events import Event
from timetravel.errors import Conflict, Invalid
from timetravel.executor.leases import wake_workers
from timetravel.executor.position import MOVED
from timetravel.models import Review, Run, Thread
from timetravel.models.operations import Operation
from timetravel.models.teamwork import OperationApproval
from timetravel.reviews.checking import check_reason
from timetravel.reviews.deciding import changes_of

from . import approvals
from .outlook import Intent, Outlook

Action = Operation.Action
EVENTS = {
    Action.RETRY: Event.THREAD_RETRIED,
    Action.CONTINUE: Event.THREAD_CONTINUED,
    Action.EDIT: Event.THREAD_EDITED,
    Action.ROLLBACK: Event.THREAD_ROLLED_BACK,
    Action.ADOPT: Event.EXPERIMENT_ADOPTED,
    Action.RESULT: Event.RESULT_GIVEN,
    Action.END: Event.THREAD_ENDED,
}


@transaction.atomic
def operate(
    *,
    actor: Actor,
    thread: Thread,
    intent: Intent,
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
    key = digest_of(idempotency_key) if idempotency_key else ""
    if key and (done := thread.operations.filter(actor=actor.key, idempotency_key=key).first()):
        return done.run
    if key and thread.operation_approvals.filter(actor=actor.key, idempotency_key=key).exists():
        return None
    outlook = _possible(thread, intent, seen)
    edits = outlook.checked(intent.edits)
    if intent.action == Action.EDIT and not edits:
        raise Invalid("There is nothing to save: no field was changed.", field="edits")
    require_reason(reason)
    outlook.position.require_confirmed(
        intent.action, stalled=confirm_stalled, repeat=confirm_repeat
    )
    confirmed = dict.fromkeys(outlook.confirmations, True)
    details = _details(outlook, edits) | {"reason": reason} | confirmed
    queues = approvals.guarding_queues(outlook, edits)
    first = approvals.seconded(actor, outlook, edits, queues) if queues else None
    if queues and not first:
        approvals.approve_first(actor, outlook, edits, details, key)
        return None
    run = enqueue(
        actor, outlook, live=True, edits=edits, reason=reason, idempotency_key=key, **confirmed
    )
    if first:
        details |= approvals.use(first, run)
    record(EVENTS[Action(intent.action)], actor=actor, thread=thread, run=run, details=details)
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
    *, actor: Actor, thread: Thread, intent: Intent, seen: str | None = None
) -> tuple[Run, Outlook]:
    """Queue a rehearsal on a scratch copy. It runs no node and does not touch the source."""
    require(actor, Permission.OPERATE, thread.source)
    outlook = _possible(thread, intent, seen)
    return enqueue(actor, outlook, live=False, edits=outlook.checked(intent.edits)), outlook


def require_reason(reason: str) -> None:
    if not reason.strip():
        raise Invalid("Give a reason, for the audit trail.", field="reason")
    check_reason(reason)


def _possible(thread: Thread, intent: Intent, seen: str | None) -> Outlook:
    outlook = Outlook(thread, intent)
    if seen not in (None, outlook.position.seen):
        raise Conflict(MOVED)
    outlook.require_possible()
    return outlook


def enqueue(actor: Actor, outlook: Outlook, *, live: bool, **fields: Any) -> Run:
    thread, experiment = outlook.thread, outlook.intent.experiment
    failed_at = [key for key, _ in outlook.position.standing.failures]
    request: dict[str, Any] = {"head": thread.head_id, "failed_at": failed_at}
    if review := outlook.intent.review:
        request["review_status"] = review.status
    elif stuck := thread.reviews.filter(status=Review.Status.STUCK).values_list("pk", flat=True):
        request["stuck"] = list(stuck)  # their receipts show this run too
    run = Run.objects.create(
        kind=Run.Kind.OPERATION,
        live=live,
        thread=thread,
        graph=str(outlook.situation.match.graph),
        review=review,
        request=request,
    )
    Operation.objects.create(
        run=run,
        thread=thread,
        action=outlook.action,
        ns=outlook.key.ns,
        checkpoint_id=outlook.key.checkpoint_id,
        adopted=experiment.thread if experiment else None,
        adopted_name=experiment.name if experiment else "",
        nodes=outlook.nodes,
        results=outlook.intent.results,
        seen=outlook.position.seen,
        actor=actor.key,
        actor_name=actor.name,
        **fields,
    )
    wake_workers()
    return run


def _details(outlook: Outlook, edits: dict[str, Any]) -> dict[str, Any]:
    details: dict[str, Any] = {"head": outlook.thread.head_id, **outlook.key._asdict()}
    if outlook.nodes:
        details["undone" if outlook.action == Action.ROLLBACK else "nodes"] = outlook.nodes
    if edits:
        details["changes"] = changes_of(edits, outlook.situation.fields)
    if experiment := outlook.intent.experiment:
        details["experiment"] = experiment.name
        details["changed_fields"] = [change.name for change in outlook.changes({})]
    return details
