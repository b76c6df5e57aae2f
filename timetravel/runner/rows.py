"""What a saver is given or returns, as rows for the archive."""

import json
from collections.abc import Mapping, Sequence
from itertools import count
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import WRITES_IDX_MAP, Checkpoint
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

from timetravel.formats.rows import CheckpointRow, Encoded, WriteRow

Writes = Sequence[tuple[str, Any]]


def place_of(config: RunnableConfig) -> tuple[str, str, str]:
    """The thread, namespace and checkpoint that a config names."""
    values = config["configurable"]
    ns, checkpoint_id = values.get("checkpoint_ns"), values.get("checkpoint_id")
    return str(values["thread_id"]), ns or "", str(checkpoint_id or "")


def only_control(writes: Writes) -> bool:
    """Whether a batch has only control writes. Savers let such a batch replace its rows."""
    return all(channel in WRITES_IDX_MAP for channel, _ in writes)


def checkpoint_row(
    serde: SerializerProtocol,
    parent: tuple[str, str, str],
    checkpoint: Checkpoint,
    metadata: Mapping[str, Any],
) -> CheckpointRow:
    """A checkpoint as a row. Each channel is encoded alone, so an unreadable one hides no other."""
    thread_id, ns, parent_id = parent
    values = dict(checkpoint["channel_values"])
    return CheckpointRow(
        thread_id,
        ns,
        checkpoint["id"],
        parent_id or None,
        _encode(serde, {**checkpoint, "channel_values": {}}),
        _encode_metadata(metadata),
        {name: _encode(serde, value) for name, value in values.items()},
    )


def write_rows(
    serde: SerializerProtocol,
    place: tuple[str, str, str],
    writes: Writes,
    task_id: str,
    task_path: str,
    *,
    ranked: bool,
) -> list[WriteRow]:
    """A batch of writes as rows, numbered by their position, as savers do but never tell.

    `ranked` counts only the ordinary writes, which a reader of the saver can do too.
    """
    rows, ranks = [], count()
    for position, (channel, value) in enumerate(writes):
        idx = WRITES_IDX_MAP.get(channel) or (next(ranks) if ranked else position)
        rows.append(WriteRow(*place, task_id, idx, task_path, channel, _encode(serde, value)))
    return rows


def _encode(serde: SerializerProtocol, value: Any) -> Encoded:
    codec, data = serde.dumps_typed(value)
    return Encoded(codec, bytes(data))


def _encode_metadata(metadata: Mapping[str, Any]) -> Encoded:
    """Metadata in the clear, as LangGraph's database savers keep it."""
    try:
        return Encoded("json", json.dumps(metadata).encode())
    except TypeError:
        return _encode(JsonPlusSerializer(), metadata)
