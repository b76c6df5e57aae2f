"""The text that a checkpoint adds to its thread, which is what search has to index."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from . import channels, spans
from .chat import aside_fields, asides_of
from .cipher import decrypt
from .decoder import decode
from .messages import as_message
from .outline import Contents
from .rows import Encoded
from .values import MASK, Typed, Unreadable

# A list of numbers that is longer than this is an embedding or a series, which nobody searches.
_MAX_NUMBERS = 64
_SEARCHED = ("role", "type", "content", "tool_calls")
_VARYING = re.compile(
    r"[0-9a-f]{8}-[0-9a-f-]{27}|https?://[^\s'\"]+|\b(?!\d{1,3}\b)\w*\d[\w.]*", re.I
)


def new_value(contents: Contents, parent: Contents | None, name: str) -> Any:
    """A channel's value; or, for a list that only grew, just the items that it gained."""
    return appended(contents, parent, name) or contents.value(name)


def appended(contents: Contents, parent: Contents | None, name: str) -> list[Any] | None:
    """The items that a channel's list has gained, if it only grew."""
    new, old = (_list_in(found, name) for found in (contents, parent))
    if new and old and new.length > old.length:
        kept = memoryview(old.data)[old.start :]
        if new.data.startswith(kept, new.start):
            header = b"\xdd" + (new.length - old.length).to_bytes(4, "big")
            items = decode(Encoded("msgpack", header + new.data[new.start + len(kept) :]))
            return items if isinstance(items, list) else None
    return None


def field_of(contents: Contents, name: str) -> Any:
    """A field's value. `StateGraph(dict)` keeps all its fields in one channel."""
    if name in contents.names:
        return contents.value(name)
    return at_path(contents.value(channels.ROOT), [name])


class _List(NamedTuple):
    length: int
    start: int  # of its items, in `data`
    data: bytes


def _list_in(contents: Contents | None, name: str) -> _List | None:
    value = decrypt(contents.encoded[name]) if contents and name in contents.encoded else None
    if not isinstance(value, Encoded) or value.codec != "msgpack" or not value.data:
        return None
    header = spans.array_header(value.data, 0)
    return _List(*header, value.data) if header else None


def searchable(value: Any) -> Any:
    """A list's messages without the fields that `texts_of` leaves out, so that none is masked."""
    return list(map(_without_bookkeeping, value)) if isinstance(value, list) else value


def _without_bookkeeping(item: Any) -> Any:
    if not (isinstance(item, Typed) and item.shown is item.value and (message := as_message(item))):
        return item
    fields = {name: message.fields[name] for name in _SEARCHED if name in message.fields}
    return Typed(item.module, item.name, fields | aside_fields(message))


def texts_of(value: Any) -> Iterator[str]:
    """One text for each message, so that each is indexed once, and one for all the rest."""
    while isinstance(value, Typed) and isinstance(value.shown, list | Typed):
        value = value.shown
    rest = []
    for item in value if isinstance(value, list) else [value]:
        if message := as_message(item):
            calls = [
                [call.get("name"), call.get("args")] if isinstance(call, dict) else call
                for call in message.tool_calls
            ]
            asides = [block.text for block in asides_of(message)]
            yield " ".join(_leaves([message.content, calls, asides]))
        else:
            rest.append(item)
    yield " ".join(_leaves(rest))


def _leaves(value: Any) -> Iterator[str]:
    pending = [value]
    while pending:
        item = pending.pop()
        if type(item) is str:
            if item != MASK:
                yield item
        elif isinstance(item, Typed):
            pending.append(item.shown)
        elif isinstance(item, dict):
            for name, inner in reversed(item.items()):
                # Attachments in content blocks are base64, which is no text.
                attached = name in ("data", "base64", "url") and isinstance(inner, str)
                if not (attached and len(inner) > 2000 and " " not in inner):
                    pending += [inner, f"{name}:" if isinstance(name, str) else name]
        elif isinstance(item, list):
            if len(item) <= _MAX_NUMBERS or not all(type(part) is float for part in item):
                pending += reversed(item)
        elif item is not None and not isinstance(item, bool | bytes | Unreadable):
            yield str(item)


def error_signature(error: str) -> str:
    """The same for errors that differ only in IDs, addresses and amounts."""
    return _VARYING.sub("#", error[:500])


def at_path(value: Any, path: list[str]) -> Any:
    for name in path:
        fields = value.shown if isinstance(value, Typed) else value
        value = fields.get(name) if isinstance(fields, dict) else None
    return value
