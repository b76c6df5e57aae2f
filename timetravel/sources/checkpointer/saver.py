"""LangGraph's saver interface, sync and async, over the archive."""

import asyncio
import os
import random
import weakref
from asyncio import wrap_future
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import asynccontextmanager
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Self, TypeVar

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    BaseCheckpointSaver,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
    get_checkpoint_metadata,
)
from langgraph.checkpoint.serde.base import SerializerProtocol

from timetravel.client.readings import Reporter
from timetravel.conf import make_home
from timetravel.errors import SourceError
from timetravel.formats.measures import Readings
from timetravel.formats.rows import Encoded, WriteRow
from timetravel.runner import checkpoints
from timetravel.runner.checkpoints import address, place_of
from timetravel.runner.compat import DeltaChannelHistory

from .db_threads import DatabaseThreads
from .django_setup import boot, standalone
from .records import Listing, pending

if TYPE_CHECKING:
    from .store import ArchiveStore

T = TypeVar("T")
Writes = Sequence[tuple[str, Any]]
Histories = Mapping[str, DeltaChannelHistory]

_PATIENCE = 10
# Its own, which no `random.seed` reaches. Asking the system each time would wake other threads.
_chance = random.Random()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_chance.seed)


class Checkpointer(BaseCheckpointSaver[str]):
    """Saves threads in the archive, under the source that `source` names.

    A call returns once its rows are committed, on a connection that is not the caller's.
    """

    def __init__(
        self, source: str = "checkpointer", *, serde: SerializerProtocol | None = None
    ) -> None:
        super().__init__(serde=serde)
        boot()
        self.source = source
        self._db_threads = DatabaseThreads()
        # A weak reference, so that a forgotten saver still gives its connections back.
        self._meter = Reporter(partial(_send, source, weakref.ref(self._db_threads)))
        # A project may make its saver on import, before its apps are loaded or it is migrated.
        if standalone():
            make_home()
            self._submit("", self._store.open).result()

    @cached_property
    def _store(self) -> "ArchiveStore":
        from .store import ArchiveStore  # models cannot be imported until Django is set up

        return ArchiveStore(self.source)

    def _submit(self, thread_id: str, work: Callable[..., T], *arguments: Any) -> Future[T]:
        return self._db_threads.submit(thread_id, partial(work, *arguments))

    def close(self) -> None:
        """Give the connections back. A later call opens them again."""
        self._meter.flush()
        self._db_threads.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def get_next_version(self, current: str | int | None, channel: None) -> str:
        """The next version. Its random part keeps the versions of two branches apart."""
        number = int(str(current or 0).partition(".")[0])
        return f"{number + 1:032}.0.{_chance.randrange(10**16):016}"

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        place = place_of(config)
        with self._meter.restoring() as found:
            saved = self._submit(place[0], self._store.get, *place).result()
            return found(saved.load(self.serde) if saved else None)

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        place = place_of(config)
        with self._meter.restoring() as found:
            saved = await wrap_future(self._submit(place[0], self._store.get, *place))
            return found(saved.load(self.serde) if saved else None)

    def get_delta_channel_history(
        self, *, config: RunnableConfig, channels: Sequence[str]
    ) -> Histories:
        place = place_of(config)
        found = self._submit(place[0], self._store.deltas, place, channels).result()
        return self._histories(channels, *found)

    async def aget_delta_channel_history(
        self, *, config: RunnableConfig, channels: Sequence[str]
    ) -> Histories:
        place = place_of(config)
        found = await wrap_future(self._submit(place[0], self._store.deltas, place, channels))
        return self._histories(channels, *found)

    def _histories(
        self, channels: Sequence[str], seeds: Mapping[str, Encoded], writes: Sequence[WriteRow]
    ) -> Histories:
        histories = {name: DeltaChannelHistory(writes=[]) for name in channels}
        for name, seed in seeds.items():
            histories[name]["seed"] = self.serde.loads_typed(seed)
        for write in writes:
            histories[write.channel]["writes"].append(pending(write, self.serde))
        return histories

    def list(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> Iterator[CheckpointTuple]:
        listing = Listing.of(config, filter, before, limit)
        while listing.remaining > 0:
            for saved in self._submit(listing.thread_id or "", self._store.page, listing).result():
                yield saved.load(self.serde)

    async def alist(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> AsyncIterator[CheckpointTuple]:
        listing = Listing.of(config, filter, before, limit)
        while listing.remaining > 0:
            page = self._submit(listing.thread_id or "", self._store.page, listing)
            for saved in await wrap_future(page):
                yield saved.load(self.serde)

    def put(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        with self._meter.saving():
            self._put(config, checkpoint, metadata).result()
        return address(*place_of(config)[:2], checkpoint["id"])

    async def aput(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        with self._meter.saving():
            await wrap_future(self._put(config, checkpoint, metadata))
        return address(*place_of(config)[:2], checkpoint["id"])

    def _put(
        self, config: RunnableConfig, checkpoint: Checkpoint, metadata: CheckpointMetadata
    ) -> Future[None]:
        metadata = get_checkpoint_metadata(config, metadata)
        row = checkpoints.checkpoint_row(self.serde, place_of(config), checkpoint, metadata)
        return self._db_threads.submit(row.thread_id, self._store.save, [(row, True)])

    def put_writes(
        self, config: RunnableConfig, writes: Writes, task_id: str, task_path: str = ""
    ) -> None:
        self._put_writes(config, writes, task_id, task_path).result()

    async def aput_writes(
        self, config: RunnableConfig, writes: Writes, task_id: str, task_path: str = ""
    ) -> None:
        await wrap_future(self._put_writes(config, writes, task_id, task_path))

    def _put_writes(
        self, config: RunnableConfig, writes: Writes, task_id: str, task_path: str
    ) -> Future[None]:
        place, replaces = place_of(config), checkpoints.only_control(writes)
        rows = checkpoints.write_rows(self.serde, place, writes, task_id, task_path, ranked=False)
        offers = [(row, replaces) for row in rows]
        return self._db_threads.submit(place[0], self._store.save, offers)

    def delete_thread(self, thread_id: str) -> None:
        self._prune([thread_id], "delete").result()

    async def adelete_thread(self, thread_id: str) -> None:
        await wrap_future(self._prune([thread_id], "delete"))

    def prune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        self._prune(thread_ids, strategy).result()

    async def aprune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        await wrap_future(self._prune(thread_ids, strategy))

    def _prune(self, thread_ids: Sequence[str], strategy: str) -> Future[None]:
        strategies = {"keep_latest": self._store.keep_latest, "delete": self._store.delete}
        if strategy not in strategies:
            raise ValueError(f"{strategy!r} is not a strategy. Use 'keep_latest' or 'delete'.")
        names = _names(thread_ids)
        return self._submit(min(names, default=""), strategies[strategy], names)

    def delete_for_runs(self, run_ids: Sequence[str]) -> None:
        self._submit("", self._store.delete_for_runs, _names(run_ids)).result()

    async def adelete_for_runs(self, run_ids: Sequence[str]) -> None:
        await wrap_future(self._submit("", self._store.delete_for_runs, _names(run_ids)))

    def copy_thread(self, source_thread_id: str, target_thread_id: str) -> None:
        names = str(source_thread_id), str(target_thread_id)
        self._submit(names[0], self._store.copy, *names).result()

    async def acopy_thread(self, source_thread_id: str, target_thread_id: str) -> None:
        names = str(source_thread_id), str(target_thread_id)
        await wrap_future(self._submit(names[0], self._store.copy, *names))

    async def shares_archive_with(self, lease: str) -> bool:
        """Whether this is the very database in which a worker holds that lease."""
        return await wrap_future(self._submit("", self._store.has_lease, lease))


def _names(ids: Sequence[str]) -> set[str]:
    if isinstance(ids, str):
        raise TypeError("Pass a list of IDs, not one string.")
    return set(map(str, ids))


@asynccontextmanager
async def open_for_run(
    source: str, lease: str, serde: SerializerProtocol
) -> AsyncIterator[Checkpointer]:
    """The saver with which a run resumes a Checkpointer's thread.

    It checks the database, since graph code may have pointed this process at another, even at a
    copy.
    """
    with await asyncio.to_thread(Checkpointer, source, serde=serde) as saver:
        if not await saver.shares_archive_with(lease):
            raise SourceError(
                "The graph's process uses another archive than this server. Give both the same "
                "TIMETRAVEL_HOME, TIMETRAVEL_DATABASE_URL or Django database."
            )
        yield saver


def _send(source: str, borrowed: "weakref.ref[DatabaseThreads]", readings: Readings) -> None:
    db_threads = borrowed() or DatabaseThreads()
    saved = db_threads.submit("", partial(_save, source, readings))
    try:
        saved.result(_PATIENCE)
    except TimeoutError:
        if saved.cancel():  # else it is under way, and sending it again would count it twice
            raise


def _save(name: str, readings: Readings) -> None:
    from timetravel.archive.rollups import save_readings  # models need Django to be set up
    from timetravel.models import Source

    if source := Source.objects.filter(name=name, kind=Source.Kind.CHECKPOINTER).first():
        save_readings(source.pk, readings)
