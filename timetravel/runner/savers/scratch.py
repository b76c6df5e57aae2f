"""Copies of a thread in memory, made from its stored rows, for rehearsals and experiments."""

import json
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar, cast

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    BaseCheckpointSaver,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    get_checkpoint_metadata,
)
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

from timetravel.errors import Invalid
from timetravel.formats.cipher import KEY_VARIABLE, has_key, is_encrypted
from timetravel.formats.outline import has_encrypted_metadata, plain_metadata
from timetravel.formats.rows import OVERSIZE, CheckpointRow, Encoded, Row
from timetravel.runner.checkpoints import (
    ThreadReader,
    Writes,
    address,
    checkpoint_row,
    only_control,
    place_of,
    write_rows,
)
from timetravel.runner.compat import Graph, with_graph_allowlist
from timetravel.runner.protocol.forks import ThreadJob
from timetravel.runner.values import require_classes

SendRows = Callable[[list[tuple[Row, bool]]], None]  # each with whether it replaces a stored one
_Scratch = TypeVar("_Scratch", bound="ScratchSaver")


class ScratchSaver(InMemorySaver):
    """A saver in memory whose new versions are of the stored ones' type, to compare with them."""

    # Whether they are plain numbers, as with MongoDB's saver and any that keeps the default.
    counts = False
    # Whether the stored checkpoints have encrypted metadata, which new ones repeat.
    encrypts_metadata = False

    def get_next_version(self, current: Any, channel: None) -> Any:
        return (current or 0) + 1 if self.counts else super().get_next_version(current, channel)


def serializer_for(graph: Graph, job: ThreadJob) -> SerializerProtocol:
    """The serializer that the owning application uses, as nearly as can be told."""
    own = graph.checkpointer
    serde = own.serde if isinstance(own, BaseCheckpointSaver) else JsonPlusSerializer()
    encrypted = any(map(is_encrypted, _stored_values(job)))
    if encrypted and not isinstance(serde, EncryptedSerializer):
        if not has_key():
            raise Invalid(f"The thread is encrypted: set {KEY_VARIABLE} to its key.")
        serde = EncryptedSerializer.from_pycryptodome_aes(serde)
    return with_graph_allowlist(graph, serde)


def scratch_reader(graph: Graph, job: ThreadJob, serde: SerializerProtocol) -> ThreadReader:
    return ThreadReader(graph, fill(ScratchSaver(serde=serde), job), job.thread_id)


def fill(scratch: _Scratch, job: ThreadJob) -> _Scratch:
    serde = scratch.serde
    for stored in _stored_values(job):
        if stored.codec == OVERSIZE:
            raise Invalid("A value is too large to rehearse with: continue from the application.")
        require_classes(stored, serde)
    for row in sorted(job.checkpoints, key=lambda row: row.checkpoint_id):
        checkpoint = _checkpoint(row, serde)
        # A version with no value here may be that of an ancestor's snapshot, which must stay.
        versions = checkpoint["channel_versions"]
        scratch.counts |= any(isinstance(version, int) for version in versions.values())
        scratch.encrypts_metadata |= has_encrypted_metadata(row)
        held = {name: versions[name] for name in checkpoint["channel_values"] if name in versions}
        parent = address(job.thread_id, row.ns, row.parent_id)
        scratch.put(parent, checkpoint, cast(CheckpointMetadata, plain_metadata(row)), held)
    for write in job.writes:
        rows = scratch.writes[job.thread_id, write.ns, write.checkpoint_id]
        value = (write.value.codec, write.value.data)
        rows[write.task_id, write.idx] = (write.task_id, write.channel, value, write.task_path)
    return scratch


class ExperimentSaver(ScratchSaver):
    """The saver of an experiment. Once `send` is set, that is given the rows of each save."""

    send: SendRows | None = None
    # Of the rows. A node may call a subgraph under another ID, which must not become a thread.
    thread_id = ""

    def put(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        saved = super().put(config, checkpoint, metadata, new_versions)
        if self.send:
            place, stored = self._place(config), get_checkpoint_metadata(config, metadata)
            row = checkpoint_row(self.serde, place, checkpoint, stored)
            if self.encrypts_metadata:
                row = replace(row, metadata=Encoded(*self.serde.dumps_typed(plain_metadata(row))))
            self.send([(row, True)])
        return saved

    def put_writes(
        self, config: RunnableConfig, writes: Writes, task_id: str, task_path: str = ""
    ) -> None:
        super().put_writes(config, writes, task_id, task_path)
        if self.send:
            place = self._place(config)
            rows = write_rows(self.serde, place, writes, task_id, task_path, ranked=False)
            self.send([(row, only_control(writes)) for row in rows])

    def _place(self, config: RunnableConfig) -> tuple[str, str, str]:
        return self.thread_id, *place_of(config)[1:]


def _checkpoint(row: CheckpointRow, serde: SerializerProtocol) -> Checkpoint:
    checkpoint: Checkpoint = (
        json.loads(row.body.data) if row.body.codec == "jsonb" else serde.loads_typed(row.body)
    )
    blobs = {name: serde.loads_typed(b) for name, b in row.blobs.items() if b.codec != "empty"}
    checkpoint["channel_values"] = {**(checkpoint.get("channel_values") or {}), **blobs}
    return checkpoint


def _stored_values(job: ThreadJob) -> list[Encoded]:
    values = [value for row in job.checkpoints for value in (row.body, *row.blobs.values())]
    values += [write.value for write in job.writes]
    return [value for value in values if value.codec not in ("jsonb", "empty")]
