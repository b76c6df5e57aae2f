"""What a queue demands of a decision: who may make it, what it may edit, and when it takes two.

A queue's condition is about values, so `Thresholds` also guards edits that are made elsewhere than
at the queue's own question. Otherwise one person could have a small amount approved, and raise it
at the next question or by a live action.
"""

import copy
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from django.db.models import Q

from timetravel import conf
from timetravel.accounts.permissions import is_reviewer, require_reviewer
from timetravel.archive import open_reviews
from timetravel.archive.business_keys import keys_for_conditions
from timetravel.archive.graph_match import Catalog
from timetravel.archive.history import ArchivedHistory
from timetravel.archive.open_reviews import Facts, facts_of
from timetravel.audit.events import SYSTEM, Actor
from timetravel.conditions import evaluate, is_incomparable, reads_any
from timetravel.errors import Forbidden, Invalid
from timetravel.formats.rows import Key
from timetravel.formats.values import plain, same
from timetravel.models import Decision, Review, Thread

from .context import ReviewContext
from .validation import NO_ANSWER, Proposal, schema_problem
from .warnings import asked_at, calls_were_edited, checkpoints_of

Queues = dict[str, conf.QueueConfig]


@dataclass(frozen=True, slots=True)
class StateEdit:
    """A change to the state at a checkpoint. A field that is not in `after` is not known."""

    key: Key
    changed: Collection[str]
    after: dict[str, Any]

    @classmethod
    def between(cls, key: Key, before: dict[str, Any], after: dict[str, Any]) -> "StateEdit":
        before, after = plain(before), plain(after)
        kept = {name for name in before.keys() & after.keys() if same(before[name], after[name])}
        return cls(key, (before.keys() | after.keys()) - kept, after)


class Thresholds:
    """The queues that ask for two approvals on one thread, at whichever node."""

    def __init__(self, history: ArchivedHistory, catalog: Catalog) -> None:
        self.history, self.thread = history, history.thread
        self.queues: Queues = {
            name: queue
            for name, queue in conf.current().queues.items()
            if queue.two_approvals_when
            and (not queue.sources or self.thread.source.name in queue.sources)
            and (
                not queue.graphs
                or any(set(queue.graphs) & g for g in graph_readings(self.thread, catalog))
            )
        }

    def above(self, state: dict[str, Any]) -> Queues:
        """Those whose threshold this state is not known to be under."""
        facts = {"keys": keys_for_conditions(self.history), "state": state}
        return {
            name: queue
            for name, queue in self.queues.items()
            if all(evaluate(text, facts) is not False for text in _conditions(queue))
        }

    def raised(self, edit: StateEdit) -> Queues:
        """Those that read a field which the edit sets, and whose threshold it is not under."""
        return {
            name: queue
            for name, queue in self.above(edit.after).items()
            if any(reads_any(text, edit.changed) for text in _conditions(queue))
        }

    def crossed(self, edit: StateEdit) -> Queues:
        """Those for which the edit takes two people.

        Past a queue's review, any field counts: who is paid matters as much as the amount.
        """
        above = self.above(edit.after) if edit.changed else {}
        past = {name: queue for name, queue in above.items() if self.is_past(name, edit.key)}
        return self.raised(edit) | past

    def is_past(self, name: str, key: Key) -> bool:
        """Whether the run is unfinished here, and has a review of the queue behind it."""
        if not self.history.next_nodes(key):
            return False
        inputs = self.thread.checkpoint_set.filter(ns="", origin="input")
        began = inputs.filter(checkpoint_id__lte=key.checkpoint_id).order_by("checkpoint_id").last()
        earlier = self.thread.reviews.exclude(status=Review.Status.OPEN).filter(
            checkpoint_id__gte=began.checkpoint_id if began else "",
            checkpoint_id__lt=key.checkpoint_id,
        )
        return any(self._concerns(name, review) for review in earlier)

    def _concerns(self, name: str, review: Review) -> bool:
        """Whether the review was the queue's, or would have been with other values."""
        queue = self.queues[name]
        if name in review.policies:
            return True
        if queue.nodes:
            return bool(set(review.node.split(", ")) & set(queue.nodes))
        asked = (found.known for found in facts_of(review, self.history))
        return bool(queue.when) and any(evaluate(queue.when, known) is False for known in asked)


def graph_readings(thread: Thread, catalog: Catalog) -> list[set[str]]:
    """The thread's graphs, with and without a person's choice, which must not lift a threshold."""
    unchosen = copy.copy(thread)
    unchosen.graph = ""
    return [open_reviews.graph_names(version, catalog) for version in (thread, unchosen)]


def _conditions(queue: conf.QueueConfig) -> list[str]:
    return [text for text in (queue.when, queue.two_approvals_when) if text]


def require_reviewer_of(actor: Actor, queues: Queues) -> None:
    """Raise unless each of these queues would let the actor decide, as both approvers must."""
    for name, queue in queues.items():
        if actor != SYSTEM and not is_reviewer(actor, queue):
            title = queue.title or name
            raise Forbidden(f"With these values, only the reviewers of {title} may decide this.")


def proposal_for(context: ReviewContext, choice: str) -> Proposal:
    """The plain "approve" or "reject" of a review, with no edits."""
    if choice not in ("approve", "reject"):
        raise Invalid("The verdict must be approve or reject.", field="verdict")
    approve, expected = choice == "approve", context.expected
    if context.can_end:
        return Proposal(Decision.Action.RESUME if approve else Decision.Action.REJECT)
    if context.calls:
        answers = [expected.choices[0 if approve else 1][1]]
    elif context.buttons:
        answers = [button.answer for button in context.buttons if button.means == choice]
    else:
        answers = [answer for _, answer in expected.choices if answer is approve]
    if not answers or schema_problem(expected.schema, answers[0]):
        raise Invalid(f"This question has no plain answer that means {choice}.")
    return Proposal(answer=answers[0])


def is_rejection(context: ReviewContext, proposal: Proposal) -> bool:
    """Whether it certainly rejects. A bare "no" may well be what lets a payment through."""
    if proposal.action != Decision.Action.RESUME:
        return proposal.action == Decision.Action.REJECT
    if asked := context.calls:
        return all(decision.kind == "reject" for decision in asked.decisions(proposal.answer))
    return any(b.means == "reject" and same(b.answer, proposal.answer) for b in context.buttons)


def _allows(queue: conf.QueueConfig, name: str) -> bool:
    wildcards = {"*", "args.*"} if name.startswith("args.") else {"*"}
    return bool({name, *wildcards} & set(queue.editable))


def may_edit(review: Review, name: str) -> bool:
    """Whether its queues allow an edit of a state field, or of `args.` and a tool's argument."""
    return all(_allows(queue, name) for queue in review.policies.values())


def apply_policies(actor: Actor, context: ReviewContext, proposal: Proposal, reason: str) -> bool:
    """Raises unless the decision is allowed, and says whether it takes two approvals."""
    review, history = context.review, context.history
    require_reviewer(actor, review)
    if not conf.current().queues:
        return False
    if actor == SYSTEM and review.queues != [review.queue]:
        raise Forbidden("Some of its tool calls belong to another queue.")
    declines = is_rejection(context, proposal) and not proposal.edited
    if context.calls and not declines and calls_were_edited(review, history, proposal.edits):
        raise Invalid(
            "The tool calls in the messages would differ from those in the question. Reject them, "
            "or leave the messages alone and answer with an edit.",
            field="edits",
        )
    asked, decided = facts_of(review, history), _as_decided(context, proposal)
    own = review.policies | _entered(actor, context, proposal, decided)
    for queue in own.values():
        _check_edits(queue, proposal, _edited_args(context, proposal))
        if queue.require_reason and not reason.strip():
            raise Invalid("This queue needs a reason for each decision.", field="reason")
    edited = proposal.edited or asked_at(review, history) != review.key
    beside = _beside(actor, review, proposal) if edited else []
    crossed = _crossed(context, proposal)
    require_reviewer_of(actor, {name: crossed[name] for name in crossed.keys() - own.keys()})
    if proposal.action == Decision.Action.SAVE:
        # While a review of that queue waits, the run takes two people to go on with the edit.
        waiting = review.thread.reviews.filter(status__in=Review.WAITING).defer("payload")
        return bool(crossed.keys() - {*own, *(name for r in waiting for name in r.policies)})
    if declines:
        return False
    answer = {} if proposal.answer is NO_ANSWER else {"answer": proposal.answer}
    if crossed or any(found is not False for found in _as_it_has_stood(context, answer)):
        return True
    certain = list(map(_without_question, decided)) if edited else decided
    return any(_takes_two(queue, asked, certain) for queue in (*own.values(), *beside))


def edits_take_two(actor: Actor, context: ReviewContext, draft: Proposal) -> bool:
    """Whether a decision that is being typed takes two people because of what it changes."""
    if not (draft.edited or _edited_args(context, draft)):
        return False
    try:
        if not apply_policies(actor, context, draft, reason="not given yet"):
            return False
        # With no answer yet, a condition on the answer counts as met, whatever the edits are.
        unanswered = context.review.kind == Review.Kind.INTERRUPT and draft.answer is NO_ANSWER
        return not (unanswered and apply_policies(actor, context, Proposal(), "not given yet"))
    except (Forbidden, Invalid):  # deciding is refused, and says why
        return False


def takes_two_as_asked(context: ReviewContext) -> bool:
    """Whether approving it unchanged is known to take two people."""
    found = list(_as_it_has_stood(context, {}))
    if None not in found or any(found):
        return any(found)
    # What cannot be told counts as met, unless it is only the answer that is missing.
    try:
        answer = proposal_for(context, "approve").answer
    except Invalid:
        return False
    given = {} if answer is NO_ANSWER else {"answer": answer}
    return any(met is not False for met in _as_it_has_stood(context, given))


def may_take_two(context: ReviewContext, *, previewed: bool) -> bool:
    """Whether it is still open, as somebody types, if their decision takes two people.

    A page that is `previewed` learns that of each edit of the state, but not of the answer.
    """
    if not any(queue.two_approvals_when for queue in conf.current().queues.values()):
        return False
    return not previewed or None in _as_it_has_stood(context, {})


def _as_it_has_stood(context: ReviewContext, more: dict[str, Any]) -> Iterator[bool | None]:
    """What `two_approvals_when` says of the review as it was asked, and after each saved edit.

    An edit can move a review to another queue, so each state is tested by its own.
    """
    review, history, queues = context.review, context.history, conf.current().queues
    if not any(queue.two_approvals_when for queue in queues.values()):
        return
    asked = [found.known | more for found in facts_of(review, history)]
    readings = graph_readings(context.thread, context.catalog)
    for key in checkpoints_of(review, history):
        facts = [Facts(known, partial(_state_at, history, key)) for known in asked]
        names = {
            name
            for graphs in readings
            for found in facts
            for name in _with_a_say(open_reviews.possible_queues(review, graphs), found)
        }
        for condition in filter(None, (queues[name].two_approvals_when for name in names)):
            yield from (evaluate(condition, found) for found in facts)


def _with_a_say(possible: dict[str, str], facts: Facts) -> Iterator[str]:
    """The queue that matches, and those before it that a value such as "9,000" slipped past."""
    for name, when in possible.items():
        if not when or evaluate(when, facts):
            yield name
            return
        if is_incomparable(when, facts):
            yield name


def _state_at(history: ArchivedHistory, key: Key) -> Any:
    return plain(history.state(key).values)


def _crossed(context: ReviewContext, proposal: Proposal) -> Queues:
    """The queues for which the edits take two people, whichever question this is."""
    if not proposal.edited:
        return {}
    edits = proposal.edits | proposal.argument_edits
    edit = StateEdit(context.review.key, edits, plain(context.state.values) | edits)
    return Thresholds(context.history, context.catalog).crossed(edit)


def _entered(
    actor: Actor, context: ReviewContext, proposal: Proposal, decided: list[Facts]
) -> Queues:
    """The other queues to which the edited values belong."""
    if not (proposal.edited or _edited_args(context, proposal)):
        return {}
    review, queues = context.review, conf.current().queues
    names = set(open_reviews.queues_for(review, decided, context.catalog)) - {"", *review.queues}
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
    """Whether the queue's threshold is passed. What cannot be told counts as above it."""
    condition = queue.two_approvals_when
    return bool(condition) and (
        any(evaluate(condition, found) for found in asked)
        or any(evaluate(condition, found) is not False for found in decided)
    )


def _as_decided(context: ReviewContext, proposal: Proposal) -> list[Facts]:
    keys = keys_for_conditions(context.history)
    known = {"keys": keys, "payload": plain(context.review.interrupt.value)}
    if proposal.answer is not NO_ANSWER:
        known["answer"] = proposal.answer
    calls: list[dict[str, Any]] = []
    if asked := context.calls:
        decisions = asked.decisions(proposal.answer)
        calls = [{"tool": found.name, "args": found.args} for found in decisions]
        calls += [{"tool": call.name, "args": call.args} for call in asked.calls[len(calls) :]]

    def state() -> Any:
        return plain(context.state.values) | proposal.edits | proposal.argument_edits

    return [Facts(known | call, state) for call in calls or [{}]]


def _without_question(facts: Facts) -> Facts:
    """The facts less the stored question, which after an edit says nothing of what will run."""
    known = {root: value for root, value in facts.known.items() if root in ("keys", "answer")}
    return Facts(known, lambda: facts["state"])


def _edited_args(context: ReviewContext, proposal: Proposal) -> list[str]:
    """The arguments that the answer changes. Naming another tool is an edit only `*` allows."""
    if not (asked := context.calls):
        return []
    names = []
    for call, decision in asked.decided(proposal.answer):
        names += [f"args.{name}" for name in call.changed_by(decision)]
        if decision.name != call.name:
            names.append("The tool's name")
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
