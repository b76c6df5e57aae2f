"""The jobs that wait for a database thread, and how they become fewer and larger calls."""

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

_GROUP = 50
# How long lingering jobs wait for each next one, and in all.
_LINGER_SECONDS, _LONGEST_LINGER = 0.002, 0.02


@dataclass(frozen=True, slots=True)
class Sharing:
    """A job that `rides` and a waiting one of the same `task` that does not become one job.

    That has the rider's turn and the other's future. The rider's own future ends at once, with the
    other as its result. A job that `lingers` waits a moment for the next, which is about to come.
    One that comes `after` an earlier job fails if that does.
    """

    task: object = None
    rides: bool = False
    lingers: bool = False
    after: Future[Any] | None = None

    @property
    def inherited_error(self) -> BaseException | None:
        return self.after.exception() if self.after and self.after.done() else None


@dataclass(slots=True, eq=False)
class Job:
    """Neighbours with equal `work` and some `items` are done as one call, with all their items."""

    work: Callable[..., Any]
    items: Sequence[Any] | None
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
            if job.sharing.task is not None:
                self._pair(job)
            if idle or not self._lingers():
                self._changed.notify()

    def _pair(self, job: Job) -> None:
        task, rides = job.sharing.task, job.sharing.rides
        for other in islice(reversed(self._jobs), _GROUP):
            if other.sharing.task == task and other.sharing.rides != rides:
                rider, carrier = (job, other) if rides else (other, job)
                break
        else:
            return
        if rider.sharing.inherited_error:
            return
        for each in (rider, carrier):
            if not each.claim():
                self._jobs.remove(each)
                return
        self._jobs.remove(carrier)
        rider.items = [*(rider.items or ()), *(carrier.items or ())]
        rider.sharing = replace(carrier.sharing, task=None, after=rider.sharing.after)
        released, rider.future = rider.future, carrier.future
        released.set_result(carrier.future)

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
            while first.items is not None and self._jobs and len(group) < _GROUP:
                if self._jobs[0].work != first.work:
                    break
                group.append(self._jobs.popleft())
        return [job for job in group if job.claim()]

    def _lingers(self) -> bool:
        room = len(self._jobs) < _GROUP and not self._closing
        return room and all(job.sharing.lingers for job in self._jobs)
