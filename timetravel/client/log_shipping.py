"""Sending log lines in the background, from a queue of bounded size."""

import json
import logging
import os
import random
import threading
import weakref
from collections import deque

from timetravel.errors import first_line

from .transport import BATCH_BYTES, BATCH_ROWS, Endpoint, PushError

log = logging.getLogger("timetravel.client")

ROUTE = "/api/v1/logs/"
THREAD_NAME = "timetravel-logs"
_LINGER = 0.5
_FIRST_DELAY, _LONGEST_DELAY = 0.5, 30
_LINE_OVERHEAD = 64
# The dashboard will never take this request. Any other failure may pass.
_REJECTED = (400, 413)


def post_lines(endpoint: Endpoint, lines: list[str]) -> int:
    """Returns how many of them the dashboard could not read."""
    body = f'{{"source": {json.dumps(endpoint.source)}, "lines": [{",".join(lines)}]}}'
    return int(endpoint.post("logs", body, expect={"bad"})["bad"])


class LogShipper:
    """Only its own thread waits for the network or logs, and it never logs under the lock."""

    def __init__(self, endpoint: Endpoint, max_bytes: int) -> None:
        self._endpoint, self._max_bytes = endpoint, max_bytes
        self._reset()
        _everyone.add(self)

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
        delay = _LINGER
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
            if getattr(error, "status", 0) not in _REJECTED:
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
        longest = min(_LONGEST_DELAY, _FIRST_DELAY * 2.0 ** min(self._failures - 1, 10))
        return random.uniform(longest / 2, longest)


_everyone: weakref.WeakSet[LogShipper] = weakref.WeakSet()


def _in_child() -> None:
    """What was queued at the fork is the parent's to send."""
    for shipper in _everyone:
        shipper._reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_in_child)
