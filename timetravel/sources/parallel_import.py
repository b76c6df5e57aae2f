"""A second process for a large first read, since one Python process can use only one core."""

import mmap
import multiprocessing
import os
import sys
import threading
from collections.abc import Callable, Generator, Sequence
from contextlib import AbstractContextManager, suppress

from django.db import connection, connections

# It copies one group of threads, and gives the numbers of new checkpoints and writes.
Copy = Callable[[Sequence[str]], tuple[int, int]]
# It opens the store in the second process, and is given a function to call between batches.
Opener = Callable[[Callable[..., None]], AbstractContextManager[Copy]]
_WORTH_GROUPS = 4
_NICENESS = 10
_FREE, _TAKEN, _DONE = range(3)


def can_fork(groups: Sequence[Sequence[str]]) -> bool:
    """Whether forking pays and is safe: on Linux, with no other thread or open transaction."""
    if len(groups) < _WORTH_GROUPS or sys.platform != "linux" or threading.active_count() > 1:
        return False
    private = connection.vendor == "sqlite" and connection.is_in_memory_db()  # type: ignore[attr-defined]
    return len(os.sched_getaffinity(0)) > 1 and not (private or connection.in_atomic_block)


class SecondReader:
    """A process that copies groups from the last one backwards, until it meets its parent.

    Nothing depends on it. What it did not finish, for whatever reason, is left to the parent, which
    also reports the faults. If both take one group, the second finds its rows archived.
    """

    def __init__(self, groups: Sequence[Sequence[str]], opened: Opener) -> None:
        self._groups, self._opened, self._parent = groups, opened, os.getpid()
        shared, size = memoryview(mmap.mmap(-1, 3 * 8 * len(groups))).cast("q"), len(groups)
        self._states, self._checkpoints, self._writes = (
            shared[at * size : (at + 1) * size] for at in range(3)
        )

    @property
    def checkpoints(self) -> int:
        return sum(self._checkpoints)

    @property
    def writes(self) -> int:
        return sum(self._writes)

    def rest(self) -> Generator[Sequence[str], None, None]:
        """Start it, and give the groups that are the parent's to copy. Close this when done."""
        connections.close_all()  # a connection must not cross a fork
        process = multiprocessing.get_context("fork").Process(
            target=self._copy_backwards, daemon=True
        )
        try:
            process.start()
        except OSError:  # no memory or process is to be had
            yield from self._groups
            return
        try:
            taken = 0
            while taken < len(self._groups) and self._take(taken):
                yield self._groups[taken]
                taken += 1
            process.join()
        finally:
            process.kill()
            process.join()
        for at in range(taken, len(self._groups)):
            if self._states[at] != _DONE:
                yield self._groups[at]

    def _take(self, at: int) -> bool:
        if free := self._states[at] == _FREE:
            self._states[at] = _TAKEN
        return free

    def _end_if_orphaned(self, *progress: int) -> None:
        if os.getppid() != self._parent:
            sys.exit()

    def _copy_backwards(self) -> None:
        # Pages come first. But on SQLite a slow reader would keep every other writer waiting.
        if connection.vendor == "postgresql":
            with suppress(OSError):
                os.nice(_NICENESS)
        with suppress(BaseException), self._opened(self._end_if_orphaned) as copy:
            for at in reversed(range(len(self._groups))):
                if not self._take(at):
                    break
                self._checkpoints[at], self._writes[at] = copy(self._groups[at])
                self._states[at] = _DONE
        connections.close_all()
