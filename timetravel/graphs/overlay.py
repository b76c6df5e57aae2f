"""The saver of a graph that a node calls as a thread of its own, as an experiment sees it."""

from collections.abc import AsyncIterator, Iterator, Sequence
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    BaseCheckpointSaver,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
)
from langgraph.checkpoint.memory import InMemorySaver

Writes = Sequence[tuple[str, Any]]


class OverlaySaver(BaseCheckpointSaver[Any]):
    """Reads go through to the real saver, and writes stay in `own`."""

    def __init__(self, real: BaseCheckpointSaver[Any], own: InMemorySaver) -> None:
        super().__init__(serde=real.serde)
        self._real, self._own = real, own

    def get_next_version(self, current: Any, channel: None) -> Any:
        return self._real.get_next_version(current, channel)

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        return self._own.get_tuple(config) or self._with_writes(self._real.get_tuple(config))

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        return self._own.get_tuple(config) or self._with_writes(await self._real.aget_tuple(config))

    def _with_writes(self, saved: CheckpointTuple | None) -> CheckpointTuple | None:
        if saved is None:
            return None
        at = saved.config["configurable"]
        added = self._own.writes.get(
            (at["thread_id"], at["checkpoint_ns"], at["checkpoint_id"]), {}
        )
        own = [(task, name, self.serde.loads_typed(v)) for task, name, v, *_ in added.values()]
        replaced = {write[:2] for write in own}
        kept = [write for write in saved.pending_writes or () if write[:2] not in replaced]
        return saved._replace(pending_writes=[*kept, *own])

    def list(self, config: RunnableConfig | None, **options: Any) -> Iterator[CheckpointTuple]:
        found = [*self._own.list(config, **options), *self._real.list(config, **options)]
        yield from found[: options.get("limit")]

    async def alist(
        self, config: RunnableConfig | None, **options: Any
    ) -> AsyncIterator[CheckpointTuple]:
        real = [saved async for saved in self._real.alist(config, **options)]
        for saved in [*self._own.list(config, **options), *real][: options.get("limit")]:
            yield saved

    def put(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        # Unchanged values too, since their earlier copies are in the real saver.
        return self._own.put(config, checkpoint, metadata, checkpoint["channel_versions"])

    async def aput(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        return self.put(config, checkpoint, metadata, new_versions)

    def put_writes(
        self, config: RunnableConfig, writes: Writes, task_id: str, task_path: str = ""
    ) -> None:
        self._own.put_writes(config, writes, task_id, task_path)

    async def aput_writes(
        self, config: RunnableConfig, writes: Writes, task_id: str, task_path: str = ""
    ) -> None:
        self.put_writes(config, writes, task_id, task_path)
