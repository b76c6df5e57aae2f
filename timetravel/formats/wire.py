"""The body of POST /api/v1/push/, as both ends know it."""

from base64 import b64decode, b64encode
from dataclasses import replace
from typing import Any

from timetravel.errors import Invalid

from .rows import OVERSIZE, CheckpointRow, Encoded, Row, WriteRow
from .spans import MAX_VALUE_BYTES

MAX_REQUEST_BYTES = 128 * 2**20
# All the values of one checkpoint. In base64 they still fit in a request.
MAX_ROW_BYTES = 80 * 2**20
MAX_ROWS = 2000
MAX_THREADS = 500
# In bytes of UTF-8. A Postgres index entry has to hold a namespace and two IDs.
TEXT_LIMITS = {
    "thread_id": 10_000,
    "ns": 2000,
    "checkpoint_id": 200,
    "parent_id": 200,
    "task_id": 200,
    "task_path": 10_000,
    "channel": 10_000,
    "codec": 100,
}
# What to do with a write that the archive already has. The route's docstring explains them.
KEEP, REPLACE, COMPARE = IF_HELD = ("keep", "replace", "compare")

_PLACE = ("thread_id", "ns", "checkpoint_id")
CHECKPOINT_KEYS = (*_PLACE, "parent_id", "body", "metadata", "values")
WRITE_KEYS = (*_PLACE, "task_id", "idx", "task_path", "channel", "value", "if_held")

Record = dict[str, Any]


def within_limits(row: Row) -> Row:
    """The row itself, or a copy in which each value that is too large is a labelled stand-in."""
    if row.size <= MAX_VALUE_BYTES:
        return row
    if isinstance(row, WriteRow):
        return replace(row, value=_stand_in(row.value))
    for name, value in sorted(row.blobs.items(), key=lambda item: -len(item[1].data)):
        if len(value.data) > MAX_VALUE_BYTES or row.size > MAX_ROW_BYTES:
            row = replace(row, blobs={**row.blobs, name: _stand_in(value)})
    return row


def _stand_in(value: Encoded) -> Encoded:
    return Encoded(OVERSIZE, b"%d" % len(value.data))


def dump_value(value: Encoded) -> Record:
    return {"codec": value.codec, "data": b64encode(value.data).decode()}


def dump(row: Row, if_held: str) -> Record:
    record: Record = {name: getattr(row, name) for name in _PLACE}
    if isinstance(row, WriteRow):
        record |= {name: getattr(row, name) for name in ("task_id", "idx", "task_path", "channel")}
        return record | {"value": dump_value(row.value), "if_held": if_held}
    values = {name: dump_value(value) for name, value in row.blobs.items()}
    record |= {"parent_id": row.parent_id, "body": dump_value(row.body)}
    return record | {"metadata": dump_value(row.metadata), "values": values}


def load_checkpoint(record: Any) -> CheckpointRow:
    _require_keys(record, CHECKPOINT_KEYS)
    if not isinstance(values := record["values"], dict):
        raise Invalid("values must be an object.")
    parent = record["parent_id"]
    return CheckpointRow(
        *_place(record),
        None if parent is None else text(parent, "parent_id"),
        load_value(record["body"]),
        load_value(record["metadata"]),
        {text(name, "channel"): load_value(value) for name, value in values.items()},
    )


def load_write(record: Any) -> tuple[WriteRow, str]:
    _require_keys(record, WRITE_KEYS)
    if type(idx := record["idx"]) is not int or abs(idx) >= 2**31:
        raise Invalid("idx must be a whole number of at most 32 bits.")
    if record["if_held"] not in IF_HELD:
        raise Invalid(f"if_held must be one of {', '.join(IF_HELD)}.")
    task_id, path, channel = (text(record[k], k) for k in ("task_id", "task_path", "channel"))
    row = WriteRow(*_place(record), task_id, idx, path, channel, load_value(record["value"]))
    return row, record["if_held"]


def load_value(record: Any) -> Encoded:
    _require_keys(record, ("codec", "data"))
    try:
        data = b64decode(record["data"], validate=True)
    except (TypeError, ValueError):
        raise Invalid("data must be base64.") from None
    if len(data) > MAX_VALUE_BYTES:
        raise Invalid(f"a value is larger than the limit of {MAX_VALUE_BYTES >> 20} MiB.")
    return Encoded(text(record["codec"], "codec"), data)


def text(value: Any, name: str) -> str:
    if not isinstance(value, str) or len(value.encode(errors="surrogatepass")) > TEXT_LIMITS[name]:
        raise Invalid(f"{name} must be text of at most {TEXT_LIMITS[name]:,} bytes.")
    return value


def _place(record: Record) -> tuple[str, str, str]:
    thread_id, ns, checkpoint_id = (text(record[name], name) for name in _PLACE)
    if not checkpoint_id:
        raise Invalid("checkpoint_id must not be empty.")
    return thread_id, ns, checkpoint_id


def _require_keys(record: Any, keys: tuple[str, ...]) -> None:
    if not isinstance(record, dict) or record.keys() != set(keys):
        raise Invalid(f"expected an object with exactly the keys {', '.join(keys)}.")
