"""What somebody already decided on a waiting review, so that nobody undoes it unseen."""

from dataclasses import dataclass, replace

from timetravel.audit.actors import Actor
from timetravel.errors import Conflict
from timetravel.formats.values import same
from timetravel.models import Approval, Decision, Review

from .approvals import first_approval, proposal_of
from .checking import NO_ANSWER, Proposal
from .situation import Situation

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


def as_earlier(record: Approval | Decision, review: Review) -> Earlier:
    if isinstance(record, Approval):
        return Earlier(record, proposal_of(record))
    answered = review.kind == Review.Kind.INTERRUPT and record.action == Decision.Action.RESUME
    proposal = Proposal(answer=record.answer if answered else NO_ANSWER)
    if record.checkpoint_id == review.checkpoint_id:  # otherwise its edits are in the state
        proposal = replace(proposal, edits=record.edits, argument_edits=record.argument_edits)
    return Earlier(record, proposal)


def earlier_of(situation: Situation, actor: Actor | None = None) -> Earlier | None:
    """A person's own attempt does not count if the page can show it as they typed it."""
    review = situation.review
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
    return earlier if _changes_values(situation, earlier.proposal) else None


def _changes_values(situation: Situation, proposal: Proposal) -> bool:
    verdicts = situation.calls.verdicts(proposal.answer) if situation.calls else []
    kinds = {verdict.kind for verdict in verdicts}
    return proposal.edited or "edit" in kinds or len(kinds) > 1


def corrects(situation: Situation, proposal: Proposal) -> bool:
    """Whether it holds more than one of the answers on offer."""
    offered = [NO_ANSWER, *(answer for _, answer in situation.expected.choices)]
    if proposal.edited:
        return True
    if asked := situation.calls:
        return any(verdict.kind != "approve" for verdict in asked.verdicts(proposal.answer))
    return not any(same(proposal.answer, answer) for answer in offered)


def require_seen(
    actor: Actor, situation: Situation, proposal: Proposal, shown: Earlier | None
) -> None:
    """Raises if a form did not start from what stands now. The caller holds the thread's lock."""
    earlier = earlier_of(situation, None if shown else actor)
    if shown and not (earlier and earlier.record == shown.record):
        other = "Somebody else decided this while you were reviewing it. Check it again."
        raise Conflict(CHANGED if shown.kind == "approval" else other)
    if shown or earlier is None or same(earlier.proposal.as_request(), proposal.as_request()):
        return
    if corrects(situation, earlier.proposal):
        raise Conflict(
            f"{earlier.name} corrected this after you opened it. Check the corrections, "
            "and send it again."
        )
