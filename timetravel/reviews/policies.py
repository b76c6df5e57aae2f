"""What a queue demands of a decision."""

from typing import Any

from timetravel import conf
from timetravel.archive.routing import Facts, facts_of, queue_for
from timetravel.audit.actors import SYSTEM, Actor
from timetravel.conf.conditions import holds
from timetravel.errors import Forbidden, Invalid
from timetravel.formats.values import plain
from timetravel.models import Decision, Review

from .checking import NO_ANSWER, Proposal
from .meanings import is_rejection
from .situation import Situation
from .worklist import is_reviewer


def may_edit(queue: conf.QueueConfig, name: str) -> bool:
    """`name` is a state field, or `args.` and a tool's argument."""
    wildcards = {"*", "args.*"} if name.startswith("args.") else {"*"}
    return bool({name, *wildcards} & set(queue.editable))


def why_not_theirs(actor: Actor, review: Review) -> str:
    """Why the review's queue keeps this actor from deciding it, or an empty string."""
    if review.for_end_user:
        return "This question is meant for the end user, who answers it in the application."
    if actor != SYSTEM and not is_reviewer(actor, review.policy, escalated=review.escalated):
        names = ", ".join(review.policy.reviewers)
        return f"Only the reviewers of {review.queue_title} decide this: {names}."
    return ""


def apply_policies(actor: Actor, situation: Situation, proposal: Proposal, reason: str) -> bool:
    """Raises unless the decision is allowed, and says whether it takes two approvals.

    If its edits would take the review to another queue, that queue's policies apply as well.
    """
    review, queues = situation.review, conf.current().queues
    if why := why_not_theirs(actor, review):
        raise Forbidden(why)
    if not queues:
        return False
    asked, decided = facts_of(review, situation.history), _as_decided(situation, proposal)
    applying = [review.policy]
    moved_to = queue_for(review, decided, situation.catalog)
    if moved_to not in (review.queue, "") and (
        proposal.edited or _edited_args(situation, proposal)
    ):
        applying.append(other := queues[moved_to])
        if not is_reviewer(actor, other):
            title = other.title or moved_to
            raise Forbidden(f"With these values, only the reviewers of {title} may decide this.")
    for queue in applying:
        _check_edits(queue, situation, proposal)
        if queue.require_reason and not reason.strip():
            raise Invalid("This queue needs a reason for each decision.", field="reason")
    if proposal.action == Decision.Action.SAVE or (
        is_rejection(situation, proposal) and not proposal.edited
    ):
        return False
    certain = [_less_stale(found, situation, proposal) for found in decided]
    return any(_takes_two(queue, asked, certain) for queue in applying)


def takes_two_as_asked(situation: Situation) -> bool:
    """Whether approving it unchanged is known to take two people."""
    review, condition = situation.review, situation.review.policy.two_approvals_when
    return bool(condition) and any(holds(condition, f) for f in facts_of(review, situation.history))


def _takes_two(queue: conf.QueueConfig, asked: list[Facts], decided: list[Facts]) -> bool:
    """What cannot be told counts as above the threshold."""
    condition = queue.two_approvals_when
    return bool(condition) and (
        any(holds(condition, found) for found in asked)
        or any(holds(condition, found) is not False for found in decided)
    )


def _as_decided(situation: Situation, proposal: Proposal) -> list[Facts]:
    known: dict[str, Any] = {
        "keys": situation.thread.keys,
        "payload": plain(situation.review.interrupt.value),
    }
    if proposal.answer is not NO_ANSWER:
        known["answer"] = proposal.answer
    calls: list[dict[str, Any]] = []
    if asked := situation.calls:
        verdicts = asked.verdicts(proposal.answer)
        calls = [{"tool": found.name, "args": found.args} for found in verdicts]
        calls += [{"tool": call.name, "args": call.args} for call in asked.calls[len(calls) :]]

    def state() -> Any:
        return plain(situation.state.values) | proposal.edits | proposal.argument_edits

    return [Facts(known | call, state) for call in calls or [{}]]


def _less_stale(facts: Facts, situation: Situation, proposal: Proposal) -> Facts:
    """An edit does not refresh the stored question, which then says nothing of what will run."""
    outline = situation.history.outline(situation.review.key)
    if not proposal.edited and not (outline and outline.origin == "update"):
        return facts
    known = {root: value for root, value in facts.known.items() if root in ("keys", "answer")}
    return Facts(known, lambda: facts["state"])


def _edited_args(situation: Situation, proposal: Proposal) -> list[str]:
    """Naming another tool counts as an edit that only `*` allows."""
    if not (asked := situation.calls):
        return []
    names = []
    for call, verdict in zip(asked.calls, asked.verdicts(proposal.answer), strict=False):
        names += [f"args.{name}" for name in asked.changed(call, verdict)]
        names += ["The tool's name"] * (verdict.name != call.name)
    return names


def _check_edits(queue: conf.QueueConfig, situation: Situation, proposal: Proposal) -> None:
    places = dict.fromkeys(_edited_args(situation, proposal), "answer")
    places |= {name: f"edits.{name}" for name in proposal.edits}
    places |= {name: f"argument_edits.{name}" for name in proposal.argument_edits}
    for name, place in places.items():
        if not may_edit(queue, name):
            allowed = ", ".join(queue.editable) or "nothing"
            raise Invalid(
                f"{name} may not be edited in this queue. Allowed: {allowed}.", field=place
            )
