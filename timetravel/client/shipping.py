"""Sending a mirror's rows in the background, from a queue of bounded size."""

import atexit
import json
import logging
import os
import random
import threading
import time
import weakref
from collections import Counter, deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial

from timetravel.errors import first_line
from timetravel.formats import measures, wire
from timetravel.formats.rows import Row

from .reporting import Reporter
from .transport import BATCH_BYTES, BATCH_ROWS, Endpoint, PushError

log = logging.getLogger("timetravel.client")

EXIT_SECONDS = 5
MAX_UNSENT = 100_000
_LINGER = 0.2
_FIRST_DELAY, _LONGEST_DELAY = 0.5, 30
_ROW_OVERHEAD = 1000
_TIMED_CALLS = 1000
_MEASURES_SECONDS = 2
# The dashboard will never take this request. Any other failure may pass.
_REJECTED = (400, 413)


@dataclass(frozen=True, slots=True)
class Parcel:
    """A row to send or, with none, the news that the thread was deleted."""

    thread_id: str
    row: Row | None = None
    if_held: str = wire.KEEP

    @property
    def size(self) -> int:
        return _ROW_OVERHEAD + (self.row.size if self.row else 0)


def _send_measures(endpoint: Endpoint, readings: measures.Readings) -> None:
    """By a route of their own, so that an older dashboard refuses these and nothing else."""
    body = json.dumps({"source": endpoint.source, "measures": measures.dump(readings)})
    try:
        replace(endpoint, timeout=_MEASURES_SECONDS).post("health/measures", body, expect={"calls"})
    except PushError as error:
        if not 400 <= error.status < 500:
            raise


class Shipper:
    """Its thread lives while there is something to send. No caller waits for the network."""

    def __init__(self, endpoint: Endpoint, max_bytes: int) -> None:
        self.endpoint, self._max_bytes = endpoint, max_bytes
        self.meter = Reporter(partial(_send_measures, endpoint))
        self._reset()
        _everyone.add(self)

    def _reset(self) -> None:
        self._changed = threading.Condition()
        self._queue: deque[Parcel] = deque()
        self._bytes = 0
        self._sending: list[Parcel] = []
        self._waiting: Counter[str] = Counter()  # parcels queued, by thread
        self._lost: Counter[str] = Counter()
        self._seconds: deque[float] = deque(maxlen=_TIMED_CALLS)
        self._calls = self._failures = 0
        self._running = self._hurry = self._closed = self._report_due = False
        self._warned: set[str] = set()
        self._cause = ""

    def time(self, seconds: float) -> None:
        with self._changed:
            self._calls += 1
            self._seconds.append(seconds)

    def ship(self, parcels: Iterable[Parcel]) -> None:
        with self._changed:
            for parcel in parcels:
                if self._closed or parcel.size > self._max_bytes:
                    why = "the mirror is closed" if self._closed else "a row exceeds the buffer"
                    self.lose(parcel.thread_id, why)
                    continue
                self._queue.append(parcel)
                self._bytes += parcel.size
                self._waiting[parcel.thread_id] += 1
            # The oldest go, so that what does arrive ends at each thread's true head.
            while self._bytes > self._max_bytes:
                self.lose(self._pop().thread_id, "the buffer is full")
            self._start()

    def lose(self, thread_id: str, why: str) -> None:
        with self._changed:
            if thread_id in self._lost or len(self._lost) < MAX_UNSENT:
                self._lost[thread_id] += 1
            self._report_due = True
            self._warn(
                "lost",
                f"Some checkpoints were not sent to the dashboard: {why}. The mirror's `unsent` "
                "names their threads, and timetravel.client.push sends them.",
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
                self._warned.discard("lost")
            self._report_due |= bool(pushed)
            self._start()

    @property
    def unsent(self) -> frozenset[str]:
        with self._changed:
            stuck = [*self._waiting, *(parcel.thread_id for parcel in self._sending)]
            return frozenset([*self._lost, *(stuck if self._failures else ())])

    def flush(self, timeout: float, *, patient: bool = True) -> bool:
        with self._changed:
            failures, self._hurry = self._failures, True
            self._start()
            self._changed.notify_all()
            self._changed.wait_for(
                lambda: not self._running or (not patient and self._failures > failures), timeout
            )
            return not (self._queue or self._sending or self._lost)

    def flush_thread(self, thread_id: str, timeout: float) -> str:
        """Wait for one thread's rows only. The result is why they are not all there, or empty."""

        def sent() -> bool:
            sending = any(parcel.thread_id == thread_id for parcel in self._sending)
            return not (sending or thread_id in self._waiting)

        with self._changed:
            failures = self._failures
            if not sent():
                self._hurry = True
                self._start()
                self._changed.notify_all()
            self._changed.wait_for(lambda: sent() or self._failures > failures, timeout)
            if not sent():
                return self._cause if self._failures else "Its rows are still being sent."
            return "The mirror lost some of its rows: push it." * (thread_id in self._lost)

    def close(self, timeout: float) -> bool:
        deadline = time.monotonic() + timeout
        self.flush(timeout, patient=False)
        if not self._failures and (spare := deadline - time.monotonic()) > 0:
            self.meter.flush(spare)
        self.meter.discard()
        with self._changed:
            self._closed = True
            left = [*self._sending, *(self._pop() for _ in range(len(self._queue)))]
            for thread_id in {parcel.thread_id for parcel in left}:
                self.lose(thread_id, "it had not taken them when the mirror closed")
            self._changed.notify_all()
            return not self._lost

    def _warn(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            log.warning("%s", message)

    def _pop(self) -> Parcel:
        parcel = self._queue.popleft()
        self._bytes -= parcel.size
        self._waiting[parcel.thread_id] -= 1
        if not self._waiting[parcel.thread_id]:
            del self._waiting[parcel.thread_id]
        return parcel

    @property
    def _has_work(self) -> bool:
        return bool(self._queue or self._sending or self._report_due) and not self._closed

    def _start(self) -> None:
        if self._has_work and not self._running:
            try:
                threading.Thread(target=self._serve, name="timetravel-mirror", daemon=True).start()
            except RuntimeError:  # out of threads, or exiting; the next call tries again
                return
            self._running = True

    def _serve(self) -> None:
        delay = _LINGER
        while True:
            with self._changed:
                if self._has_work:
                    self._changed.wait_for(lambda: self._hurry or self._closed, delay)
                if not self._has_work:
                    self._running = self._hurry = False
                    self._changed.notify_all()
                    return
                self._hurry = self._report_due = False
                batch = self._sending = self._sending or self._next_batch()
            try:
                self._send(batch)
            except Exception as error:
                delay = self._failed(error)
            else:
                with self._changed:
                    self._sending, self._failures = [], 0
                    self._warned.discard("down")
                    delay = 0 if self._queue else _LINGER
                    self._changed.notify_all()

    def _failed(self, error: Exception) -> float:
        with self._changed:
            self._failures += 1
            self._report_due = True
            cause = self._cause = str(error) if isinstance(error, PushError) else first_line(error)
            self._warn("down", f"{cause} The mirror keeps trying, and the agent is not affected.")
            self._changed.notify_all()
            longest = min(_LONGEST_DELAY, _FIRST_DELAY * 2.0 ** min(self._failures - 1, 10))
            return random.uniform(longest / 2, longest)

    def _next_batch(self) -> list[Parcel]:
        """A deletion ends its batch, because the server applies it after the rows."""
        batch: list[Parcel] = []
        size = 0
        while self._queue and len(batch) < BATCH_ROWS:
            size += self._queue[0].size
            if batch and (size > BATCH_BYTES or batch[-1].row is None):
                break
            batch.append(self._pop())
        return batch

    def _send(self, batch: list[Parcel]) -> None:
        named = {parcel.thread_id for parcel in batch}
        with self._changed:
            whole, report = named - self._waiting.keys(), self._report()
        try:
            self.endpoint.send(
                [wire.dump(parcel.row, parcel.if_held) for parcel in batch if parcel.row],
                whole=whole,
                deleted=[parcel.thread_id for parcel in batch if parcel.row is None],
                report=report,
            )
        except PushError as error:
            if error.status not in _REJECTED or not named:
                raise
            if len(named) == 1:
                self.lose(named.pop(), str(error).rstrip("."))
            for thread_id in named:  # one thread's bad row must not cost the others theirs
                self._send([parcel for parcel in batch if parcel.thread_id == thread_id])

    def _report(self) -> wire.Record:
        seconds = sorted(self._seconds) or [0]
        p50, p99 = (round(seconds[len(seconds) * rank // 100] * 1000, 3) for rank in (50, 99))
        return {"calls": self._calls, "p50_ms": p50, "p99_ms": p99, "unsent": len(self._lost)}


_everyone: weakref.WeakSet[Shipper] = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    deadline = time.monotonic() + EXIT_SECONDS
    for shipper in list(_everyone):
        shipper.close(max(0, deadline - time.monotonic()))


def _in_child() -> None:
    """What was queued at the fork is the parent's to send."""
    for shipper in _everyone:
        shipper._reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_in_child)
