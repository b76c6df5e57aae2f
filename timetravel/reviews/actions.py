"""The changes that a reviewer can make. Pages and the API both call these."""

from dataclasses import dataclass
from typing import Any

from django.db import transaction
from django.utils import timezone

from timetravel.accounts.permissions import Permission, require
from timetravel.archive.graph_match import Catalog
from timetravel.archive.history import ArchivedHistory
from timetravel.archive.open_reviews import route
from timetravel.archive.status import lock_thread, refresh_status
from timetravel.archive.store_claims import require_unclaimed
from timetravel.audit.events import SYSTEM, Actor, Event
from timetravel.audit.log import record
from timetravel.errors import Conflict, Forbidden, Invalid, Unconfirmed
from timetravel.formats.story import node_subject
from timetravel.formats.values import plain
from timetravel.models import Approval, Decision, Review, Run, Thread
from timetravel.runs.handover import hand_over
from timetravel.runs.queue import IdempotencyKey, wake_workers

from . import history
from .claims import locked, record_on, require_free, require_waiting, set_claim
from .context import ReviewContext, StateField
from .history import Earlier, require_seen
from .policies import apply_policies
from .validation import Proposal, check_proposal, check_reason
from .warnings import cautions_of


@transaction.atomic
def decide(
    *,
    actor: Actor,
    review: Review,
    proposal: Proposal,
    reason: str = "",
    checkpoint_id: str | None = None,
    confirm_repeat: bool = False,
    idempotency_key: str = "",
    via: str = "api",
    shown: Earlier | None = None,
) -> Run | None:
    """Store a decision and queue its run. Of many callers, one wins and the rest get Conflict.

    `checkpoint_id` is the checkpoint that the person was looking at, if the caller knows it.
    `shown` is the earlier decision that their form started from.
    There is no run while a second approval is awaited.
    """
    require(actor, Permission.DECIDE, review.thread.source)
    review = locked(review)
    key = IdempotencyKey(actor, idempotency_key)
    if first := key.used_in(review.decisions.all()).first():
        return first.run
    if key.used_in(review.approvals.all()).exists():
        return None
    require_waiting(review, checkpoint_id)
    require_free(actor, review)
    request = _Request(actor, reason, confirm_repeat, key.digest, via, shown)
    return _decide(request, review, proposal)


@transaction.atomic
def decide_by_default(*, review: Review, proposal: Proposal, reason: str) -> Run | None:
    """The system's own decision at a deadline. It never counts as one of two approvals."""
    require_waiting(review := locked(review))
    return _decide(_Request(SYSTEM, reason, False, "", "deadline"), review, proposal)


@dataclass(frozen=True, slots=True)
class _Request:
    actor: Actor
    reason: str
    confirm_repeat: bool
    key: str
    via: str
    shown: Earlier | None = None


def _decide(request: _Request, review: Review, proposal: Proposal) -> Run | None:
    actor, context, queue = request.actor, ReviewContext(review), review.queue
    if context.cannot_run:
        raise Invalid(context.cannot_run)
    route(review, context.history, context.catalog)  # policies never rest on a stale column
    if actor == SYSTEM and review.queue != queue:
        raise Conflict("The review belongs to another queue now.")
    check_reason(request.reason)
    proposal = check_proposal(context, proposal)
    if request.via in ("page", "together"):
        require_seen(actor, context, proposal, request.shown)
    two_approvals = apply_policies(actor, context, proposal, request.reason)
    confirmed_at = timezone.now() if request.confirm_repeat else None
    require_unclaimed(context.history, confirmed_at=confirmed_at)
    if context.repeats and proposal.action == Decision.Action.RESUME and not request.confirm_repeat:
        raise Unconfirmed(
            f"{node_subject(context.repeats)} was already started at this step, and left no "
            "result. Running it again may repeat its effects: confirm that",
            "confirm_repeat",
        )
    if two_approvals and actor == SYSTEM:
        raise Forbidden("It takes two people to approve this.")
    first = history.seconded(actor, review, proposal) if actor != SYSTEM else None
    voided = None if first else history.void_pending(review)
    details, run = _details(context, proposal, request.reason), None
    if proposal.action != Decision.Action.SAVE:
        set_claim(review, None)
    if two_approvals and not first:
        history.approve_first(actor, review, request.reason, request.key, **proposal.as_request())
    else:
        run = _commit(request, context, proposal, first)
    if voided:
        record_on(review, Event.APPROVAL_VOIDED, actor, {"approved_by": voided.actor_name})
    details |= {"first_approved_by": first.actor_name} if first else {}
    event = Event.REVIEW_DECIDED if run else Event.APPROVAL_GIVEN
    record(event, actor=actor, thread=review.thread, review=review, run=run, details=details)
    return run


def _commit(
    request: _Request, context: ReviewContext, proposal: Proposal, first: Approval | None
) -> Run:
    review, was = context.review, context.review.status
    shown: dict[str, Any] = {
        "via": request.via,
        "queue": review.queue_title,
        "instructions": review.policy.instructions,
        "cautions": cautions_of(context) if request.via not in ("api", "deadline") else [],
    }
    if context.on_server:  # which may write the edits over the checkpoint that was reviewed
        values = context.state.values
        shown["before"] = {name: plain(values[name]) for name in proposal.edits if name in values}
    waiting = Review.objects.filter(pk=review.pk, status=was)
    if not waiting.update(status=Review.Status.DECIDED, dismissed=False):
        raise Conflict("This review has already been decided.")
    decision = Decision.objects.create(
        review=review,
        checkpoint_id=review.checkpoint_id,
        reason=request.reason,
        actor=request.actor.key,
        actor_name=request.actor.name,
        idempotency_key=request.key,
        shown=shown,
        **proposal.as_request(),
    )
    if first:
        first.decision = decision
        first.save(update_fields=["decision"])
    asked: dict[str, Any] = {"review_status": was, "repeat": request.confirm_repeat}
    if context.hands_over:
        return hand_over(decision, asked)
    return _enqueue(context, Run.Kind.DECISION, asked, decision)


def request_preview(*, actor: Actor, review: Review, proposal: Proposal) -> Run:
    """Queue a rehearsal on a scratch copy. It runs no node and does not touch the source."""
    require(actor, Permission.PREVIEW, review.thread.source)
    require_waiting(review)
    context = ReviewContext(review)
    if context.cannot_preview:
        raise Invalid(context.cannot_preview)
    proposal = check_proposal(context, proposal, draft=True)
    return _enqueue(context, Run.Kind.PREVIEW, proposal.as_request())


@transaction.atomic
def choose_graph(*, actor: Actor, thread: Thread, name: str, was: str | None = None) -> None:
    """Say which graph wrote a thread. `was` is the choice that the person saw, if it is known."""
    require(actor, Permission.DECIDE, thread.source)
    names = [graph.name for graph in Catalog().usable]
    if name not in names:
        raise Invalid(f"No graph is named {name!r}. Loaded: {', '.join(names) or 'none'}.")
    thread = lock_thread(thread.pk)
    if was is not None and thread.graph not in (was, name):
        raise Conflict(f"Somebody has chosen {thread.graph} meanwhile. Look at the thread again.")
    thread.graph = name
    thread.save(update_fields=["graph"])
    if thread.derived_version:
        refresh_status([ArchivedHistory(thread)])
    record(Event.GRAPH_CHOSEN, actor=actor, thread=thread, details={"graph": name})


def _enqueue(
    context: ReviewContext, kind: str, request: dict[str, Any], decision: Decision | None = None
) -> Run:
    run = Run.objects.create(
        kind=kind,
        live=decision is not None,
        thread=context.thread,
        review=context.review,
        decision=decision,
        graph=context.graph_name,
        request=request,
    )
    wake_workers()
    return run


def _details(context: ReviewContext, proposal: Proposal, reason: str) -> dict[str, Any]:
    review = context.review
    details: dict[str, Any] = {
        "action": proposal.action,
        "question": review.title,
        "queue": review.queue_title,
        "node": review.node,
        "ns": review.ns,
        "checkpoint_id": review.checkpoint_id,
        "reason": reason,
        "changes": changes_of(proposal.edits, context.fields),
    }
    if proposal.argument_edits:
        details["argument_changes"] = changes_of(proposal.argument_edits, context.argument)
    if review.kind == Review.Kind.INTERRUPT and proposal.action == Decision.Action.RESUME:
        details["answer"] = proposal.answer
    return details


def changes_of(edits: dict[str, Any], fields: dict[str, StateField]) -> dict[str, Any]:
    """Each edited field `before` and `after`, for the audit trail. An unset one has no `before`."""
    changes: dict[str, Any] = {}
    for name, value in edits.items():
        was = fields.get(name)
        changes[name] = {"before": plain(was.value)} if was and was.is_set else {}
        changes[name]["after"] = value
    return changes
