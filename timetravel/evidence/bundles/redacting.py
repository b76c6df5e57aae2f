"""Rows without their secrets, in a form that another installation reads like any other.

Every value is decoded, masked and encoded anew. None of the stored bytes are passed on, so nothing
slips through in a part that could not be read.
"""

import json
from dataclasses import replace
from typing import Any

import msgpack

from timetravel.formats import channels
from timetravel.formats.decoding import SNAPSHOT, decode
from timetravel.formats.masks import Masks
from timetravel.formats.outline import Contents
from timetravel.formats.rows import CheckpointRow, Encoded, Row, WriteRow
from timetravel.formats.spans import DELTA_SNAPSHOT
from timetravel.formats.values import Typed, Unreadable, plain

WITHHELD = Encoded("withheld", b"")
_CONSTRUCTOR = 0
# These hold only counters, IDs, and names from the graph's code.
_ENVELOPE = {"v", "id", "ts", "channel_versions", "versions_seen", "updated_channels"}
_METADATA = {"source", "step", "parents", "counters_since_delta_snapshot"}
_REMEMBERED_ITEMS = 20_000


class Redactor:
    def __init__(self, masks: Masks) -> None:
        self._masks = masks
        self._items: dict[tuple[str, str], Any] = {}

    def row(self, row: Row) -> Row:
        if isinstance(row, WriteRow):
            return replace(row, value=_encoded(self._channel(row.channel, decode(row.value))))
        metadata = decode(row.metadata) if row.metadata.data else {}
        metadata = self._except(metadata, _METADATA) if isinstance(metadata, dict) else None
        body, blobs = self._body(row)
        return replace(row, body=body, metadata=_encoded(metadata), blobs=blobs)

    def _body(self, row: CheckpointRow) -> tuple[Encoded, dict[str, Encoded]]:
        contents = Contents(row)
        if contents.problem:
            return WITHHELD, {}
        envelope = self._except(contents.envelope | {"channel_values": {}}, _ENVELOPE)
        values = {name: self._channel(name, contents.value(name)) for name in contents.names}
        if row.body.codec != "jsonb":
            return _encoded(envelope | {"channel_values": values}), {}
        # Old Postgres rows keep their Sends elsewhere, which is told by this codec.
        blobs = {name: _encoded(values.pop(name)) for name in contents.encoded}
        text = json.dumps(plain(envelope | {"channel_values": values}))
        return Encoded("jsonb", text.encode()), blobs

    def _except(self, fields: dict[str, Any], harmless: set[str]) -> dict[str, Any]:
        kept = {name: value for name, value in fields.items() if name in harmless}
        return kept | dict(self._masks.value({n: v for n, v in fields.items() if n not in kept}))

    def _channel(self, name: str, value: Any) -> Any:
        if channels.is_trigger(name) or value == name:
            return value
        path = (name,)
        if (
            not isinstance(value, list)
            or self._masks.hides(path)
            or self._masks.labelled(value, path)
        ):
            return self._masks.value(value, path)
        return [self._item(name, item) for item in value]

    def _item(self, name: str, item: Any) -> Any:
        """Each checkpoint of a chat repeats all its messages, and masking text is the slow part."""
        if (key := (name, repr(item))) not in self._items:
            if len(self._items) >= _REMEMBERED_ITEMS:
                self._items.clear()
            self._items[key] = self._masks.value(item, (name,))
        return self._items[key]


def _encoded(value: Any) -> Encoded:
    return WITHHELD if isinstance(value, Unreadable) else Encoded("msgpack", _packed(value))


def _packed(value: Any) -> bytes:
    return bytes(msgpack.packb(value, default=_object, unicode_errors="replace"))


def _object(value: Any) -> Any:
    if isinstance(value, int):  # beyond 64 bits, as JSON allows
        value = Typed("builtins", "int", str(value))
    if not isinstance(value, Typed):
        return plain(value)
    if value.label == SNAPSHOT:
        return msgpack.ExtType(DELTA_SNAPSHOT, _packed(value.shown))
    return msgpack.ExtType(_CONSTRUCTOR, _packed([value.module, value.name, value.shown]))
