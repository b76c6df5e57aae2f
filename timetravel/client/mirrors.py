"""The mirror: a saver that wraps another, and copies what it saves to the dashboard."""

import copy
import inspect
import json
import logging
import time
from collections import Counter, deque
from collections.abc import (
    AsyncIterator,
    Callable,
    Collection,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    BaseCheckpointSaver,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
    get_checkpoint_metadata,
)
from langgraph.checkpoint.memory import InMemorySaver
from typing_extensions import Self

from timetravel.errors import first_line
from timetravel.formats import measures, wire
from timetravel.formats.rows import Row
from timetravel.runner.checkpoints import (
    Saver,
    Writes,
    checkpoint_row,
    only_control,
    place_of,
    write_rows,
)
from timetravel.runner.compat import with_transcript_references
from timetravel.runner.savers.live import Histories

from .http import Dashboard, PushError
from .readings import Reporter
from .sender import EXIT_SECONDS, REJECTED, Sender

log = logging.getLogger("timetravel.client")

_MAX_UNSENT = 100_000  # threads whose losses are remembered
_ROW_OVERHEAD = 1000
_TIMED_CALLS = 1000
_READINGS_SECONDS = 2

Offers = Sequence[tuple[Row, bool]]


def mirror(
    saver: Saver, *, url: str, token: str, source: str = "pushed", buffer_bytes: int = 64 * 2**20
) -> "Mirror":
    """Wrap a saver. It makes no request, so the dashboard need not be up."""
    return Mirror(saver, RowSender(Dashboard.of(url, token, source), buffer_bytes))


class Mirror(BaseCheckpointSaver[Any]):
    """Does all that the wrapped saver does, and queues a copy of each row that it saves."""

    def __init__(self, wrapped: Saver, shipper: "RowSender") -> None:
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
        return self.shipper.flush(timeout, patient=True) and not self.shipper.losses()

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
        checkpoint["channel_values"] = with_transcript_references(checkpoint["channel_values"])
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


@dataclass(frozen=True, slots=True)
class Parcel:
    """A row to send or, with none, the news that the thread was deleted."""

    thread_id: str
    row: Row | None = None
    if_held: str = wire.KEEP


class RowSender(Sender[Parcel]):
    """Sends a mirror's rows, and remembers which threads have lost some.

    Since the oldest are lost first, what does arrive ends at each thread's true head.
    """

    thread_name = "timetravel-mirror"
    linger = 0.2

    def __init__(self, endpoint: Dashboard, max_bytes: int) -> None:
        self.endpoint = endpoint
        self.meter = Reporter(partial(_send_readings, endpoint))
        super().__init__(max_bytes)

    def _reset(self) -> None:
        super()._reset()
        self._waiting: Counter[str] = Counter()  # parcels queued, by thread
        self._lost: Counter[str] = Counter()
        self._seconds: deque[float] = deque(maxlen=_TIMED_CALLS)
        self._calls = 0
        self._report_due = self._warned_of_loss = False

    def time(self, seconds: float) -> None:
        """Note how long a call of the wrapped saver took."""
        with self._changed:
            self._calls += 1
            self._seconds.append(seconds)

    def ship(self, parcels: Iterable[Parcel]) -> None:
        with self._changed:
            for parcel in parcels:
                if self._closed:
                    self.lose(parcel.thread_id, "the mirror is closed")
                elif self._size(parcel) > self._max_bytes:
                    self.lose(parcel.thread_id, "a row exceeds the buffer")
                else:
                    self._waiting[parcel.thread_id] += 1
                    self._push(parcel)

    def lose(self, thread_id: str, why: str) -> None:
        """Remember that some of a thread will not be sent."""
        with self._changed:
            if thread_id in self._lost or len(self._lost) < _MAX_UNSENT:
                self._lost[thread_id] += 1
            self._report_due = True
            if not self._warned_of_loss:
                self._warned_of_loss = True
                log.warning(
                    "Some checkpoints were not sent to the dashboard: %s. The mirror's `unsent` "
                    "names their threads, and timetravel.client.push sends them.",
                    why,
                )
            self._start()

    def losses(self) -> dict[str, int]:
        with self._changed:
            return dict(self._lost)

    def mend(self, pushed: Mapping[str, int]) -> None:
        """Forget losses that a push made good. Those since it began still count."""
        with self._changed:
            self._lost -= Counter(pushed)
            if not self._lost:
                self._warned_of_loss = False
            if pushed:
                self._report_due = True
            self._start()

    @property
    def unsent(self) -> frozenset[str]:
        with self._changed:
            stuck = [*self._waiting, *(parcel.thread_id for parcel in self._sending)]
            return frozenset([*self._lost, *(stuck if self._failures else ())])

    def flush_thread(self, thread_id: str, timeout: float) -> str:
        """Wait for one thread's rows only. The result is why they are not all there, or empty."""

        def sent() -> bool:
            sending = any(parcel.thread_id == thread_id for parcel in self._sending)
            return not (sending or thread_id in self._waiting)

        with self._changed:
            failures = self._failures
            if not sent():
                self._hurry_up()
            self._changed.wait_for(lambda: sent() or self._failures > failures, timeout)
            if not sent():
                return self._cause if self._failures else "Its rows are still being sent."
            return "The mirror lost some of its rows: push it." if thread_id in self._lost else ""

    def close(self, timeout: float) -> bool:
        """Try once more, and count what is left as lost. True if nothing is lost."""
        deadline = time.monotonic() + timeout
        self.flush(timeout)
        if not self._failures and (spare := deadline - time.monotonic()) > 0:
            self.meter.flush(spare)
        self.meter.close()
        with self._changed:
            self._closed = True
            left = [*self._sending, *(self._pop() for _ in range(len(self._queue)))]
            for thread_id in {parcel.thread_id for parcel in left}:
                self.lose(thread_id, "it had not taken them when the mirror closed")
            self._changed.notify_all()
            return not self._lost

    def _size(self, item: Parcel) -> int:
        return _ROW_OVERHEAD + (item.row.size if item.row else 0)

    def _pop(self) -> Parcel:
        parcel = super()._pop()
        self._waiting[parcel.thread_id] -= 1
        if not self._waiting[parcel.thread_id]:
            del self._waiting[parcel.thread_id]
        return parcel

    def _has_work(self) -> bool:
        return super()._has_work() or self._report_due or self._failures > 0

    def _ends_batch(self, item: Parcel) -> bool:
        return item.row is None  # the server applies a deletion after the rows

    def _on_overflow(self, item: Parcel) -> None:
        self.lose(item.thread_id, "the buffer is full")

    def _on_outage(self, cause: str) -> None:
        log.warning("%s The mirror keeps trying, and the agent is not affected.", cause)

    def _on_exit(self, timeout: float) -> None:
        self.close(timeout)

    def _send(self, batch: list[Parcel]) -> None:
        named = {parcel.thread_id for parcel in batch}
        with self._changed:
            whole, report = named - self._waiting.keys(), self._report()
            self._report_due = False
        try:
            self.endpoint.send(
                [wire.dump(parcel.row, parcel.if_held) for parcel in batch if parcel.row],
                whole=whole,
                deleted=[parcel.thread_id for parcel in batch if parcel.row is None],
                report=report,
            )
        except PushError as error:
            if error.status not in REJECTED or not named:
                raise
            if len(named) == 1:
                self.lose(named.pop(), str(error).rstrip("."))
            for thread_id in named:  # one thread's bad row must not cost the others theirs
                self._send([parcel for parcel in batch if parcel.thread_id == thread_id])

    def _report(self) -> wire.Record:
        seconds = sorted(self._seconds) or [0]
        p50, p99 = (round(seconds[len(seconds) * rank // 100] * 1000, 3) for rank in (50, 99))
        return {"calls": self._calls, "p50_ms": p50, "p99_ms": p99, "unsent": len(self._lost)}


def _send_readings(endpoint: Dashboard, readings: measures.Readings) -> None:
    """Post them to a route of their own, so that an older dashboard refuses nothing else."""
    body = json.dumps({"source": endpoint.source, "measures": measures.dump(readings)})
    try:
        replace(endpoint, timeout=_READINGS_SECONDS).post("health/measures", body, expect={"calls"})
    except PushError as error:
        if not 400 <= error.status < 500:
            raise
