"""Token usage, as the model providers recorded it on their messages."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

from timetravel.archive.history import ArchivedHistory
from timetravel.formats.decoding import decode
from timetravel.formats.messages import Message

from .chat import is_chat, read_message, record
from .reading import WriteScan

MAX_DECODED_BYTES = 8 * 2**20
_SPELLINGS = (
    ("input_tokens", "output_tokens"),
    ("prompt_tokens", "completion_tokens"),
    ("promptTokens", "completionTokens"),
)


@dataclass(frozen=True, slots=True)
class Usage:
    """`replies` counts the messages that state their usage. With none, nothing is known."""

    input: int = 0
    output: int = 0
    replies: int = 0
    complete: bool = True

    @property
    def total(self) -> int:
        return self.input + self.output


def usage_of(message: Message) -> Usage | None:
    fields, reported = message.fields, record(message.fields.get("response_metadata"))
    places = [fields.get("usage_metadata"), fields.get("usage")]
    places += [reported.get(name) for name in ("token_usage", "usage", "tokenUsage")]
    for counts in map(record, filter(None, places)):
        for names in _SPELLINGS:
            read, written = (counts.get(name) for name in names)
            if type(read) is int and type(written) is int:
                return Usage(read, written, 1)
    return None


def add_up(items: Iterable[Any], *, complete: bool = True) -> Usage:
    """Each message counts once. One that was written before it got its ID is known by its words."""
    named: dict[str, Usage] = {}
    unnamed: dict[object, Usage] = {}
    twins = set()
    for message in filter(None, map(read_message, items)):
        if usage := usage_of(message):
            likeness = (usage, ascii(message.content)[:500], ascii(message.tool_calls)[:500])
            if message.id:
                named.setdefault(message.id, usage)
                twins.add(likeness)
            else:
                unnamed[likeness] = usage
    found = [*named.values(), *(usage for key, usage in unnamed.items() if key not in twins)]
    read, written = sum(usage.input for usage in found), sum(usage.output for usage in found)
    return Usage(read, written, len(found), complete)


def thread_usage(history: ArchivedHistory, fields: Collection[str], at_hand: list[Any]) -> Usage:
    """Of every branch and subgraph. The writes still hold the messages that were removed."""
    scan, written, decoded = WriteScan(history.thread, {*fields, "messages"}), [], 0
    for _, stored in scan.holding(b"_tokens", b"promptTokens"):
        if decoded > MAX_DECODED_BYTES:
            scan.complete = False
            break
        decoded += len(stored.data)
        value = decode(stored)
        written += value if isinstance(value, list) else [value]
    if not written and (head := history.thread.head):  # durability="exit" stores no writes
        chats = filter(is_chat, history.state(head).values.values())
        written = [item for chat in chats for item in chat]
    return add_up([*at_hand, *written], complete=scan.complete)
