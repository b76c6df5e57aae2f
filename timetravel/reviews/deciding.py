"""The changes that a reviewer can make. Pages and the API both call these."""

from typing import Any

from django.db import transaction
from django.db.models import QuerySet

from timetravel.access.permissions import Permission, require
from timetravel.access.tokens import digest_of
from timetravel.archive.catalog import Catalog
from timetravel.archive.history import ArchivedHistory
from timetravel.archive.settling import lock_thread, settle
from timetravel.audit.actors import Actor
from timetravel.audit.chain import record
from timetravel.audit.events import Event
from timetravel.errors import Conflict, Invalid
from timetravel.executor.leases import wake_workers
from timetravel.formats.values import plain
from timetravel.models import Decision, Review, Run, Thread

from .checking import MAX_REASON, Proposal, check_proposal
from .situation import Field, Situation


def all_reviews() -> QuerySet[Review]:
    """Oldest first."""
    return Review.objects.select_related("thread__source").order_by("asked_at", "pk")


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
) -> Run:
    """Record a decision and queue its run. Of many callers, one wins and the rest get Conflict.

    `checkpoint_id` is the checkpoint that the person was looking at, if the caller knows it.
    """
    require(actor, Permission.DECIDE)
    lock_thread(review.thread_id)
    review = all_reviews().get(pk=review.pk)
    key = digest_of(idempotency_key) if idempotency_key else ""
    if key and (first := review.decisions.filter(actor=actor.key, idempotency_key=key).first()):
        return first.run
    _require_waiting(review, checkpoint_id)

    situation = Situation(review)
    if situation.cannot_run:
        raise Invalid(situation.cannot_run)
    if len(reason) > MAX_REASON:
        raise Invalid(f"The reason is longer than {MAX_REASON:,} characters.", field="reason")
    proposal = check_proposal(situation, proposal)
    if situation.repeats and proposal.action == Decision.Action.RESUME and not confirm_repeat:
        raise Conflict(
            f"{', '.join(situation.repeats)} was already started at this step, and has not "
            "finished. Running it again may repeat its effects: confirm that (confirm_repeat)."
        )

    was = review.status
    if not Review.objects.filter(pk=review.pk, status=was).update(status=Review.Status.DECIDED):
        raise Conflict("This review has already been decided.")
    decision = Decision.objects.create(
        review=review,
        checkpoint_id=review.checkpoint_id,
        reason=reason,
        actor=actor.key,
        actor_name=actor.name,
        idempotency_key=key,
        **proposal.as_request(),
    )
    request = {"review_status": was, "repeat": confirm_repeat}
    run = _enqueue(situation, Run.Kind.DECISION, request, decision)
    details = _details(situation, decision)
    record(
        Event.REVIEW_DECIDED,
        actor=actor,
        thread=review.thread,
        review=review,
        run=run,
        details=details,
    )
    return run


def request_preview(*, actor: Actor, review: Review, proposal: Proposal) -> Run:
    """Queue a rehearsal on a scratch copy. It runs no node and does not touch the source."""
    require(actor, Permission.PREVIEW)
    _require_waiting(review, None)
    situation = Situation(review)
    if situation.cannot_preview:
        raise Invalid(situation.cannot_preview)
    proposal = check_proposal(situation, proposal, draft=True)
    return _enqueue(situation, Run.Kind.PREVIEW, proposal.as_request())


@transaction.atomic
def choose_graph(*, actor: Actor, thread: Thread, name: str) -> None:
    require(actor, Permission.DECIDE)
    names = [graph.name for graph in Catalog().usable]
    if name not in names:
        raise Invalid(f"No graph is named {name!r}. Loaded: {', '.join(names) or 'none'}.")
    thread = lock_thread(thread.pk)
    thread.graph = name
    thread.save(update_fields=["graph"])
    if thread.derived_version:
        settle([ArchivedHistory(thread)])
    record(Event.GRAPH_CHOSEN, actor=actor, thread=thread, details={"graph": name})


def _require_waiting(review: Review, checkpoint_id: str | None) -> None:
    if review.status == Review.Status.CLOSED:
        raise Conflict(f"This review no longer waits. {review.get_closure_display()}.")
    if review.status == Review.Status.DECIDED:
        last = review.decisions.order_by("pk").last()
        raise Conflict(
            f"This review has already been decided{f' by {last.actor_name}' if last else ''}."
        )
    if checkpoint_id not in (None, review.checkpoint_id):
        raise Conflict("The state was edited while you were reviewing it. Check it again.")


def _enqueue(
    situation: Situation, kind: str, request: dict[str, Any], decision: Decision | None = None
) -> Run:
    run = Run.objects.create(
        kind=kind,
        live=decision is not None,
        thread=situation.thread,
        review=situation.review,
        decision=decision,
        graph=str(situation.match.graph),
        request=request,
    )
    wake_workers()
    return run


def _details(situation: Situation, decision: Decision) -> dict[str, Any]:
    review = situation.review
    details = {
        "action": decision.action,
        "question": review.title,
        "node": review.node,
        "ns": review.ns,
        "checkpoint_id": review.checkpoint_id,
        "reason": decision.reason,
        "changes": _changes(decision.edits, situation.fields),
    }
    if decision.argument_edits:
        details["argument_changes"] = _changes(decision.argument_edits, situation.argument)
    if review.kind == Review.Kind.INTERRUPT and decision.action == Decision.Action.RESUME:
        details["answer"] = decision.answer
    return details


def _changes(edits: dict[str, Any], fields: dict[str, Field]) -> dict[str, Any]:
    """A field that was unset has no `before`."""
    changes: dict[str, Any] = {}
    for name, value in edits.items():
        was = fields.get(name)
        changes[name] = {"before": plain(was.value)} if was and was.is_set else {}
        changes[name]["after"] = value
    return changes
