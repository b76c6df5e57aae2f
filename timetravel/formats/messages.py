"""Recognising chat messages among decoded values."""

from dataclasses import dataclass
from typing import Any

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
