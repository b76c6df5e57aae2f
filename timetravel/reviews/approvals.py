"""The first of two approvals. The caller holds the thread's lock."""

from timetravel.access.reviewers import may_decide
from timetravel.access.tokens import actor_now, person_behind
from timetravel.audit.actors import Actor
from timetravel.errors import Conflict
from timetravel.formats.values import same
from timetravel.models import Approval, Decision, Review

from .checking import NO_ANSWER, Proposal
from .worklist import pending_approvals


def first_approval(review: Review) -> Approval | None:
    """Any edit moves the review to a new checkpoint, which leaves an approval behind."""
    found = pending_approvals().filter(review=review, checkpoint_id=review.checkpoint_id).first()
    approver = found and not found.recovery and actor_now(found.actor)
    return found if approver and may_decide(approver, review) else None


def proposal_of(approval: Approval) -> Proposal:
    asks = approval.review.kind == Review.Kind.INTERRUPT
    answer = approval.answer if asks and approval.action == Decision.Action.RESUME else NO_ANSWER
    return Proposal(approval.action, answer, approval.edits, approval.argument_edits)


def seconded(actor: Actor, review: Review, proposal: Proposal) -> Approval | None:
    """The first approval, if this is exactly the same decision by somebody else."""
    first = first_approval(review)
    if first is None or not same(proposal_of(first).as_request(), proposal.as_request()):
        return None
    if first.person == person_behind(actor):
        raise Conflict("You gave the first approval. The second must come from somebody else.")
    return first


def void_pending(review: Review) -> Approval | None:
    if found := pending_approvals().filter(review=review).first():
        found.voided = True
        found.save(update_fields=["voided"])
    return found


def approve_first(
    actor: Actor, review: Review, proposal: Proposal, reason: str, idempotency_key: str
) -> Approval:
    return review.approvals.create(
        checkpoint_id=review.checkpoint_id,
        reason=reason,
        actor=actor.key,
        actor_name=actor.name,
        person=person_behind(actor),
        idempotency_key=idempotency_key,
        **proposal.as_request(),
    )
