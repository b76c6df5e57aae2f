"""`push`: a single upload of a saver's threads to the dashboard."""

import asyncio
import json
import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from tempfile import SpooledTemporaryFile
from typing import IO, Any

from langgraph.checkpoint.base import CheckpointTuple
from langgraph.checkpoint.memory import InMemorySaver

from timetravel.formats import wire
from timetravel.formats.rows import Encoded, Row, WriteRow
from timetravel.runner.checkpoints import Saver, checkpoint_row, place_of, write_rows

from .http import Dashboard
from .mirrors import Mirror
from .sender import BATCH_BYTES, BATCH_ROWS
from .sync_adapter import aread, read

log = logging.getLogger("timetravel.client")


@dataclass(frozen=True, slots=True)
class Pushed:
    """What a push did. `checkpoints` and `writes` count the rows that were new or had changed."""

    threads: int
    checkpoints: int
    writes: int
    # Threads in which a value over the size limit was sent as a labelled stand-in.
    oversize: tuple[str, ...] = ()
    # Threads that were asked for, and that the saver does not have.
    missing: tuple[str, ...] = ()


def push(
    saver: Saver,
    *,
    url: str,
    token: str,
    source: str = "pushed",
    thread_ids: Iterable[str] | None = None,
) -> Pushed:
    """Upload every thread, or those named. Raises `PushError`; a repeat finishes the job."""
    with SpooledTemporaryFile(8 * BATCH_BYTES) as spool:
        upload = _Upload(saver, Dashboard.of(url, token, source), thread_ids, spool)
        upload.endpoint.send()  # checks the address and the token, before a large saver is read
        read(upload.saver, upload.thread_ids, upload.take)
        return upload.send()


async def apush(
    saver: Saver,
    *,
    url: str,
    token: str,
    source: str = "pushed",
    thread_ids: Iterable[str] | None = None,
) -> Pushed:
    """As `push`, without blocking the event loop."""
    with SpooledTemporaryFile(8 * BATCH_BYTES) as spool:
        upload = _Upload(saver, Dashboard.of(url, token, source), thread_ids, spool)
        await asyncio.to_thread(upload.endpoint.send)
        await aread(upload.saver, upload.thread_ids, upload.take)
        return await asyncio.to_thread(upload.send)


class _Upload:
    """One push. It spools the rows first: a saver that is listing is locked against its agent."""

    def __init__(
        self, saver: Saver, endpoint: Dashboard, thread_ids: Iterable[str] | None, spool: IO[bytes]
    ) -> None:
        if isinstance(thread_ids, str):
            raise TypeError("thread_ids is a list of IDs, not one string.")
        self.thread_ids = None if thread_ids is None else sorted(set(map(str, thread_ids)))
        self.saver: Saver = saver.wrapped if isinstance(saver, Mirror) else saver
        shipper = saver.shipper if isinstance(saver, Mirror) else None
        self._shipper = shipper if shipper and shipper.endpoint == endpoint else None
        self._losses = self._shipper.losses() if self._shipper else {}
        self.endpoint, self._spool = endpoint, spool
        self._left: Counter[str] = Counter()
        self._oversize: set[str] = set()

    def take(self, saved: CheckpointTuple) -> None:
        for row in self._rows(saved):
            if (fitting := wire.within_limits(row)) is not row:
                self._oversize.add(row.thread_id)
            control = isinstance(row, WriteRow) and row.idx < 0
            record = wire.dump(fitting, wire.COMPARE if control else wire.KEEP)
            self._spool.write(json.dumps(record).encode() + b"\n")
            self._left[row.thread_id] += 1

    def _rows(self, saved: CheckpointTuple) -> Iterator[Row]:
        serde, place = self.saver.serde, place_of(saved.config)
        parent = (*place[:2], place_of(saved.parent_config)[2] if saved.parent_config else "")
        yield checkpoint_row(serde, parent, saved.checkpoint, saved.metadata)
        by_task = defaultdict(list)
        for task_id, channel, value in saved.pending_writes or ():
            by_task[task_id].append((channel, value))
        # No saver's interface tells task paths, but this one keeps them in plain sight.
        stored = self.saver.writes.get(place, {}) if isinstance(self.saver, InMemorySaver) else {}
        paths = {write[0]: write[3] for write in list(stored.values())}
        for task_id, writes in by_task.items():
            yield from write_rows(
                serde, place, writes, task_id, paths.get(task_id, ""), ranked=True
            )

    def send(self) -> Pushed:
        checkpoints = writes = 0
        for batch in self._batches():
            named = Counter(record["thread_id"] for record in batch)
            self._left.subtract(named)
            whole = [thread_id for thread_id in named if not self._left[thread_id]]
            reply = self.endpoint.send(batch, whole=whole)
            if reply["held"]:
                reply = self.endpoint.send(self._compared(batch, reply["held"]), whole=whole)
            checkpoints, writes = checkpoints + reply["checkpoints"], writes + reply["writes"]
        if self._shipper:
            asked = self._losses if self.thread_ids is None else self.thread_ids
            mended = (self._losses.keys() & asked) - self._oversize
            self._shipper.mend({thread_id: self._losses[thread_id] for thread_id in mended})
        if self._oversize:
            log.warning("Values over the size limit were left out of %s.", sorted(self._oversize))
        missing = tuple(name for name in self.thread_ids or () if name not in self._left)
        return Pushed(len(self._left), checkpoints, writes, tuple(sorted(self._oversize)), missing)

    def _batches(self) -> Iterator[list[wire.Record]]:
        batch: list[wire.Record] = []
        size = 0
        self._spool.seek(0)
        for line in self._spool:
            if batch and (len(batch) >= BATCH_ROWS or size + len(line) > BATCH_BYTES):
                yield batch
                batch, size = [], 0
            batch.append(json.loads(line))
            size += len(line)
        if batch:
            yield batch

    def _compared(self, batch: list[wire.Record], held: list[Any]) -> list[wire.Record]:
        """Mark the writes that differ from the dashboard's. Only the key's holder can tell."""
        writes = [record for record in batch if "body" not in record]
        theirs = {found["write"]: wire.load_value(found["value"]) for found in held}
        for position, record in enumerate(writes):
            if record["if_held"] == wire.COMPARE:
                same = position in theirs and self._same(theirs[position], record["value"])
                record["if_held"] = wire.KEEP if same else wire.REPLACE
        return batch

    def _same(self, theirs: Encoded, record: wire.Record) -> bool:
        """Compare two encrypted values, without loading them: that could run code they name."""
        ours, cipher = wire.load_value(record), getattr(self.saver.serde, "cipher", None)
        if cipher is None or ours.codec != theirs.codec:
            return False
        name = ours.codec.partition("+")[2]
        try:
            return bool(cipher.decrypt(name, ours.data) == cipher.decrypt(name, theirs.data))
        except Exception:  # encrypted with another key; each cipher has its own error for that
            return False
