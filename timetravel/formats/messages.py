"""Recognising chat messages among decoded values, and in a run's notes about tool calls.

`runner/parallel_calls.py` writes such notes for a task that makes several calls. Each names its
task by path, and one of its calls.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from .channels import CALL_NOTES
from .decoder import decode
from .rows import WriteRow
from .values import Typed, same, unwrap

REMOVE_ALL = "__remove_all__"
_ROLES = {"user": "human", "assistant": "ai", "AIMessageChunk": "ai"}
_KINDS = ("human", "ai", "system", "tool", "function", "chat", "remove", "developer")


@dataclass(frozen=True, slots=True)
class Message:
    role: str
    id: str | None
    fields: dict[str, Any]

    @property
    def content(self) -> Any:
        return self.fields.get("content")

    @property
    def tool_calls(self) -> list[Any]:
        calls = self.fields.get("tool_calls")
        return calls if isinstance(calls, list) else []


def as_message(value: Any) -> Message | None:
    """LangChain's message classes, and dicts that have a role and content."""
    fields = unwrap(value)
    if not isinstance(fields, dict) or "content" not in fields:
        return None
    role = fields.get("role") or fields.get("type")
    if not isinstance(role, str):
        return None
    role = _ROLES.get(role, role)
    if role not in _KINDS and not (isinstance(value, Typed) and "Message" in value.name):
        return None
    message_id = fields.get("id")
    return Message(role, message_id if isinstance(message_id, str) else None, fields)


def is_conversation(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(map(as_message, value))


def has_messages(value: Any) -> bool:
    """Unlike `is_conversation`, it allows for the raw input that a DeltaChannel's writes keep."""
    return isinstance(value, list) and any(map(as_message, value))


def is_short_for(given: Any, made: Any) -> bool:
    """Whether `made` is just the LangChain message for a text, a (role, text) pair or a dict."""
    if isinstance(given, Typed) or not isinstance(made, Typed):
        return False
    match given:
        case str():
            given = {"role": "user", "content": given}
        case [str(role), content]:
            given = {"role": role, "content": content}
    short, full = as_message(given), as_message(made)
    if not (short and full and short.role == full.role and short.id in (None, full.id)):
        return False
    return same(_told(short), _told(full))


def _told(message: Message) -> dict[str, Any]:
    return {k: v for k, v in message.fields.items() if v and k not in ("role", "type", "id")}


def result_in(note: dict[str, Any]) -> Any:
    """A note's result. It is noted as an update of the messages, so that their masks apply."""
    update = note.get("result")
    lists = update.values() if isinstance(update, dict) else ()
    return next((result for listed in lists if isinstance(listed, list) for result in listed), None)


def replied_calls(writes: Iterable[WriteRow], path: str) -> set[str]:
    """The IDs of the task's calls that have their reply, though the task has not finished."""
    results = map(result_in, _notes(writes, path))
    return {str(reply.fields.get("tool_call_id")) for reply in map(as_message, results) if reply}


def waiting_calls(writes: Iterable[WriteRow], path: str) -> set[str]:
    """The IDs of the task's calls that stopped at a question whose turn has not come."""
    turns: dict[str, set[int]] = defaultdict(set)  # the numbers of the answers that are a call's
    stops: dict[str, set[int]] = defaultdict(set)  # how many answers it had, each time it asked
    for note in _notes(writes, path):
        if isinstance(note.get("number"), int):
            turns[str(note.get("call"))].add(note["number"])
        if isinstance(note.get("waits_after"), int):
            stops[str(note.get("call"))].add(note["waits_after"])
    waiting: set[str] = set()
    others: set[str] = set()  # some models give several calls one ID
    for name in {*turns, *stops}:
        found = waiting if len(turns[name]) in stops[name] else others
        found.add(name.rpartition(" ")[0])
    return waiting - others


def _notes(writes: Iterable[WriteRow], path: str) -> list[dict[str, Any]]:
    notes = [decode(write.value) for write in writes if write.channel == CALL_NOTES]
    return [note for note in notes if isinstance(note, dict) and note.get("task") == path]
