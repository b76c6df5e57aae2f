"""How the state has been edited since a review's question was asked.

The stored question is never refreshed, so after an edit it may no longer say what will run.
"""

from typing import Any

from timetravel.archive.history import ArchivedHistory
from timetravel.formats.messages import Message, as_message, has_messages
from timetravel.formats.rows import Key
from timetravel.formats.values import plain, same
from timetravel.models import Review


def checkpoints_of(review: Review, history: ArchivedHistory) -> list[Key]:
    """Each checkpoint at which the review has waited, as edits moved it on. Newest first."""
    keys = [review.key]
    for outline in history.ancestry(review.key):
        if not (
            outline.is_our_edit and outline.parent and _waited(review, history, outline.parent)
        ):
            break
        keys.append(outline.parent)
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


def edited_fields(review: Review, history: ArchivedHistory) -> list[str]:
    if (first := asked_at(review, history)) == review.key:
        return []
    then, now = history.state(first).values, history.state(review.key).values
    return [name for name in now if name not in then or not same(then[name], now[name])]


def calls_in(message: Message) -> list[dict[str, Any]]:
    return [call for call in plain(message.tool_calls) if isinstance(call, dict)]


def open_calls(values: dict[str, Any]) -> list[dict[str, Any]]:
    """The calls of the last AI message, which are the ones that the middleware lets run."""
    for talk in filter(has_messages, values.values()):
        said = (found for found in map(as_message, reversed(talk)) if found and found.role == "ai")
        if last := next(said, None):
            parts = ("id", "name", "args")
            return [{part: call.get(part) for part in parts} for call in calls_in(last)]
    return []


def calls_were_edited(review: Review, history: ArchivedHistory, edits: dict[str, Any]) -> bool:
    """Whether these edits, or earlier ones, changed the tool calls inside the messages."""
    first = asked_at(review, history)
    if first == review.key and not edits:
        return False
    now = history.state(review.key).values | edits
    return not same(open_calls(history.state(first).values), open_calls(now))
