"""Stores and savers as an experiment sees them: reads go through, and writes stay here."""

import copy
from collections.abc import AsyncIterator, Generator, Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    BaseCheckpointSaver,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
)
from langgraph.checkpoint.base.id import uuid6
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.store.base import BaseStore, GetOp, ListNamespacesOp, Op, PutOp, Result, SearchOp
from langgraph.store.memory import InMemoryStore

from timetravel.runner.checkpoints import Writes

from .scratch import ExperimentSaver


class Put(NamedTuple):
    """A write, or with no `value` a deletion. `stamp` sorts among the IDs of checkpoints."""

    stamp: str
    namespace: tuple[str, ...]
    key: str
    value: Any


class Shields:
    """Wraps an experiment's stores and savers. `puts` is what it has stored, oldest first."""

    def __init__(self, puts: list[Put]) -> None:
        self.puts, self.items = puts, InMemoryStore()
        self.written = {(put.namespace, put.key) for put in puts}
        self.items.batch([PutOp(put.namespace, put.key, _copied(put.value)) for put in puts])
        self._savers: dict[int, tuple[Any, InMemorySaver]] = {}

    def store(self, real: BaseStore | None) -> BaseStore | None:
        if real is None or isinstance(real, _ShieldedStore):
            return real
        return _ShieldedStore(real, self)

    def saver(self, real: Any, declared: Any) -> Any:
        """Wrap a saver. `real` may be a copy of the one that its graph `declared`."""
        if isinstance(real, bool | ExperimentSaver | _OverlaySaver | None):
            return real
        # Old versions take any object for a saver. `declared` is held, so its ID is not reused.
        fresh = declared, InMemorySaver(serde=getattr(real, "serde", None))
        return _OverlaySaver(real, self._savers.setdefault(id(declared), fresh)[1])


class _OverlaySaver(BaseCheckpointSaver[Any]):
    """The saver of a graph that a node calls as a thread of its own. Writes stay in `own`."""

    def __init__(self, real: BaseCheckpointSaver[Any], own: InMemorySaver) -> None:
        super().__init__(serde=own.serde)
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


def _copied(value: Any) -> Any:
    """A copy, where one can be made: a node may change in place what a memory store hands out."""
    with suppress(TypeError, copy.Error):
        return copy.deepcopy(value)
    return value


class _ShieldedStore(BaseStore):
    """A long-term store whose writes stay with the experiment, and hide the real items."""

    supports_ttl = True

    def __init__(self, real: BaseStore, shields: Shields) -> None:
        self._real, self._own = real, shields.items
        self._puts, self._written = shields.puts, shields.written

    def batch(self, ops: Iterable[Op]) -> list[Result]:
        plan = self._plan(ops)
        try:
            read = next(plan)
            while True:
                read = plan.send(self._real.batch([read])[0])
        except StopIteration as done:
            return list(done.value)

    async def abatch(self, ops: Iterable[Op]) -> list[Result]:
        plan = self._plan(ops)
        try:
            read = next(plan)
            while True:
                read = plan.send((await self._real.abatch([read]))[0])
        except StopIteration as done:
            return list(done.value)

    def _plan(self, ops: Iterable[Op]) -> Generator[Op, Any, list[Any]]:
        """Yields each read of the real store. Refreshing a time to live would be a write."""
        results: list[Any] = []
        for op in ops:
            if isinstance(op, PutOp):
                self._written.add((op.namespace, op.key))
                self._puts.append(Put(str(uuid6()), op.namespace, op.key, _copied(op.value)))
                results += self._own.batch([PutOp(op.namespace, op.key, op.value)])
            elif isinstance(op, GetOp) and (op.namespace, op.key) in self._written:
                results += self._own.batch([op])
            elif isinstance(op, GetOp):
                results.append((yield op._replace(refresh_ttl=False)))
            elif isinstance(op, SearchOp):
                wide = op._replace(offset=0, limit=op.offset + op.limit + len(self._written))
                real = yield wide._replace(refresh_ttl=False)
                kept = [item for item in real if (item.namespace, item.key) not in self._written]
                own: Any = self._own.batch([wide._replace(query=None)])[0]
                results.append([*own, *kept][op.offset : op.offset + op.limit])
            elif isinstance(op, ListNamespacesOp):
                listing = op._replace(offset=0, limit=op.offset + op.limit)
                names: Any = self._own.batch([listing])[0]
                found = sorted({*(yield listing), *names})
                results.append(found[op.offset : op.offset + op.limit])
            else:
                raise TypeError(f"An experiment's store does not know {type(op).__name__}.")
        return list(map(_copied, results))
