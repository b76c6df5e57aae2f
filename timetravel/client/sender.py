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
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from timetravel.errors import first_line
from timetravel.formats import measures, wire
from timetravel.formats.measures import Readings, Tally
from timetravel.formats.rows import Row
from timetravel.runner.savers.meter import Meter

from .http import BATCH_BYTES, BATCH_ROWS, Dashboard, PushError

log = logging.getLogger("timetravel.client")

# MERGED: A meter that hands its readings on now and then, away from the calls that it times.

INTERVAL = 10.0
_EXIT_SECONDS = 2


class Reporter(Meter):
    """Readings that cannot be sent wait for the next time. They take no more room by waiting."""

    def __init__(self, send: Callable[[Readings], object]) -> None:
        self._send = send
        self._reset()
        _reporting_everyone.add(self)

    def _reset(self) -> None:
        super().__init__()
        self._timer: threading.Timer | None = None
        self._sending = threading.Lock()

    def note(self, name: str, began: float) -> None:
        super().note(name, began)
        if self._timer is None:
            self._arm()

    def _arm(self) -> None:
        with self._lock, suppress(RuntimeError):  # out of threads, or exiting
            if self._timer is None:
                timer = threading.Timer(INTERVAL, self._report)
                timer.name, timer.daemon = "timetravel-meter", True
                timer.start()
                self._timer = timer

    def _disarm(self) -> None:
        with self._lock:
            if self._timer:
                self._timer.cancel()
            self._timer = None

    def _report(self) -> None:
        if not self.flush():
            self._arm()

    def flush(self, timeout: float = -1) -> bool:
        """It never raises, since a figure must not cost an agent anything."""
        self._disarm()
        if not self._sending.acquire(timeout=timeout):
            return False
        taken = self.take()
        try:
            if taken:
                self._send(taken)
        except Exception as error:
            log.debug("Health figures could not be sent: %s", first_line(error))
            with self._lock:
                for name, tally in taken.items():
                    self._readings.setdefault(name, Tally()).add(tally)
            return False
        finally:
            self._sending.release()
        return True

    def discard(self) -> None:
        self._disarm()
        self.take()


_reporting_everyone: weakref.WeakSet[Reporter] = weakref.WeakSet()


@atexit.register
def _flush_all() -> None:
    for reporter in list(_reporting_everyone):
        reporter.flush(_EXIT_SECONDS)


def _reporting_in_child() -> None:
    """What was measured before the fork is the parent's to report."""
    for reporter in _reporting_everyone:
        reporter._reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reporting_in_child)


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


def _send_measures(endpoint: Dashboard, readings: measures.Readings) -> None:
    """By a route of their own, so that an older dashboard refuses these and nothing else."""
    body = json.dumps({"source": endpoint.source, "measures": measures.dump(readings)})
    try:
        replace(endpoint, timeout=_MEASURES_SECONDS).post("health/measures", body, expect={"calls"})
    except PushError as error:
        if not 400 <= error.status < 500:
            raise


class Shipper:
    """Its thread lives while there is something to send. No caller waits for the network."""

    def __init__(self, endpoint: Dashboard, max_bytes: int) -> None:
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


# MERGED: Sending log lines in the background, from a queue of bounded size.

ROUTE = "/api/v1/logs/"
THREAD_NAME = "timetravel-logs"
_LOG_SHIPPING_LINGER = 0.5
_LOG_SHIPPING_FIRST_DELAY, _LOG_SHIPPING_LONGEST_DELAY = 0.5, 30
_LINE_OVERHEAD = 64
# The dashboard will never take this request. Any other failure may pass.
_LOG_SHIPPING_REJECTED = (400, 413)


def post_lines(endpoint: Dashboard, lines: list[str]) -> int:
    """Returns how many of them the dashboard could not read."""
    body = f'{{"source": {json.dumps(endpoint.source)}, "lines": [{",".join(lines)}]}}'
    return int(endpoint.post("logs", body, expect={"bad"})["bad"])


class LogShipper:
    """Only its own thread waits for the network or logs, and it never logs under the lock."""

    def __init__(self, endpoint: Dashboard, max_bytes: int) -> None:
        self._endpoint, self._max_bytes = endpoint, max_bytes
        self._reset()
        _log_shipping_everyone.add(self)

    def _reset(self) -> None:
        self._changed = threading.Condition()
        self._queue: deque[str] = deque()
        self._sending: list[str] = []
        self._bytes = self._failures = self.dropped = 0
        self._running = self._hurry = self._told_of_drops = False

    def ship(self, line: str | None) -> None:
        """None stands for a record that could not be written as a line."""
        with self._changed:
            if line is None or len(line) + _LINE_OVERHEAD > self._max_bytes:
                self.dropped += 1
                return
            self._queue.append(line)
            self._bytes += len(line) + _LINE_OVERHEAD
            while self._bytes > self._max_bytes:
                self._pop()
                self.dropped += 1
            self._start()

    def flush(self, timeout: float) -> bool:
        """Waits until all is sent, an attempt fails, or the time is up."""
        with self._changed:
            self._start()
            failures, self._hurry = self._failures, self._running
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._running or self._failures > failures, timeout)
            return not (self._queue or self._sending)

    def unsent(self) -> int:
        with self._changed:
            return len(self._queue) + len(self._sending)

    def _pop(self) -> str:
        line = self._queue.popleft()
        self._bytes -= len(line) + _LINE_OVERHEAD
        return line

    def _start(self) -> None:
        if (self._queue or self._sending) and not self._running:
            try:
                threading.Thread(target=self._serve, name=THREAD_NAME, daemon=True).start()
            except RuntimeError:  # out of threads, or exiting; the next call tries again
                return
            self._running = True

    def _serve(self) -> None:
        delay = _LOG_SHIPPING_LINGER
        while True:
            with self._changed:
                if not (self._queue or self._sending):
                    self._running = self._hurry = False
                    self._changed.notify_all()
                    return
                self._changed.wait_for(lambda: self._hurry, delay)
                self._hurry = False
                self._sending = self._sending or self._next_batch()
            delay = self._attempt()

    def _next_batch(self) -> list[str]:
        batch, size = list[str](), 0
        while self._queue and len(batch) < BATCH_ROWS and size < BATCH_BYTES:
            batch.append(self._pop())
            size += len(batch[-1])
        return batch

    def _attempt(self) -> float:
        """Returns how long to wait before the next."""
        why = "the buffer was full, or a record could not be read"
        try:
            refused = post_lines(self._endpoint, self._sending)
        except Exception as error:
            why = str(error) if isinstance(error, PushError) else first_line(error)
            if getattr(error, "status", 0) not in _LOG_SHIPPING_REJECTED:
                return self._failed(why)
            refused = len(self._sending)
        if (self.dropped or refused) and not self._told_of_drops:
            self._told_of_drops = True
            log.warning("Some log lines were dropped: %s. See `dropped`.", why.rstrip("."))
        with self._changed:
            self._sending, self._failures = [], 0
            self.dropped += refused
            return 0

    def _failed(self, why: str) -> float:
        if not self._failures:
            log.warning("%s The log handler keeps trying, and the agent is not affected.", why)
        with self._changed:
            self._failures += 1
            self._changed.notify_all()
        longest = min(
            _LOG_SHIPPING_LONGEST_DELAY,
            _LOG_SHIPPING_FIRST_DELAY * 2.0 ** min(self._failures - 1, 10),
        )
        return random.uniform(longest / 2, longest)


_log_shipping_everyone: weakref.WeakSet[LogShipper] = weakref.WeakSet()


def _log_shipping_in_child() -> None:
    """What was queued at the fork is the parent's to send."""
    for shipper in _log_shipping_everyone:
        shipper._reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_log_shipping_in_child)
