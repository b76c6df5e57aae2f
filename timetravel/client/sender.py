"""The background sender behind mirror rows, log lines and health readings."""

import atexit
import os
import random
import threading
import time
import weakref
from collections import deque
from typing import Any, Generic, TypeVar

from timetravel.errors import TimetravelError, first_line

T = TypeVar("T")

# What a client puts into one request, well below what the server takes.
BATCH_ROWS = 500
BATCH_BYTES = 4 * 2**20
# The dashboard will never take a request that got one of these. Any other failure may pass.
REJECTED = (400, 413)
EXIT_SECONDS = 5
_FIRST_DELAY, _LONGEST_DELAY = 0.5, 30


class Sender(Generic[T]):
    """A queue of bounded size that a thread sends in batches, so that no caller waits.

    The thread lives while there is something to send. A batch that fails is tried again, ever less
    often, and once the queue is full its oldest items go. `_changed` guards all state.
    """

    thread_name: str
    linger: float  # seconds for which items gather before a batch goes
    exit_order = 0  # senders with a higher one finish later, when the process exits

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._reset()
        _senders.add(self)

    def flush(self, timeout: float | None = None, *, patient: bool = False) -> bool:
        """Send at once, and wait. True if nothing is left. Unless `patient`, a failure ends it."""
        with self._changed:
            failures = self._failures
            self._hurry_up()
            self._changed.wait_for(
                lambda: not self._running or (not patient and self._failures > failures), timeout
            )
            return not (self._queue or self._sending)

    # For subclasses to define

    def _send(self, batch: list[T]) -> None:
        """Deliver a batch, or raise to have it tried again. Called without the lock."""
        raise NotImplementedError

    def _size(self, item: T) -> int:
        """The bytes that an item counts for."""
        raise NotImplementedError

    def _on_overflow(self, item: T) -> None:
        """An item was pushed out of the full queue. Called under the lock."""

    def _on_outage(self, cause: str) -> None:
        """A batch failed, and the one before did not. Called without the lock."""

    def _on_exit(self, timeout: float) -> None:
        """The process is exiting."""

    # For subclasses to use or extend

    def _reset(self) -> None:
        """Start empty. So does a forked child, since what was queued is the parent's to send."""
        self._changed = threading.Condition()
        self._queue: deque[T] = deque()
        self._sending: list[T] = []
        self._bytes = self._failures = 0
        self._running = self._hurry = self._closed = False
        self._cause = ""  # of the last failure

    def _push(self, item: T) -> None:
        self._queue.append(item)
        self._bytes += self._size(item)
        while self._bytes > self._max_bytes:
            self._on_overflow(self._pop())
        self._start()

    def _pop(self) -> T:
        item = self._queue.popleft()
        self._bytes -= self._size(item)
        return item

    def _has_work(self) -> bool:
        return bool(self._queue or self._sending)

    def _ends_batch(self, item: T) -> bool:
        return False

    def _next_batch(self) -> list[T]:
        batch: list[T] = []
        size = 0
        while self._queue and len(batch) < BATCH_ROWS:
            size += self._size(self._queue[0])
            if batch and (size > BATCH_BYTES or self._ends_batch(batch[-1])):
                break
            batch.append(self._pop())
        return batch

    def _start(self) -> None:
        if not (self._running or self._closed) and self._has_work():
            try:
                threading.Thread(target=self._serve, name=self.thread_name, daemon=True).start()
            except RuntimeError:  # out of threads, or exiting; the next call tries again
                return
            self._running = True

    def _hurry_up(self) -> None:
        self._start()
        self._hurry = self._running
        self._changed.notify_all()

    def _serve(self) -> None:
        delay = self.linger
        while True:
            with self._changed:
                if self._has_work():
                    self._changed.wait_for(lambda: self._hurry or self._closed, delay)
                if self._closed or not self._has_work():
                    self._running = self._hurry = False
                    self._changed.notify_all()
                    return
                hurried, self._hurry = self._hurry, False
                batch = self._sending = self._sending or self._next_batch()
            try:
                self._send(batch)
            except Exception as error:
                delay = max(self.linger, self._back_off(error))
            else:
                with self._changed:
                    self._sending, self._failures = [], 0
                    delay = 0 if self._queue or hurried else self.linger
                    self._changed.notify_all()

    def _back_off(self, error: Exception) -> float:
        cause = str(error) if isinstance(error, TimetravelError) else first_line(error)
        if not self._failures:
            self._on_outage(cause)
        with self._changed:
            self._failures, self._cause = self._failures + 1, cause
            self._changed.notify_all()
        longest = min(_LONGEST_DELAY, _FIRST_DELAY * 2.0 ** min(self._failures - 1, 10))
        return random.uniform(longest / 2, longest)


_senders: weakref.WeakSet[Sender[Any]] = weakref.WeakSet()


@atexit.register
def _finish_all() -> None:
    deadline = time.monotonic() + EXIT_SECONDS
    for sender in sorted(_senders, key=lambda sender: sender.exit_order):
        sender._on_exit(max(0, deadline - time.monotonic()))


def _reset_all() -> None:
    for sender in _senders:
        sender._reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_all)
