"""What a reviewer should know before answering, such as an edit since the question was asked.

The stored question is never refreshed, so after an edit it may no longer say what will run.
"""

from collections.abc import Iterator
from typing import Any

from timetravel.archive import open_reviews
from timetravel.archive.graph_match import level_of
from timetravel.archive.history import ArchivedHistory
from timetravel.formats.messages import Message, as_message, has_messages
from timetravel.formats.review_shapes import read_calls
from timetravel.formats.rows import Key
from timetravel.formats.tasks import Kind
from timetravel.formats.values import plain, same
from timetravel.models import Decision, Review, Run

from .context import ReviewContext

_EARLIER = 200  # how many of a thread's decisions are searched for a rejection


def cautions_of(context: ReviewContext) -> list[str]:
    found = [*_edited_since(context), *_shared_task(context), *_rejected_before(context)]
    return list(dict.fromkeys(found))


def checkpoints_of(review: Review, history: ArchivedHistory) -> list[Key]:
    """Each checkpoint at which the review has waited, as edits moved it on. Newest first."""
    keys = [review.key]
    for outline in history.ancestry(review.key):
        parent = outline.parent
        if not (outline.is_our_edit and parent and _waited(review, history, parent)):
            break
        keys.append(parent)
    return keys


def asked_at(review: Review, history: ArchivedHistory) -> Key:
    """The checkpoint at which the review opened."""
    return checkpoints_of(review, history)[-1]


def _waited(review: Review, history: ArchivedHistory, key: Key) -> bool:
    if not history.stored(key):
        return False
    tasks = history.tasks(key)
    asks = any(task.path == review.task_path and task.interrupts for task in tasks)
    return asks or review.kind == Review.Kind.BREAKPOINT


def _edited_fields(review: Review, history: ArchivedHistory) -> list[str]:
    if (first := asked_at(review, history)) == review.key:
        return []
    then, now = history.state(first).values, history.state(review.key).values
    return [name for name in now if name not in then or not same(then[name], now[name])]


def _calls_in(message: Message) -> list[dict[str, Any]]:
    return [call for call in plain(message.tool_calls) if isinstance(call, dict)]


def open_calls(values: dict[str, Any]) -> list[dict[str, Any]]:
    """The calls of the last AI message, which are the ones that the middleware lets run."""
    for talk in filter(has_messages, values.values()):
        said = (found for found in map(as_message, reversed(talk)) if found and found.role == "ai")
        if last := next(said, None):
            parts = ("id", "name", "args")
            return [{part: call.get(part) for part in parts} for call in _calls_in(last)]
    return []


def calls_were_edited(review: Review, history: ArchivedHistory, edits: dict[str, Any]) -> bool:
    """Whether these edits, or earlier ones, changed the tool calls inside the messages."""
    first = asked_at(review, history)
    if first == review.key and not edits:
        return False
    now = history.state(review.key).values | edits
    return not same(open_calls(history.state(first).values), open_calls(now))


def _messages(context: ReviewContext) -> list[Message]:
    talks = [value for value in context.state.values.values() if has_messages(value)]
    return [found for item in (talks[0] if talks else ()) if (found := as_message(item))]


def _edited_since(context: ReviewContext) -> Iterator[str]:
    review, history = context.review, context.history
    if review.kind != Review.Kind.INTERRUPT:
        return
    if names := _edited_fields(review, history):
        yield (
            f"The state was edited after this was asked ({', '.join(names)}). The question still "
            "shows the earlier values, and the run will use those under State."
        )
    if context.calls and calls_were_edited(review, history, {}):
        yield "The tool calls in the messages were edited. Approving runs those, not the ones here."


def _shared_task(context: ReviewContext) -> Iterator[str]:
    """Warn of calls that a node makes itself, which cannot be kept apart as a ToolNode's are."""
    review, asked = context.review, context.calls
    if context.cannot_resume:
        yield context.cannot_resume
        return
    graph = context.catalog.described(context.thread).graph
    question = open_reviews.question_of(review, context.history)
    level = level_of(graph, review.ns) if graph else {}
    if not (question and level):
        return
    if review.node in level.get("tool_nodes", ()):
        return
    if question.task.kind == Kind.SEND or (asked and asked.covers_all_calls):
        return
    messages = _messages(context)
    count = len(messages[-1].tool_calls) if messages else 0
    if count > 1:
        yield (
            f"The agent made {count} tool calls, and {review.node} is not a ToolNode. If its own "
            "code runs them and each asks, they all run again after each answer, and take the "
            "answers in the order in which they ask."
        )


def _rejected_before(context: ReviewContext) -> Iterator[str]:
    review, calls = context.review, context.calls.calls if context.calls else []
    earlier = Decision.objects.filter(
        review__thread=review.thread, run__status=Run.Status.SUCCEEDED
    )
    named = set()
    for decision in earlier.select_related("review").order_by("-pk")[:_EARLIER]:
        because = f" Their reason: {decision.reason}" if decision.reason else ""
        if not calls and _refused_the_same(context, decision):
            yield f"{decision.actor_name} already rejected this in this thread.{because}"
            return
        asked = read_calls(decision.review.interrupt) if calls else None
        for decided in asked.decisions(decision.answer) if asked else ():
            for at, call in enumerate(calls):
                if decided.kind == "reject" and call.is_same(decided.name, decided.args):
                    named.add(at)
                    yield (
                        f"{decision.actor_name} already rejected {call.name} with these arguments "
                        f"in this thread.{because}"
                    )
    for made in _rejected_calls(_messages(context)) if calls else ():
        for at, call in enumerate(calls):
            if at not in named and call.is_same(made.get("name"), made.get("args")):
                yield f"{call.name} was already rejected with these arguments in this thread."


def _refused_the_same(context: ReviewContext, decision: Decision) -> bool:
    review, other = context.review, decision.review
    if (review.node, review.digest) != (other.node, other.digest):
        return False
    if review.kind == Review.Kind.BREAKPOINT:
        return decision.action == Decision.Action.REJECT
    refusals = [button.answer for button in context.buttons if button.means == "reject"]
    return any(same(decision.answer, answer) for answer in refusals or [False])


def _rejected_calls(messages: list[Message]) -> Iterator[dict[str, Any]]:
    """The calls that the middleware marked as rejected, wherever that was decided."""
    made: dict[Any, dict[str, Any]] = {}
    for message in messages:
        made |= {str(call.get("id")): call for call in _calls_in(message)}
        extra = plain(message.fields.get("additional_kwargs"))
        by_person = isinstance(extra, dict) and extra.get("lc_source") == "hitl_interrupt_decision"
        call = made.get(str(message.fields.get("tool_call_id")))
        if call and by_person and message.fields.get("status") == "error":
            yield call
