"""The live saver as a run sees it: it asks before each write, and remembers what was written."""

import asyncio
from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Coroutine,
    Iterator,
    Mapping,
    Sequence,
)
from typing import Any, TypeVar

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
    DeltaChannelHistory,
)

from timetravel.errors import Conflict
from timetravel.formats.channels import RESUME
from timetravel.formats.rows import Key

from .changes import Saver
from .jobs import Gate
from .loops import in_loop
from .wrapping import WrappingSaver

T = TypeVar("T")


class GatedSaver(WrappingSaver):
    """It can be called from any thread or loop. `loop` is the one that `inner` belongs to."""

    def __init__(self, inner: Saver, gate: Gate, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__(inner)
        self._gate, self._loop = gate, loop
        # One write at a time, so that each follows its own permit and none overtakes another.
        self._turn = asyncio.Lock()
        # The head that the next read of each namespace must find. It closes the gap between the
        # last check and LangGraph's own read, in which the application could move the thread.
        self.expected: dict[str, str] = {}
        self.parents: dict[Key, str] = {}  # of each checkpoint written
        self.written: dict[tuple[Key, str], set[str]] = {}  # channels, by checkpoint and task
        self.answers: dict[tuple[Key, str], int] = {}  # how many each task has consumed

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        saved = await in_loop(self._loop, self._inner.aget_tuple(config))
        ns, pinned = _key(config)
        expected = None if pinned else self.expected.pop(ns, None)
        if expected and (saved is None or saved.checkpoint["id"] != expected):
            raise Conflict("The application moved the thread just as the run began.")
        return saved

    async def alist(
        self, config: RunnableConfig | None, **options: Any
    ) -> AsyncIterator[CheckpointTuple]:
        for saved in await in_loop(self._loop, self._listed(config, options)):
            yield saved

    async def _listed(
        self, config: RunnableConfig | None, options: dict[str, Any]
    ) -> Sequence[CheckpointTuple]:
        return [saved async for saved in self._inner.alist(config, **options)]

    async def aget_delta_channel_history(
        self, *, config: RunnableConfig, channels: Sequence[str]
    ) -> Mapping[str, DeltaChannelHistory]:
        reading = self._inner.aget_delta_channel_history(config=config, channels=channels)
        return await in_loop(self._loop, reading)

    async def _permitted(self, write: Callable[..., Awaitable[T]], *arguments: Any) -> T:
        async with self._turn:
            await self._gate.permit_write()
            return await write(*arguments)

    async def aput(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        saving = self._permitted(self._inner.aput, config, checkpoint, metadata, new_versions)
        saved = await in_loop(self._loop, saving)
        parent = _key(config)
        self.parents[Key(parent.ns, checkpoint["id"])] = parent.checkpoint_id
        return saved

    async def aput_writes(
        self,
        config: RunnableConfig,
        writes: Sequence[tuple[str, Any]],
        task_id: str,
        task_path: str = "",
    ) -> None:
        saving = self._permitted(self._inner.aput_writes, config, writes, task_id, task_path)
        await in_loop(self._loop, saving)
        for channel, value in writes:
            self.written.setdefault((_key(config), task_id), set()).add(channel)
            if channel == RESUME and isinstance(value, list):
                self.answers[_key(config), task_id] = len(value)

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        return self._wait(self.aget_tuple(config))

    def list(self, config: RunnableConfig | None, **options: Any) -> Iterator[CheckpointTuple]:
        return iter(self._wait(self._listed(config, options)))

    def get_delta_channel_history(
        self, *, config: RunnableConfig, channels: Sequence[str]
    ) -> Mapping[str, DeltaChannelHistory]:
        return self._wait(self.aget_delta_channel_history(config=config, channels=channels))

    def put(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        return self._wait(self.aput(config, checkpoint, metadata, new_versions))

    def put_writes(
        self,
        config: RunnableConfig,
        writes: Sequence[tuple[str, Any]],
        task_id: str,
        task_path: str = "",
    ) -> None:
        self._wait(self.aput_writes(config, writes, task_id, task_path))

    def _wait(self, call: Coroutine[Any, Any, T]) -> T:
        if asyncio._get_running_loop() is self._loop:
            call.close()
            raise RuntimeError("An async node must call its subgraph with ainvoke, not invoke.")
        return asyncio.run_coroutine_threadsafe(call, self._loop).result()


def _key(config: RunnableConfig) -> Key:
    values = config["configurable"]
    return Key(values.get("checkpoint_ns", ""), values.get("checkpoint_id") or "")
