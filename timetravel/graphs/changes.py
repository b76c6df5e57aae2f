"""Rows to write. They are worked out on a scratch copy, then written alike to the live store."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    BaseCheckpointSaver,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
)

from timetravel.formats.rows import Key

Saver = BaseCheckpointSaver[Any]


def address(thread_id: str, ns: str, checkpoint_id: str | None = None) -> RunnableConfig:
    """The config of a checkpoint or, with no ID, of a namespace's head."""
    pinned = {"checkpoint_id": checkpoint_id} if checkpoint_id else {}
    return {"configurable": {"thread_id": thread_id, "checkpoint_ns": ns, **pinned}}


@dataclass(frozen=True, slots=True)
class NewCheckpoint:
    parent: Key
    checkpoint: Checkpoint
    metadata: CheckpointMetadata
    new_versions: ChannelVersions

    @property
    def key(self) -> Key:
        return Key(self.parent.ns, self.checkpoint["id"])

    async def write(self, saver: Saver, thread_id: str) -> None:
        parent = address(thread_id, *self.parent)
        await saver.aput(parent, self.checkpoint, self.metadata, self.new_versions)


@dataclass(frozen=True, slots=True)
class NewWrites:
    """A batch that holds only control channels replaces the task's rows for those channels."""

    key: Key
    task_id: str
    task_path: str
    writes: list[tuple[str, Any]]

    async def write(self, saver: Saver, thread_id: str) -> None:
        config = address(thread_id, *self.key)
        await saver.aput_writes(config, self.writes, self.task_id, self.task_path)


Change = NewCheckpoint | NewWrites


async def write_all(changes: Iterable[Change], saver: Saver, thread_id: str) -> None:
    for change in changes:
        await change.write(saver, thread_id)
