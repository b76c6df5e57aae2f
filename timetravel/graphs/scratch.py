"""A copy of a thread in memory, made from its stored rows."""

import json
from collections.abc import Sequence
from typing import TypeVar

from langgraph.checkpoint.base import BaseCheckpointSaver, Checkpoint
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

from timetravel.errors import Invalid
from timetravel.formats.cipher import KEY_VARIABLE, has_key, is_encrypted
from timetravel.formats.rows import OVERSIZE, CheckpointRow, Encoded, WriteRow

from .changes import address
from .classes import require_classes
from .jobs import Stored
from .loading import Graph

Scratch = TypeVar("Scratch", bound=InMemorySaver)


def serializer_for(graph: Graph, job: Stored) -> SerializerProtocol:
    """The serializer that the owning application uses, as nearly as can be told."""
    own = graph.checkpointer
    serde = own.serde if isinstance(own, BaseCheckpointSaver) else JsonPlusSerializer()
    sealed = any(map(is_encrypted, _stored_values(job.checkpoints, job.writes)))
    if sealed and not isinstance(serde, EncryptedSerializer):
        if not has_key():
            raise Invalid(f"The thread is encrypted: set {KEY_VARIABLE} to its key.")
        serde = EncryptedSerializer.from_pycryptodome_aes(serde)
    # In strict mode, a graph allows the classes of its own state schema.
    allowing = graph._apply_checkpointer_allowlist(InMemorySaver(serde=serde))
    return allowing.serde if allowing else serde


def fill_scratch(job: Stored, serde: SerializerProtocol) -> InMemorySaver:
    return fill(InMemorySaver(serde=serde), job)


def fill(scratch: Scratch, job: Stored) -> Scratch:
    serde = scratch.serde
    for stored in _stored_values(job.checkpoints, job.writes):
        _require_loadable(stored, serde)
    for row in sorted(job.checkpoints, key=lambda row: row.checkpoint_id):
        checkpoint = _checkpoint(row, serde)
        # A version with no value here may be that of an ancestor's snapshot, which must stay.
        versions = checkpoint["channel_versions"]
        held = {name: versions[name] for name in checkpoint["channel_values"] if name in versions}
        parent = address(job.thread_id, row.ns, row.parent_id)
        scratch.put(parent, checkpoint, json.loads(row.metadata.data), held)
    for write in job.writes:
        rows = scratch.writes[job.thread_id, write.ns, write.checkpoint_id]
        value = (write.value.codec, write.value.data)
        rows[write.task_id, write.idx] = (write.task_id, write.channel, value, write.task_path)
    return scratch


def _checkpoint(row: CheckpointRow, serde: SerializerProtocol) -> Checkpoint:
    checkpoint: Checkpoint = (
        json.loads(row.body.data) if row.body.codec == "jsonb" else serde.loads_typed(row.body)
    )
    blobs = {name: serde.loads_typed(b) for name, b in row.blobs.items() if b.codec != "empty"}
    checkpoint["channel_values"] = {**(checkpoint.get("channel_values") or {}), **blobs}
    return checkpoint


def _stored_values(rows: Sequence[CheckpointRow], writes: Sequence[WriteRow]) -> list[Encoded]:
    values = [value for row in rows for value in (row.body, *row.blobs.values())]
    values += [write.value for write in writes]
    return [value for value in values if value.codec not in ("jsonb", "empty")]


def _require_loadable(stored: Encoded, serde: SerializerProtocol) -> None:
    if stored.codec == OVERSIZE:
        raise Invalid("A value is too large to rehearse with: continue from the application.")
    require_classes(stored, serde)
