"""What a queue demands of a decision."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from django.db.models import Q

from timetravel import conf
from timetravel.access.reviewers import is_reviewer, require_reviewer
from timetravel.archive.history import ArchivedHistory
from timetravel.archive.routing import Facts, facts_of, possible_queues, queues_for
from timetravel.audit.actors import SYSTEM, Actor
from timetravel.conf.conditions import holds, is_incomparable
from timetravel.errors import Forbidden, Invalid
from timetravel.formats.rows import Key
from timetravel.formats.values import plain
from timetravel.models import Decision, Review

from .checking import NO_ANSWER, Proposal
from .drift import asked_at, calls_were_edited, checkpoints_of
from .meanings import is_rejection
from .situation import Situation
from .thresholds import StateEdit, Thresholds, graph_readings, require_reviewer_of


def _allows(queue: conf.QueueConfig, name: str) -> bool:
    wildcards = {"*", "args.*"} if name.startswith("args.") else {"*"}
    return bool({name, *wildcards} & set(queue.editable))


def may_edit(review: Review, name: str) -> bool:
    """`name` is a state field, or `args.` and a tool's argument."""
    return all(_allows(queue, name) for queue in review.policies.values())


def apply_policies(actor: Actor, situation: Situation, proposal: Proposal, reason: str) -> bool:
    """Raises unless the decision is allowed, and says whether it takes two approvals."""
    review, history = situation.review, situation.history
    require_reviewer(actor, review)
    if not conf.current().queues:
        return False
    if actor == SYSTEM and review.queues != [review.queue]:
        raise Forbidden("Some of its tool calls belong to another queue.")
    declines = is_rejection(situation, proposal) and not proposal.edited
    if situation.calls and not declines and calls_were_edited(review, history, proposal.edits):
        raise Invalid(
            "The tool calls in the messages would differ from those in the question. Reject them, "
            "or leave the messages alone and answer with an edit.",
            field="edits",
        )
    asked, decided = facts_of(review, history), _as_decided(situation, proposal)
    own = review.policies | _entered(actor, situation, proposal, decided)
    for queue in own.values():
        _check_edits(queue, proposal, _edited_args(situation, proposal))
        if queue.require_reason and not reason.strip():
            raise Invalid("This queue needs a reason for each decision.", field="reason")
    edited = proposal.edited or asked_at(review, history) != review.key
    beside = _beside(actor, review, proposal) if edited else []
    crossed = _crossed(situation, proposal)
    require_reviewer_of(actor, {name: crossed[name] for name in crossed.keys() - own.keys()})
    if proposal.action == Decision.Action.SAVE:
        # While a review of that queue waits, the run takes two people to go on with the edit.
        waiting = review.thread.reviews.filter(status__in=Review.WAITING).defer("payload")
        return bool(crossed.keys() - {*own, *(name for r in waiting for name in r.policies)})
    if declines:
        return False
    answer = {} if proposal.answer is NO_ANSWER else {"answer": proposal.answer}
    if crossed or any(found is not False for found in _as_it_has_stood(situation, answer)):
        return True
    certain = list(map(_without_question, decided)) if edited else decided
    return any(_takes_two(queue, asked, certain) for queue in (*own.values(), *beside))


def edits_take_two(actor: Actor, situation: Situation, draft: Proposal) -> bool:
    """Whether a decision that is being typed takes two people because of what it changes."""
    if not (draft.edited or _edited_args(situation, draft)):
        return False
    try:
        if not apply_policies(actor, situation, draft, reason="not given yet"):
            return False
        # With no answer yet, a condition on the answer counts as met, whatever the edits are.
        unanswered = situation.review.kind == Review.Kind.INTERRUPT and draft.answer is NO_ANSWER
        return not (unanswered and apply_policies(actor, situation, Proposal(), "not given yet"))
    except (Forbidden, Invalid):  # deciding is refused, and says why
        return False


def takes_two_as_asked(situation: Situation) -> bool:
    """Whether approving it unchanged is known to take two people."""
    return any(_as_it_has_stood(situation, {}))


def _as_it_has_stood(situation: Situation, more: dict[str, Any]) -> Iterator[bool | None]:
    """What `two_approvals_when` says of the review as it was asked, and after each saved edit.

    An edit can move a review to another queue, so each state is tested by its own.
    """
    review, history, queues = situation.review, situation.history, conf.current().queues
    if not any(queue.two_approvals_when for queue in queues.values()):
        return
    asked = [found.known | more for found in facts_of(review, history)]
    readings = graph_readings(situation.thread, situation.catalog)
    for key in checkpoints_of(review, history):
        facts = [Facts(known, partial(_state_at, history, key)) for known in asked]
        names = {
            name
            for graphs in readings
            for found in facts
            for name in _with_a_say(possible_queues(review, graphs), found)
        }
        for condition in filter(None, (queues[name].two_approvals_when for name in names)):
            yield from (holds(condition, found) for found in facts)


def _with_a_say(possible: dict[str, str], facts: Facts) -> Iterator[str]:
    """The queue that matches, and those before it that a value such as "9,000" slipped past."""
    for name, when in possible.items():
        if not when or holds(when, facts):
            yield name
            return
        if is_incomparable(when, facts):
            yield name


def _state_at(history: ArchivedHistory, key: Key) -> Any:
    return plain(history.state(key).values)


def _crossed(situation: Situation, proposal: Proposal) -> dict[str, conf.QueueConfig]:
    """The queues for which the edits take two people, whichever question this is."""
    if not proposal.edited:
        return {}
    edits = proposal.edits | proposal.argument_edits
    edit = StateEdit(situation.review.key, edits, plain(situation.state.values) | edits)
    return Thresholds(situation.history, situation.catalog).crossed(edit)


def _entered(
    actor: Actor, situation: Situation, proposal: Proposal, decided: list[Facts]
) -> dict[str, conf.QueueConfig]:
    """The other queues to which the edited values belong."""
    if not (proposal.edited or _edited_args(situation, proposal)):
        return {}
    review, queues = situation.review, conf.current().queues
    names = set(queues_for(review, decided, situation.catalog)) - {"", *review.queues}
    entered = {name: queues[name] for name in names}
    require_reviewer_of(actor, entered)
    return entered


def _beside(actor: Actor, review: Review, proposal: Proposal) -> list[conf.QueueConfig]:
    """The queues of the step's other reviews, answered or not. An edit changes their state too."""
    others = review.thread.reviews.exclude(pk=review.pk).exclude(status=Review.Status.CLOSED)
    same_step = Q(ns=review.ns, checkpoint_id=review.checkpoint_id) | Q(status__in=Review.WAITING)
    found = {
        name: queue
        for other in others.filter(same_step).defer("payload")
        for name, queue in other.policies.items()
        if name not in review.policies
    }
    for name, queue in found.items() if proposal.edits else ():
        if not (is_reviewer(actor, queue) and all(_allows(queue, key) for key in proposal.edits)):
            raise Invalid(
                f"A question in {queue.title or name} rests on the same state, and that queue "
                "does not allow this edit.",
                field="edits",
            )
    return list(found.values())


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


def _without_question(facts: Facts) -> Facts:
    """An edit does not refresh the stored question, which then says nothing of what will run."""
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


def _check_edits(queue: conf.QueueConfig, proposal: Proposal, arguments: list[str]) -> None:
    places = dict.fromkeys(arguments, "answer")
    places |= {name: f"edits.{name}" for name in proposal.edits}
    places |= {name: f"argument_edits.{name}" for name in proposal.argument_edits}
    for name, place in places.items():
        if not _allows(queue, name):
            allowed = ", ".join(queue.editable) or "nothing"
            raise Invalid(
                f"{name} may not be edited in this queue. Allowed: {allowed}.", field=place
            )
