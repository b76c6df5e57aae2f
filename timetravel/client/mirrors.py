"""A saver that does all that another does, and copies what it saves to the dashboard."""

import copy
import inspect
import time
from collections.abc import AsyncIterator, Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Self

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    BaseCheckpointSaver,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
    DeltaChannelHistory,
    get_checkpoint_metadata,
)
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.serde.types import _TranscriptRef, _TranscriptWrite

from timetravel.errors import first_line
from timetravel.formats import wire
from timetravel.formats.rows import Row
from timetravel.runner.rows import checkpoint_row, only_control, place_of, write_rows

from .http import Dashboard
from .sender import EXIT_SECONDS, Parcel, Shipper
from .sync_adapter import Saver

Writes = Sequence[tuple[str, Any]]
Histories = Mapping[str, DeltaChannelHistory]
Offers = Sequence[tuple[Row, bool]]


def mirror(
    saver: Saver, *, url: str, token: str, source: str = "pushed", buffer_bytes: int = 64 * 2**20
) -> "Mirror":
    """Wrap a saver. It makes no request, so the dashboard need not be up."""
    return Mirror(saver, Shipper(Dashboard.of(url, token, source), buffer_bytes))


class Mirror(BaseCheckpointSaver[Any]):
    def __init__(self, wrapped: Saver, shipper: Shipper) -> None:
        self.wrapped, self.shipper, self.serde = wrapped, shipper, wrapped.serde
        self._takes_path = {
            name: "task_path" in inspect.signature(getattr(wrapped, name)).parameters
            for name in ("put_writes", "aput_writes")
        }

    @property
    def unsent(self) -> frozenset[str]:
        """The threads that lost rows, and those whose rows wait for a dashboard that is down."""
        return self.shipper.unsent

    def flush(self, timeout: float = 30) -> bool:
        """Wait for the queue to empty. True if the dashboard then has all that was saved."""
        return self.shipper.flush(timeout)

    def close(self, timeout: float = EXIT_SECONDS) -> bool:
        """Try once more to send what is queued, then stop. The wrapped saver stays open."""
        return self.shipper.close(timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __getattr__(self, name: str) -> Any:
        """Whatever else the wrapped saver offers, such as `setup`."""
        if name.startswith("_") or name == "wrapped":
            raise AttributeError(name)
        return getattr(self.wrapped, name)

    @contextmanager
    def _timed(self) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.shipper.time(time.perf_counter() - began)

    @contextmanager
    def _saving(self, config: RunnableConfig, encode: Callable[[], Offers]) -> Iterator[None]:
        """Encode first, as nodes go on changing the values. Ship only what the saver took."""
        parcels, problem = [], ""
        try:
            for row, replaces in encode():
                if (fitting := wire.within_limits(row)) is not row:
                    problem = "a value is over the size limit"
                parcels.append(
                    Parcel(row.thread_id, fitting, wire.REPLACE if replaces else wire.KEEP)
                )
        except Exception as error:
            problem = f"encoding them raised {first_line(error)}"
        with self._timed():
            yield
        self.shipper.ship(parcels)
        if problem:
            self.shipper.lose(str(config["configurable"].get("thread_id")), problem)

    def _checkpoint(
        self, config: RunnableConfig, checkpoint: Checkpoint, metadata: CheckpointMetadata
    ) -> Offers:
        checkpoint = checkpoint.copy()
        checkpoint["channel_values"] = {
            name: _TranscriptRef(v.transcript_id, v.head) if isinstance(v, _TranscriptWrite) else v
            for name, v in checkpoint["channel_values"].items()
        }
        metadata = get_checkpoint_metadata(config, metadata)
        return [(checkpoint_row(self.serde, place_of(config), checkpoint, metadata), False)]

    def _writes(self, config: RunnableConfig, writes: Writes, task_id: str, path: str) -> Offers:
        rows = write_rows(self.serde, place_of(config), writes, task_id, path, ranked=True)
        # Unlike the database savers, InMemorySaver replaces control rows in any batch.
        replaces = only_control(writes) or isinstance(self.wrapped, InMemorySaver)
        return [(row, replaces and row.idx < 0) for row in rows]

    def put(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        encode = partial(self._checkpoint, config, checkpoint, metadata)
        with self._saving(config, encode), self.shipper.meter.saving():
            return self.wrapped.put(config, checkpoint, metadata, new_versions)

    async def aput(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        encode = partial(self._checkpoint, config, checkpoint, metadata)
        with self._saving(config, encode), self.shipper.meter.saving():
            return await self.wrapped.aput(config, checkpoint, metadata, new_versions)

    def put_writes(
        self, config: RunnableConfig, writes: Writes, task_id: str, task_path: str = ""
    ) -> None:
        path = [task_path] if self._takes_path["put_writes"] else []
        with self._saving(config, partial(self._writes, config, writes, task_id, task_path)):
            self.wrapped.put_writes(config, writes, task_id, *path)

    async def aput_writes(
        self, config: RunnableConfig, writes: Writes, task_id: str, task_path: str = ""
    ) -> None:
        path = [task_path] if self._takes_path["aput_writes"] else []
        with self._saving(config, partial(self._writes, config, writes, task_id, task_path)):
            await self.wrapped.aput_writes(config, writes, task_id, *path)

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        with self._timed(), self.shipper.meter.restoring() as found:
            return found(self.wrapped.get_tuple(config))

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        with self._timed(), self.shipper.meter.restoring() as found:
            return found(await self.wrapped.aget_tuple(config))

    def delete_thread(self, thread_id: str) -> None:
        self.wrapped.delete_thread(thread_id)
        self.shipper.ship([Parcel(str(thread_id))])

    async def adelete_thread(self, thread_id: str) -> None:
        await self.wrapped.adelete_thread(thread_id)
        self.shipper.ship([Parcel(str(thread_id))])

    def prune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        self.wrapped.prune(thread_ids, strategy=strategy)
        self.shipper.ship(Parcel(str(name)) for name in thread_ids if strategy == "delete")

    async def aprune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        await self.wrapped.aprune(thread_ids, strategy=strategy)
        self.shipper.ship(Parcel(str(name)) for name in thread_ids if strategy == "delete")

    def copy_thread(self, source_thread_id: str, target_thread_id: str) -> None:
        self.wrapped.copy_thread(source_thread_id, target_thread_id)
        self.shipper.lose(str(target_thread_id), "the saver copied them by itself")

    async def acopy_thread(self, source_thread_id: str, target_thread_id: str) -> None:
        await self.wrapped.acopy_thread(source_thread_id, target_thread_id)
        self.shipper.lose(str(target_thread_id), "the saver copied them by itself")

    def with_allowlist(self, extra_allowlist: Collection[tuple[str, ...]]) -> Self:
        clone = copy.copy(self)
        clone.wrapped = self.wrapped.with_allowlist(extra_allowlist)
        clone.serde = clone.wrapped.serde
        return clone

    # The rest only hand the call on. The base class defines them, so `__getattr__` is not asked.

    def delete_for_runs(self, run_ids: Sequence[str]) -> None:
        self.wrapped.delete_for_runs(run_ids)

    async def adelete_for_runs(self, run_ids: Sequence[str]) -> None:
        await self.wrapped.adelete_for_runs(run_ids)

    @property
    def config_specs(self) -> Any:
        return self.wrapped.config_specs

    def get_next_version(self, current: Any, channel: None) -> Any:
        return self.wrapped.get_next_version(current, channel)

    def list(self, config: RunnableConfig | None, **options: Any) -> Iterator[CheckpointTuple]:
        return self.wrapped.list(config, **options)

    def alist(
        self, config: RunnableConfig | None, **options: Any
    ) -> AsyncIterator[CheckpointTuple]:
        return self.wrapped.alist(config, **options)

    def get_delta_channel_history(self, **options: Any) -> Histories:
        return self.wrapped.get_delta_channel_history(**options)

    async def aget_delta_channel_history(self, **options: Any) -> Histories:
        return await self.wrapped.aget_delta_channel_history(**options)

    def get_transcript(self, **options: Any) -> Any:
        return self.wrapped.get_transcript(**options)

    async def aget_transcript(self, **options: Any) -> Any:
        return await self.wrapped.aget_transcript(**options)
