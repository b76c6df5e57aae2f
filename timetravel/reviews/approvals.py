"""What was already decided on a waiting review: a first approval, or a correction that failed.

Forms start from it, so that nobody undoes it unseen. Lock the thread before changing an approval.
"""

from dataclasses import dataclass, replace

from timetravel.accounts.permissions import may_decide
from timetravel.accounts.tokens import actor_now, person_behind
from timetravel.audit.events import Actor
from timetravel.errors import Conflict
from timetravel.formats.values import same
from timetravel.models import Approval, Decision, Review

from .context import ReviewContext
from .validation import NO_ANSWER, Proposal

CHANGED = "The first approval was changed while you were reviewing it. Check it again."


@dataclass(frozen=True, slots=True)
class Earlier:
    """A first approval, or a corrected decision that did not go through. Forms start from it."""

    record: Approval | Decision
    proposal: Proposal

    @property
    def kind(self) -> str:
        return "approval" if isinstance(self.record, Approval) else "attempt"

    @property
    def name(self) -> str:
        return str(self.record.actor_name)


def first_approval(review: Review) -> Approval | None:
    """The approval that awaits a second. An edit moves the review on, and leaves it behind."""
    found = (
        Approval.objects.pending().filter(review=review, checkpoint_id=review.checkpoint_id).first()
    )
    approver = found and not found.recovery and actor_now(found.actor)
    return found if approver and may_decide(approver, review) else None


def _proposal_of(approval: Approval) -> Proposal:
    asks = approval.review.kind == Review.Kind.INTERRUPT
    answer = approval.answer if asks and approval.action == Decision.Action.RESUME else NO_ANSWER
    return Proposal(approval.action, answer, approval.edits, approval.argument_edits)


def seconded(actor: Actor, review: Review, proposal: Proposal) -> Approval | None:
    """The first approval, if this is exactly the same decision by somebody else."""
    first = first_approval(review)
    if first is None or not same(_proposal_of(first).as_request(), proposal.as_request()):
        return None
    if first.person == person_behind(actor):
        raise Conflict("You gave the first approval. The second must come from somebody else.")
    return first


def void_pending(review: Review) -> Approval | None:
    if found := Approval.objects.pending().filter(review=review).first():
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


def as_earlier(record: Approval | Decision, review: Review) -> Earlier:
    if isinstance(record, Approval):
        return Earlier(record, _proposal_of(record))
    answered = review.kind == Review.Kind.INTERRUPT and record.action == Decision.Action.RESUME
    proposal = Proposal(answer=record.answer if answered else NO_ANSWER)
    if record.checkpoint_id == review.checkpoint_id:  # otherwise its edits are in the state
        proposal = replace(proposal, edits=record.edits, argument_edits=record.argument_edits)
    return Earlier(record, proposal)


def earlier_of(context: ReviewContext, actor: Actor | None = None) -> Earlier | None:
    """What a form must start from. One's own try is left out if the page has it as typed."""
    review = context.review
    if review.status not in Review.WAITING:
        return None
    if first := first_approval(review):
        return as_earlier(first, review)
    last = review.decisions.order_by("-pk").first()
    if last is None:
        return None
    typed_afresh = bool(last.draft) and not {"approval", "attempt"} & last.draft.keys()
    if actor and last.actor == actor.key and typed_afresh:
        return None
    earlier = as_earlier(last, review)
    return earlier if _changes_values(context, earlier.proposal) else None


def _changes_values(context: ReviewContext, proposal: Proposal) -> bool:
    decisions = context.calls.decisions(proposal.answer) if context.calls else []
    kinds = {decision.kind for decision in decisions}
    return proposal.edited or "edit" in kinds or len(kinds) > 1


def _corrects(context: ReviewContext, proposal: Proposal) -> bool:
    """Whether it is more than just one of the answers on offer."""
    offered = [NO_ANSWER, *(answer for _, answer in context.expected.choices)]
    if proposal.edited:
        return True
    if asked := context.calls:
        return any(decision.kind != "approve" for decision in asked.decisions(proposal.answer))
    return not any(same(proposal.answer, answer) for answer in offered)


def require_seen(
    actor: Actor, context: ReviewContext, proposal: Proposal, shown: Earlier | None
) -> None:
    """Raise if a form did not start from what stands now."""
    earlier = earlier_of(context, None if shown else actor)
    if shown and not (earlier and earlier.record == shown.record):
        other = "Somebody else decided this while you were reviewing it. Check it again."
        raise Conflict(CHANGED if shown.kind == "approval" else other)
    if shown or earlier is None or same(earlier.proposal.as_request(), proposal.as_request()):
        return
    if _corrects(context, earlier.proposal):
        raise Conflict(
            f"{earlier.name} corrected this after you opened it. Check the corrections, "
            "and send it again."
        )
