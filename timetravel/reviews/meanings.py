"""Which answer approves or rejects a question, where that can be told."""

from timetravel.errors import Invalid
from timetravel.formats.values import same
from timetravel.models import Decision, Review

from .checking import Proposal, schema_problem
from .situation import Situation


def proposal_for(situation: Situation, verdict: str) -> Proposal:
    """The plain "approve" or "reject" of a review, with no edits."""
    if verdict not in ("approve", "reject"):
        raise Invalid("The verdict must be approve or reject.", field="verdict")
    approve, expected = verdict == "approve", situation.expected
    if situation.review.kind == Review.Kind.BREAKPOINT:
        return Proposal(Decision.Action.RESUME if approve else Decision.Action.REJECT)
    if situation.calls:
        answers = [expected.choices[not approve][1]]
    elif situation.buttons:
        answers = [button.answer for button in situation.buttons if button.means == verdict]
    else:
        answers = [answer for _, answer in expected.choices if answer is approve]
    if not answers or schema_problem(expected.schema, answers[0]):
        raise Invalid(f"This question has no plain answer that means {verdict}.")
    return Proposal(answer=answers[0])


def is_rejection(situation: Situation, proposal: Proposal) -> bool:
    """Only where that is certain. A bare "no" may well be what lets a payment through."""
    if proposal.action != Decision.Action.RESUME:
        return proposal.action == Decision.Action.REJECT
    if asked := situation.calls:
        return all(verdict.kind == "reject" for verdict in asked.verdicts(proposal.answer))
    return any(b.means == "reject" and same(b.answer, proposal.answer) for b in situation.buttons)
