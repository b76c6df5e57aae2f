"""The saver that an experiment runs on. It is in memory, so nothing can reach a real store."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Protocol

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    get_checkpoint_metadata,
)
from langgraph.checkpoint.memory import InMemorySaver

from .changes import NewCheckpoint


class Copier(Protocol):
    """Told of each save, on whichever thread makes it."""

    def put(
        self, config: RunnableConfig, checkpoint: Checkpoint, metadata: CheckpointMetadata
    ) -> None: ...

    def put_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, path: str
    ) -> None: ...


class Bench(InMemorySaver):
    """Once `copy_to` is set, it is given everything that is saved here."""

    copy_to: Copier | None = None
    # Versions are compared with each other, so new ones must be of the stored ones' type.
    counts = False

    def get_next_version(self, current: Any, channel: None) -> Any:
        return (current or 0) + 1 if self.counts else super().get_next_version(current, channel)

    def put(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        saved = super().put(config, checkpoint, metadata, new_versions)
        if self.copy_to:
            self.copy_to.put(config, checkpoint, get_checkpoint_metadata(config, metadata))
        return saved

    def put_writes(
        self,
        config: RunnableConfig,
        writes: Sequence[tuple[str, Any]],
        task_id: str,
        task_path: str = "",
    ) -> None:
        super().put_writes(config, writes, task_id, task_path)
        if self.copy_to:
            self.copy_to.put_writes(config, writes, task_id, task_path)


def with_held_versions(new: NewCheckpoint) -> NewCheckpoint:
    """A version with no value here may be that of an ancestor's snapshot, which must stay."""
    versions, values = new.checkpoint["channel_versions"], new.checkpoint["channel_values"]
    return replace(new, new_versions={name: versions[name] for name in versions if name in values})
