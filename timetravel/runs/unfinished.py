"""The tool calls and nodes that a thread's last step left unfinished, as a person knows them."""

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any

from timetravel.archive import open_reviews
from timetravel.archive.history import ArchivedHistory
from timetravel.formats.channels import EDITED_CALLS
from timetravel.formats.history import calling_task
from timetravel.formats.messages import as_message, has_messages, replied_calls, waiting_calls
from timetravel.formats.review_shapes import read_calls
from timetravel.formats.rows import Key
from timetravel.formats.tasks import Kind, Task
from timetravel.formats.tool_calls import ToolDecision
from timetravel.formats.values import Typed, plain, same
from timetravel.models import Decision, Review
from timetravel.runs.served.limits import why_no_action

# Where HumanInTheLoopMiddleware keeps a reviewer's edits until the tool runs.
_GATE = "HumanInTheLoopMiddleware.after_model"


class WorkProgress(StrEnum):
    NOT_STARTED = "not_started"
    RAISED = "raised"
    CUT_OFF = "cut_off"  # it may have been running, and left neither a result nor an error


@dataclass(frozen=True, slots=True)
class Work:
    """One tool call, or one node that makes none. `id` is the call's ID or the node's name."""

    id: str
    key: Key
    task: Task = field(repr=False)
    progress: WorkProgress
    tool: str = ""
    call_id: str = ""
    args: Any = None
    edited: bool = False  # a reviewer changed the call, and the AI message does not show that
    conversation: str = ""  # the state field that takes the call's result
    asks: bool = False  # it is the middleware's question, which comes before any tool starts
    waits: bool = False  # the call stopped at its own question, which nobody has been asked yet
    no_results: str = ""  # why its thread takes no result by hand at all

    @property
    def node(self) -> str:
        return self.task.name or "a task"

    @property
    def name(self) -> str:
        return "the request for approval" if self.asks else self.tool or self.node

    @property
    def error(self) -> str | None:
        """The task's error, unless this call had no part in it."""
        return None if self.waits else self.task.error

    @property
    def why_no_result(self) -> str:
        """Why a person may not give its result, or an empty string.

        A node that never ran may be one that asks for an approval, which a result would skip.
        """
        if self.no_results:
            return self.no_results
        if self.asks:
            return "Nothing can stand in for a request for approval."
        if self.waits:
            return f"This call of {self.name} still waits for its own review, so it has no result."
        if self.progress == WorkProgress.NOT_STARTED:
            return f"{self.name} has not started, so it has no result to give."
        if not self.task.scheduled:
            return "A task of the functional API cannot be given a result."
        return ""


def last_decision(review: Review) -> Decision | None:
    """The last answer, approval or rejection whose run was started."""
    started = review.decisions.filter(run__started_at__isnull=False)
    return started.exclude(action=Decision.Action.SAVE).order_by("pk").last()


def resumed_at(decision: Decision, history: ArchivedHistory) -> Key:
    """The checkpoint that was reviewed or, if the decision had edits, the one that holds them."""
    ns, seen = decision.review.ns, decision.checkpoint_id
    later = history.thread.checkpoint_set.filter(checkpoint_id__gt=seen, ns=ns, parent_id=seen)
    edits = later.filter(origin="update").values_list("checkpoint_id", "summary")
    return Key(ns, next((key for key, made in edits if made.get("run") == decision.run.pk), seen))


def decision_stands(review: Review, history: ArchivedHistory) -> bool:
    """Whether going on from here does only what the review's last decision allowed."""
    if not open_reviews.is_pending(review, history):
        return True
    decision = last_decision(review)
    if decision is None or decision.action != Decision.Action.RESUME:
        return False
    key = resumed_at(decision, history)
    was_edited = key.checkpoint_id != decision.checkpoint_id
    # On a server, edits get no checkpoint of their own, and trying again sends any that are lost.
    has_edits = bool(decision.edits or decision.argument_edits) and not decision.run.on_server
    return key == review.key and was_edited == has_edits


def unfinished_work(
    history: ArchivedHistory, review: Review | None, *, may_have_started: bool, cut_off: bool
) -> list[Work]:
    """The calls and nodes of the thread's last step that have no result.

    `cut_off` says that the last run died, so a stored error may be an earlier run's.
    A run that dies does not store its answer, so the task of `review` may seem still to wait.
    """
    standing = history.standing
    tasks = [*standing.failures, *standing.busy]
    question = review and open_reviews.question_of(review, history)
    if question and not any(task is question.task for _, task in tasks):
        tasks.append((question.key, question.task))
    found: list[Work] = []
    for key, task in sorted(tasks, key=lambda entry: (entry[0], entry[1].path)):
        stopped = (task.error or "").startswith("CancelledError(")  # because a sibling raised
        if task.error is not None and not (cut_off or stopped):
            progress = WorkProgress.RAISED
        elif may_have_started or stopped:
            progress = WorkProgress.CUT_OFF
        else:
            progress = WorkProgress.NOT_STARTED
        whole = Work(task.name or "task", key, task, progress, args=plain(task.argument))
        whole = replace(whole, no_results=why_no_action(history.thread.source, "result"))
        if (task.name or "").endswith(_GATE):
            found.append(replace(whole, asks=True))
        else:
            found += list(_calls(whole, history, review)) or [whole]
    return _with_unique_ids(found)


def finished_work(history: ArchivedHistory) -> list[str]:
    """The names of the step's tools and nodes whose results are stored."""
    names = []
    for head in history.standing.heads:
        for task in history.tasks(head):
            if task.scheduled and task.finished:
                tools = [str(call["name"]) for call in _sent_calls(task) if "name" in call]
                names += tools or [task.name or "?"]
    return names


def finished_inner_calls(history: ArchivedHistory) -> Iterator[tuple[Key, dict[str, Any]]]:
    """The tool calls that finished in the unfinished step of a subgraph or subagent, and where."""
    for head in filter(lambda head: head.ns, history.standing.heads):
        for task in filter(lambda task: task.finished, history.tasks(head)):
            yield from ((head, call) for call in _sent_calls(task) if "name" in call)


def callers_of(history: ArchivedHistory, inner: Key) -> list[dict[str, Any]]:
    """The root graph's open calls that may have started a subgraph. Those of one task all may."""
    root = history.standing.heads[0]
    _, task_id = calling_task(Key(inner.ns.partition("|")[0], inner.checkpoint_id))
    sent = (_sent_calls(task) for task in history.tasks(root) if task.id == task_id)
    return next(sent, []) or _open_calls(history.state(root).values)[1]


def calls_sharing_a_task(
    history: ArchivedHistory, key: Key, tool_nodes: Collection[str]
) -> list[str]:
    """The tools of this step's open calls, if one unfinished task of a tool node has several.

    An API does not show what a Send was given, so Sends have a call each if there are enough.
    """
    tasks = [task for task in history.tasks(key) if task.scheduled]
    running = [task for task in tasks if task.name in tool_nodes and not task.finished]
    calls = _open_calls(history.state(key).values)[1] if running else []
    all_sent = all(task.kind == Kind.SEND for task in running)
    holders = sum(task.kind == Kind.SEND for task in tasks) if all_sent else 1
    return [str(call["name"]) for call in calls] if len(calls) > holders else []


def _sent_calls(task: Task) -> list[dict[str, Any]]:
    """The calls that a tools node was sent: a list or, in older versions, one with the state."""
    sent = plain(task.argument)
    sent = sent.get("tool_call", sent) if isinstance(sent, dict) else sent
    items = sent if isinstance(sent, list) else [sent]
    return [item for item in items if isinstance(item, dict) and {"id", "args"} <= item.keys()]


def _with_unique_ids(found: list[Work]) -> list[Work]:
    """Number the IDs that clash. Sends share a name, and subgraphs may reuse a call's ID."""
    counts = Counter(work.id for work in found)
    return [
        replace(work, id=f"{work.id}#{number}") if counts[work.id] > 1 else work
        for number, work in enumerate(found, 1)
    ]


def _calls(whole: Work, history: ArchivedHistory, review: Review | None) -> Iterator[Work]:
    values = history.state(whole.key).values
    conversation, calls = _open_calls(values)
    if whole.task.kind == Kind.SEND:
        ids = [call["id"] for call in _sent_calls(whole.task)]
        calls = [call for call in calls if call["id"] in ids]
    elif "tool" not in whole.node.lower() or "." in whole.node:
        return  # A ToolNode that is not sent its calls runs them all. Only its name tells.
    edits = plain(values.get(EDITED_CALLS))
    edits = edits if isinstance(edits, dict) else {}
    replied = replied_calls(history.writes(whole.key), whole.task.path)
    calls = [call for call in calls if call["id"] not in replied]
    waiting = _waiting(whole, {call["id"] for call in calls}, history, review)
    for call in calls:
        ran = edits.get(call["id"]) or call
        if decided := _tool_decision(call["id"], review):
            ran = {"name": decided.name, "args": decided.args}
        yield replace(
            whole,
            id=call["id"],
            call_id=call["id"],
            tool=str(ran.get("name")),
            args=ran.get("args"),
            edited=not same([call.get("name"), call.get("args")], [ran["name"], ran.get("args")]),
            conversation=conversation,
            waits=call["id"] in waiting,
            progress=WorkProgress.NOT_STARTED if call["id"] in waiting else whole.progress,
        )


def _waiting(
    whole: Work, unfinished: set[str], history: ArchivedHistory, review: Review | None
) -> set[str]:
    """The calls that were only waiting their turn when another call of their task broke off.

    The application's own runs leave no notes, so this is known only after a decision on the task.
    """
    if review is None or (review.ns, review.task_path) != (whole.key.ns, whole.task.path):
        return set()
    waiting = waiting_calls(history.writes(whole.key), whole.task.path)
    return waiting if unfinished - waiting else set()


def _open_calls(values: dict[str, Any]) -> tuple[str, list[dict[str, Any]]]:
    """The field that holds a conversation, and the calls at its end that have no result."""
    for name, talk in values.items():
        answered = set()
        for item in reversed(talk) if has_messages(talk) else ():
            message = as_message(item)
            if message and message.role == "tool":
                answered.add(str(message.fields.get("tool_call_id")))
            elif message and message.role == "ai" and isinstance(item, Typed):
                calls = [call for call in plain(message.tool_calls) if isinstance(call, dict)]
                calls = [call for call in calls if call.get("id") and call.get("name")]
                if unanswered := [call for call in calls if call["id"] not in answered]:
                    return name, unanswered
                break
    return "", []


def _tool_decision(call_id: str, review: Review | None) -> ToolDecision | None:
    """What the last answer decided for a call that was reviewed by itself."""
    asked = read_calls(review.interrupt) if review else None
    if not (review and asked and asked.asks_within_call):
        return None
    decision = last_decision(review) if asked.calls[0].id == call_id else None
    return next(iter(asked.decisions(decision.answer)), None) if decision else None
