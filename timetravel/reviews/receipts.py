"""What was proposed, shown, changed and executed in a decision, and what the run then did."""

import datetime as dt
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any

from django.db.models import QuerySet

from timetravel.access.masking import masked, masked_field
from timetravel.archive.history import ArchivedHistory
from timetravel.executor.siblings import without_finished
from timetravel.formats.calls import Producer, read_calls
from timetravel.formats.diffing import Change, diff_fields
from timetravel.formats.messages import Message, as_message, is_conversation
from timetravel.formats.rows import Key
from timetravel.formats.values import plain
from timetravel.models import Approval, Decision, Review, Run, Source, Thread

from .drift import asked_at, open_calls

_MAX_STEPS = 1000
_DONE = {"approve": "approved", "edit": "edited", "reject": "rejected", "respond": "answered"}


@dataclass(frozen=True, slots=True)
class Signature:
    name: str
    at: dt.datetime
    reason: str


@dataclass(frozen=True, slots=True)
class CallReceipt:
    """`executed` is None unless the answer reached its node, and let the tool run."""

    tool: str
    proposed: dict[str, Any]
    verdict: str
    message: str = ""
    executed_tool: str = ""
    executed: dict[str, Any] | None = None
    result: Any = None
    failed: bool = False  # the tool raised, or refused its arguments


@dataclass(frozen=True, slots=True)
class Receipt:
    """Values are not masked.

    `stored` says whether the store holds this decision's answer. Savers keep a task's earlier list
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
    source: Source = field(repr=False)
    changes: list[Change] = field(repr=False)

    def as_json(self, *, mask: bool = True) -> dict[str, Any]:
        data: dict[str, Any] = _json(self)
        if mask:
            for name in ("edits", "argument_edits"):
                data[name] = {
                    key: {side: masked_field(key, v, self.source) for side, v in pair.items()}
                    for key, pair in data[name].items()
                }
            data = {name: masked(value, self.source) for name, value in data.items()}
        return data


def _json(value: Any) -> Any:
    if isinstance(value, Receipt | CallReceipt | Signature) and is_dataclass(value):
        return {part.name: _json(getattr(value, part.name)) for part in fields(value) if part.repr}
    if isinstance(value, list):
        return list(map(_json, value))
    return value.isoformat() if isinstance(value, dt.datetime) else plain(value)


def decisions_of(thread: Thread) -> QuerySet[Decision]:
    found = Decision.objects.filter(review__thread=thread, run__isnull=False)
    return found.select_related("review", "run", "approval").order_by("pk")


def receipts_of(thread: Thread, review: Review | None = None) -> list[Receipt]:
    history, decisions = ArchivedHistory(thread), decisions_of(thread)
    return [
        receipt_of(d, history) for d in (decisions.filter(review=review) if review else decisions)
    ]


def receipt_of(decision: Decision, history: ArchivedHistory) -> Receipt:
    review, run = decision.review, decision.run
    first: Approval | None = getattr(decision, "approval", None)
    stored = _stored_answer(decision, history)
    doubts = run.result.get("warnings") or run.result.get("settled_by")
    answered = review.kind == Review.Kind.INTERRUPT and decision.action == Decision.Action.RESUME
    confirmed = answered and run.status == Run.Status.SUCCEEDED and not doubts
    ran, changes, after = _effect(decision, history)
    before = history.state(Key(review.ns, decision.checkpoint_id)).values if decision.edits else {}
    return Receipt(
        run=run.pk,
        review=review.pk,
        question=review.title,
        node=review.node,
        ns=review.ns,
        checkpoint_id=decision.checkpoint_id,
        proposed=review.interrupt.value,
        shown=decision.shown,
        action=decision.action,
        answer=decision.answer,
        edits={
            name: ({"before": before[name]} if name in before else {}) | {"after": value}
            for name, value in decision.edits.items()
        },
        argument_edits={name: {"after": value} for name, value in decision.argument_edits.items()},
        decided_by=Signature(decision.actor_name, decision.created_at, decision.reason),
        first_approval=Signature(first.actor_name, first.created_at, first.reason)
        if first
        else None,
        stored=bool(stored),
        stored_answer=stored[0] if stored else None,
        confirmed=confirmed,
        calls=_calls(decision, history, stored or [decision.answer] * confirmed, after),
        status=run.status,
        error=run.error,
        ran=ran,
        changed_fields=[change.name for change in changes],
        source=history.thread.source,
        changes=changes,
    )


def _resumed_at(decision: Decision, history: ArchivedHistory) -> Key:
    """The checkpoint that was reviewed or, if the decision had edits, the one that holds them."""
    ns, seen = decision.review.ns, decision.checkpoint_id
    later = history.thread.checkpoint_set.filter(checkpoint_id__gt=seen, ns=ns, parent_id=seen)
    edits = later.filter(origin="update").values_list("checkpoint_id", "summary")
    return Key(ns, next((key for key, made in edits if made.get("run") == decision.run.pk), seen))


def _stored_answer(decision: Decision, history: ArchivedHistory) -> list[Any]:
    """The answer that the node was given, in a list, or an empty list.

    Answering again after a crash replaces it, so only the last run that started can claim it.
    """
    review = decision.review
    started = review.runs.filter(live=True, started_at__isnull=False, decision__action="resume")
    last = started.exclude(status=Run.Status.REFUSED).order_by("pk").last()
    if review.kind != Review.Kind.INTERRUPT or last != decision.run:
        return []
    key = _resumed_at(decision, history)
    tasks = history.tasks(key) if history.stored(key) else []
    answers = next((task.answers for task in tasks if task.path == review.task_path), [])
    return answers[review.number : review.number + 1]


def _calls(
    decision: Decision, history: ArchivedHistory, given: list[Any], after: dict[str, Any]
) -> list[CallReceipt]:
    """The AI message keeps the arguments that it proposed, so they are read from the answer."""
    review, asked = decision.review, read_calls(decision.review.interrupt)
    if asked is None or decision.action != Decision.Action.RESUME:
        return []
    then = history.state(_resumed_at(decision, history)).values
    unmatched = open_calls(history.state(asked_at(review, history)).values)
    in_messages, results = {call["id"]: call for call in open_calls(then)}, _results(then, after)
    found = []
    verdicts = asked.verdicts(plain(given[0]) if given else decision.answer)
    for call, verdict in zip(asked.calls, verdicts, strict=False):
        made = next((m for m in unmatched if call.is_same(m["name"], m["args"])), None)
        unmatched = [other for other in unmatched if other is not made]
        key = call.id or (made["id"] if made else None)
        runs, result = bool(given) and verdict.runs, results.get(key) if given else None
        ran: dict[str, Any] = {"name": verdict.name, "args": verdict.args}
        if made and verdict.kind == "approve" and asked.producer == Producer.BATCHED:
            ran, runs = in_messages.get(key, ran), runs and key in in_messages  # it may be edited
        found.append(
            CallReceipt(
                tool=call.name,
                proposed=call.args,
                verdict=_DONE.get(verdict.kind, "unknown"),
                message=verdict.message,
                executed_tool=str(ran["name"]) if runs else "",
                executed=ran["args"] if runs else None,
                result=result.content if result else None,
                failed=bool(runs and result and result.fields.get("status") == "error"),
            )
        )
    return found


def _results(then: dict[str, Any], after: dict[str, Any]) -> dict[Any, Message]:
    """The tool messages that followed the decision, by the ID of their call."""
    found: dict[Any, Message] = {}
    for name, talk in then.items():
        if is_conversation(talk) and is_conversation(after.get(name)):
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
    nodes = [
        node for _, summary in ours for node in summary.get("nodes", ()) if node != "__start__"
    ]
    return nodes, diff_fields(before.values, after.values) if comparable else [], after.values
