"""The calls that wait for a database thread, and which of them share a commit.

LangGraph saves a checkpoint only after the one before it, and by default does not wait for either.
A graph with quick nodes therefore runs ahead, and its checkpoints would be committed one by one.
But once a task that started from a checkpoint has results, nothing can be waiting for that
checkpoint to be durable. So it rides with those results: their call lasts until both are
committed, and fails if either does.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

_GROUP = 50
# How long lingering jobs wait for each next one, and in all.
_LINGER_SECONDS, _LONGEST_LINGER = 0.002, 0.02


@dataclass(frozen=True, slots=True)
class Sharing:
    """A job that `rides` joins a waiting one of the same `place` that does not.

    Its own future then ends at once, with that job's future as its result.
    A job that `lingers` is about to be followed by another, and waits a moment for it.
    """

    place: object = None
    rides: bool = False
    lingers: bool = False


@dataclass(frozen=True, slots=True, eq=False)
class Job:
    """Neighbours with equal `work` and some `parts` are done as one call, with all their items."""

    work: Callable[..., Any]
    parts: list[Sequence[Any]]
    sharing: Sharing
    future: Future[Any] = field(default_factory=Future)

    def claim(self) -> bool:
        """From now on it cannot be cancelled. False if it has been."""
        return self.future.running() or self.future.set_running_or_notify_cancel()


class Backlog:
    def __init__(self) -> None:
        self._jobs: deque[Job] = deque()
        self._changed = threading.Condition()
        self._closing = False
        self._last_came = 0.0

    def add(self, job: Job) -> None:
        with self._changed:
            idle, self._last_came = not self._jobs, time.monotonic()
            self._jobs.append(job)
            if job.sharing.place is not None:
                self._pair(job)
            if idle or not self._lingers():
                self._changed.notify()

    def _pair(self, job: Job) -> None:
        place, rides = job.sharing.place, job.sharing.rides
        for other in islice(reversed(self._jobs), _GROUP):
            if other.sharing.place == place and other.sharing.rides != rides:
                rider, carrier = (job, other) if rides else (other, job)
                break
        else:
            return
        if not carrier.claim():
            self._jobs.remove(carrier)
            return
        self._jobs.remove(rider)
        if rider.claim():
            carrier.parts[:0] = rider.parts
            rider.future.set_result(carrier.future)

    def close(self) -> None:
        with self._changed:
            self._closing = True
            self._changed.notify()

    def take(self) -> list[Job] | None:
        """Wait for the next jobs that can be one call. None once it is closed and empty."""
        with self._changed:
            self._changed.wait_for(lambda: self._jobs or self._closing)
            if not self._jobs:
                return None
            began = time.monotonic()
            while self._lingers():
                end = min(max(began, self._last_came) + _LINGER_SECONDS, began + _LONGEST_LINGER)
                if (left := end - time.monotonic()) <= 0:
                    break
                self._changed.wait(left)
            group = [first := self._jobs.popleft()]
            while first.parts and self._jobs and len(group) < _GROUP:
                if self._jobs[0].work != first.work:
                    break
                group.append(self._jobs.popleft())
        return [job for job in group if job.claim()]

    def _lingers(self) -> bool:
        room = len(self._jobs) < _GROUP and not self._closing
        return room and all(job.sharing.lingers for job in self._jobs)
