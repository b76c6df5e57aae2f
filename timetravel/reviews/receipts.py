"""Receipts: what was proposed, shown, changed and executed in a decision, and what followed."""

import datetime as dt
from dataclasses import dataclass, field, fields
from itertools import takewhile
from typing import Any

from django.db.models import QuerySet

from timetravel.accounts.masking import masked, masked_field
from timetravel.archive.history import ArchivedHistory
from timetravel.formats.channels import BY_HAND, RUN_TAG, START, is_state
from timetravel.formats.decoder import decode
from timetravel.formats.diffs import Change, diff_fields
from timetravel.formats.messages import Message, as_message, has_messages
from timetravel.formats.review_shapes import read_calls
from timetravel.formats.rows import Key
from timetravel.formats.values import Unreadable, plain
from timetravel.models import Attempt, Decision, Review, Run, Source, Thread
from timetravel.runs.finish import without_finished
from timetravel.runs.live_actions.preconditions import Position, runs_nodes
from timetravel.runs.unfinished import resumed_at

from .history import (
    HistoryEntry,
    Signature,
    Unfinished,
    WorkOutcome,
    history_of,
    runs_of,
    unfinished_by,
)
from .warnings import asked_at, open_calls

_MAX_STEPS = 1000
_STEPS_TO_TOOLS = 12  # other middleware may come between the question and the tools
_DONE = {"approve": "approved", "edit": "edited", "reject": "rejected", "respond": "answered"}


@dataclass(frozen=True, slots=True)
class CallReceipt:
    """What became of one tool call.

    `allowed` is the call that the decision let run, and `executed` its arguments if it returned.
    `outcome` is that of the last try at it, and `earlier` has those before, oldest first.
    """

    tool: str
    proposed: dict[str, Any]
    verdict: str
    message: str = ""
    executed_tool: str = ""
    executed: dict[str, Any] | None = None
    result: Any = None
    failed: bool = False  # the tool raised, or refused its arguments
    outcome: WorkOutcome = WorkOutcome.NOT_RUN
    earlier: list[WorkOutcome] = field(default_factory=list)
    allowed: dict[str, Any] | None = None
    result_by_hand: bool = False  # the tool did not write `result`


@dataclass(frozen=True, slots=True)
class Receipt:
    """The account of one decision. Its values are not masked.

    `stored` says whether the store has this decision's answer. Savers keep a task's earlier list
    of answers when it finishes, so a later one may only be `confirmed`: the run saw it consumed.
    """

    run: int
    review: int
    question: str
    node: str
    ns: str
    checkpoint_id: str
    proposed: Any
    shown: dict[str, Any]
    action: str
    answer: Any
    edits: dict[str, Any]
    argument_edits: dict[str, Any]
    decided_by: Signature
    first_approval: Signature | None
    stored: bool
    stored_answer: Any
    confirmed: bool
    calls: list[CallReceipt]
    status: str
    error: str
    ran: list[str]
    changed_fields: list[str]
    unfinished: list[Unfinished]
    tried_before: bool  # an earlier run had started this step
    ran_twice: str | None  # says so, if the application ran the same step
    history: list[HistoryEntry]  # of the whole review
    source: Source = field(repr=False)
    changes: list[Change] = field(repr=False)

    @property
    def executed(self) -> bool:
        """Whether all that the decision allowed ran to its end."""
        if self.calls:
            return all(call.executed is not None for call in self.calls if call.allowed)
        settled = any(entry.run == self.run and entry.settled_by for entry in self.history)
        return self.status == Run.Status.SUCCEEDED and not settled

    @property
    def afterwards(self) -> list[HistoryEntry]:
        """What people did next, if this decision's run left work unfinished."""
        later = [entry for entry in self.history if entry.run and entry.run > self.run]
        return later if self.unfinished else []

    @property
    def only_took_the_answer(self) -> bool:
        """Whether the run broke off with nothing finished but the middleware's own question."""
        return bool(self.calls and self.unfinished) and self.ran == [self.node]

    def as_json(self, *, mask: bool = True) -> dict[str, Any]:
        data: dict[str, Any] = _json(self)
        if mask:
            for name in ("edits", "argument_edits"):
                data[name] = {
                    key: {side: masked_field(key, v, self.source) for side, v in pair.items()}
                    for key, pair in data[name].items()
                }
            for entry in data["history"]:  # masks go by the paths of state fields
                entry["edits"] = masked(entry["edits"], self.source)
                entry["results"] = [masked_result(said, self.source) for said in entry["results"]]
            data = {name: masked(value, self.source) for name, value in data.items()}
        return data


def masked_result(said: dict[str, Any], source: Source) -> dict[str, Any]:
    """One thing that was given by hand. A node's result is masked as the state that it sets."""
    return {part: masked(value, source) for part, value in said.items()}


def _json(value: Any) -> Any:
    if isinstance(value, WorkOutcome):
        return value.value
    if isinstance(value, Receipt | CallReceipt | Signature | HistoryEntry | Unfinished):
        return {part.name: _json(getattr(value, part.name)) for part in fields(value) if part.repr}
    if isinstance(value, list):
        return list(map(_json, value))
    return value.isoformat() if isinstance(value, dt.datetime) else plain(value)


def decisions_of(thread: Thread) -> QuerySet[Decision]:
    found = Decision.objects.filter(review__thread=thread, run__isnull=False)
    return found.select_related("review", "run", "approval").order_by("pk")


def receipts_of(thread: Thread, review: Review | None = None) -> list[Receipt]:
    history, decisions = ArchivedHistory(thread), decisions_of(thread)
    decisions = decisions.filter(review=review) if review else decisions
    return [receipt_of(decision, history) for decision in decisions]


def receipt_of(decision: Decision, history: ArchivedHistory) -> Receipt:
    review, run = decision.review, decision.run
    first = getattr(decision, "approval", None)
    # Where the application ran the step too, the store may have its answer.
    stored = [] if run.result.get("ran_twice") else _stored_answer(decision, history)
    doubts = run.result.get("warnings") or run.result.get("settled_by")
    answered = review.kind == Review.Kind.INTERRUPT and decision.action == Decision.Action.RESUME
    taken = (run.status == Run.Status.SUCCEEDED and not doubts) or "ran_twice" in run.result
    confirmed = answered and taken
    given = stored or ([decision.answer] if confirmed else [])
    ran, changes, after = _effect(decision, history)
    before = history.state(Key(review.ns, decision.checkpoint_id)).values if decision.edits else {}
    shown = dict(decision.shown)
    before = shown.pop("before", before)
    started = _StartedRuns(decision)
    rejected = decision.action == Decision.Action.REJECT
    remembered = rejected and Attempt.objects.filter(digest=Attempt.digest_of(review)).exists()
    return Receipt(
        run=run.pk,
        review=review.pk,
        question=review.title,
        node=review.node,
        ns=review.ns,
        checkpoint_id=decision.checkpoint_id,
        proposed=review.interrupt.value,
        shown=shown,
        action=decision.action,
        answer=decision.answer,
        edits={
            name: ({"before": before[name]} if name in before else {}) | {"after": value}
            for name, value in decision.edits.items()
        },
        argument_edits={name: {"after": value} for name, value in decision.argument_edits.items()},
        decided_by=Signature(decision.actor_name, decision.created_at, decision.reason),
        first_approval=first and Signature(first.actor_name, first.created_at, first.reason),
        stored=bool(stored),
        stored_answer=stored[0] if stored else None,
        confirmed=confirmed,
        calls=_calls(decision, history, started, given, after),
        status=run.status,
        error=run.error,
        ran_twice=run.result.get("ran_twice"),
        ran=ran,
        changed_fields=[change.name for change in changes],
        unfinished=unfinished_by(run),
        tried_before=bool(started.earlier) or remembered,
        history=history_of(review),
        source=history.thread.source,
        changes=changes,
    )


def _stored_answer(decision: Decision, history: ArchivedHistory) -> list[Any]:
    """The answer that the node was given, in a list, or an empty list.

    Answering again after a crash replaces it, so it belongs to the last run that started.
    """
    review = decision.review
    started = review.runs.filter(live=True, started_at__isnull=False, decision__action="resume")
    last = started.exclude(status=Run.Status.REFUSED).order_by("pk").last()
    if review.kind != Review.Kind.INTERRUPT or last != decision.run:
        return []
    key = resumed_at(decision, history)
    tasks = history.tasks(key) if history.stored(key) else []
    answers = next((task.answers for task in tasks if task.path == review.task_path), [])
    stored = answers[review.number : review.number + 1]
    return [answer for answer in stored if not isinstance(answer, Unreadable)]  # Aegra tells none


class _StartedRuns:
    """The started runs that bear on one decision: those before it, and those that carry it out."""

    def __init__(self, decision: Decision) -> None:
        self.review, own = decision.review, decision.run
        started = [run for run in runs_of(self.review) if run.started_at and runs_nodes(run)]
        self.earlier = [run for run in started if run.pk < own.pk]
        later = [run for run in started if run.pk > own.pk]
        recoveries = list(takewhile(lambda run: run.decision is None, later))
        self.superseded = len(recoveries) < len(later)
        self.own = [own, *recoveries] if own.started_at else []

    def _left(self, run: Run, call_id: str | None) -> WorkOutcome | None:
        """What became of the call, if the run left it, or the node that asks of it, unfinished."""
        for left in unfinished_by(run):
            if left.call_id and left.call_id == call_id:
                return left.outcome
            if not left.call_id and left.id == self.review.node:
                return left.outcome if left.name == left.id else WorkOutcome.NOT_RUN
        return None

    def before(self, call_id: str | None) -> list[WorkOutcome]:
        found = (self._left(run, call_id) for run in self.earlier)
        return [outcome for outcome in found if outcome and outcome != WorkOutcome.NOT_RUN]

    def of(
        self, call_id: str | None, reply: Message | None, *, answered: bool
    ) -> list[WorkOutcome]:
        """What each run did with an approved call, up to the one that finished it.

        A run that was cut off may have got past the call, so only its reply shows that it ran.
        """
        found: list[WorkOutcome] = []
        for run in self.own:
            if left := self._left(run, call_id):
                found.append(left)
            elif run.active:
                break
            elif reply and _given_by_hand(reply) == run.pk:
                return [*found, WorkOutcome.BY_HAND]
            elif reply and not _given_by_hand(reply):
                failed = reply.fields.get("status") == "error"
                return [*found, WorkOutcome.REPORTED_ERROR if failed else WorkOutcome.EXECUTED]
            elif not run.decision and self.review.node in run.operation.results:
                return [*found, WorkOutcome.BY_HAND]
            elif answered and not reply and run.status == Run.Status.SUCCEEDED:
                outcome = WorkOutcome.TOOK_EFFECT if run.was_settled else WorkOutcome.EXECUTED
                return [*found, outcome]
            else:
                found.append(WorkOutcome.UNKNOWN)
        return found or [WorkOutcome.NOT_RUN]


def _given_by_hand(reply: Message) -> Any:
    """The run that wrote a tool message in the tool's place, or None."""
    marks = plain(reply.fields.get("response_metadata"))
    return marks.get(RUN_TAG) if isinstance(marks, dict) and marks.get(BY_HAND) else None


def _calls(
    decision: Decision,
    history: ArchivedHistory,
    started: _StartedRuns,
    given: list[Any],
    after: dict[str, Any],
) -> list[CallReceipt]:
    """Each call's receipt. Arguments come from the answer, as the AI message keeps its own."""
    review, asked = decision.review, read_calls(decision.review.interrupt)
    if asked is None or decision.action != Decision.Action.RESUME:
        return []
    start = resumed_at(decision, history)
    then = history.state(start).values
    unmatched = open_calls(history.state(asked_at(review, history)).values)
    in_messages, replies = {call["id"]: call for call in open_calls(then)}, {}
    if started.own and not started.superseded:
        replies = _results(then, after) | _written_replies(history, start)
    still_open = {work.call_id for work in Position(history.thread).work} - {""}
    found = []
    for call, decided in asked.decided(plain(given[0]) if given else decision.answer):
        made = next((m for m in unmatched if call.is_same(m["name"], m["args"])), None)
        unmatched = [other for other in unmatched if other is not made]
        key = call.id or (made["id"] if made else None)
        allowed, reply = decided.runs, replies.get(key)
        ran: dict[str, Any] = {"name": decided.name, "args": decided.args}
        if made and decided.kind == "approve" and asked.runs_from_messages:
            ran, allowed = in_messages.get(key, ran), key in in_messages  # it may be edited
        tries = [WorkOutcome.NOT_RUN]
        if allowed:
            tries = started.of(key, reply, answered=bool(given) and key not in still_open)
        executed = tries[-1] in (WorkOutcome.EXECUTED, WorkOutcome.REPORTED_ERROR)
        found.append(
            CallReceipt(
                tool=call.name,
                proposed=call.args,
                verdict=_DONE.get(decided.kind, "unknown"),
                message=decided.message,
                executed_tool=str(ran["name"]) if executed else "",
                executed=ran["args"] if executed else None,
                result=reply.content if reply else None,
                failed=tries[-1] in (WorkOutcome.REPORTED_ERROR, WorkOutcome.RAISED),
                outcome=tries[-1],
                earlier=started.before(key) + [t for t in tries[:-1] if t != WorkOutcome.NOT_RUN],
                allowed={"name": ran["name"], "args": ran["args"]} if allowed else None,
                result_by_hand=bool(reply and _given_by_hand(reply)),
            )
        )
    return found


def _written_replies(history: ArchivedHistory, start: Key) -> dict[Any, Message]:
    """The tool messages of the next few steps, also of one that has not finished or was ended."""
    later = history.thread.checkpoint_set.filter(ns=start.ns, checkpoint_id__gte=start[1])
    then = history.state(start).values
    found: dict[Any, Message] = {}
    for step in later.order_by("checkpoint_id")[:_STEPS_TO_TOOLS]:
        if step.key != start and step.origin in ("input", "fork"):
            break
        if step.key != start and step.origin == "update":
            found = _results(then, history.state(step.key).values) | found
        for write in history.writes(step.key):
            value = decode(write.value) if is_state(write.channel) else None
            for message in map(as_message, value if isinstance(value, list) else [value]):
                if message and message.role == "tool":
                    found.setdefault(str(message.fields.get("tool_call_id")), message)
    return found


def _results(then: dict[str, Any], after: dict[str, Any]) -> dict[Any, Message]:
    """The tool messages that followed the decision, by the ID of their call."""
    found: dict[Any, Message] = {}
    for name, talk in then.items():
        if has_messages(talk) and has_messages(after.get(name)):
            for message in filter(None, map(as_message, after[name][len(talk) :])):
                found.setdefault(str(message.fields.get("tool_call_id")), message)
    return found


def _effect(
    decision: Decision, history: ArchivedHistory
) -> tuple[list[str], list[Change], dict[str, Any]]:
    """The nodes that ran, how the state changed, and the state as the run left it."""
    run = decision.run
    if run.active or not run.started_at:
        return [], [], {}
    start = history.stored(Key(decision.review.ns, decision.checkpoint_id))
    later = history.thread.checkpoint_set.filter(checkpoint_id__gt=decision.checkpoint_id)
    rows = later.order_by("checkpoint_id").values_list("ns", "checkpoint_id", "summary")
    found = [(Key(ns, id_), summary) for ns, id_, summary in rows[:_MAX_STEPS]]
    ours = without_finished(run, (step for step in found if step[1].get("run") == run.pk))
    if not (ours and start):
        # The result of one of several parallel calls shows only once the last is answered.
        step = next((key for key, _ in found if key.ns == decision.review.ns), None)
        return [], [], history.state(step).values if step else {}
    end = ours[-1][0]
    while start.ns != end.ns:
        outer = history.stored(Key(start.enclosing_ns, start.enclosing_id))
        if outer is None or len(outer.ns) >= len(start.ns):
            break
        start = outer
    before, after = history.state(start.key), history.state(end)
    comparable = start.ns == end.ns and not (before.problem or after.problem)
    nodes = [node for _, summary in ours for node in summary.get("nodes", ()) if node != START]
    return nodes, diff_fields(before.values, after.values) if comparable else [], after.values
