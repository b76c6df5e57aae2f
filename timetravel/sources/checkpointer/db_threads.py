"""Long-lived database threads.

LangGraph calls a saver from short-lived threads, each of which would get a connection of its own
from Django, and from callers that may be inside a transaction.
"""

import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from django.db import Error, InterfaceError, OperationalError, connections

_POSTGRES_THREADS = 4
_RECONNECT_DELAYS = (0, 0.2, 1, 3)
_GROUP = 50


@dataclass(slots=True)
class _Job:
    """One call to make on a database thread. Its future ends only after the call has."""

    work: Callable[..., Any]
    items: Sequence[Any] | None
    future: Future[Any] = field(default_factory=Future)


class _Backlog:
    """The jobs that wait. Neighbours with equal `work` and some `items` become one call."""

    def __init__(self) -> None:
        self._jobs: deque[_Job] = deque()
        self._changed = threading.Condition()
        self._closing = False

    def add(self, job: _Job) -> None:
        with self._changed:
            self._jobs.append(job)
            self._changed.notify()

    def close(self) -> None:
        with self._changed:
            self._closing = True
            self._changed.notify()

    def take(self) -> list[_Job] | None:
        """Wait for the next jobs that can be one call. None once it is closed and empty."""
        with self._changed:
            self._changed.wait_for(lambda: self._jobs or self._closing)
            if not self._jobs:
                return None
            group = [first := self._jobs.popleft()]
            while first.items is not None and self._jobs and len(group) < _GROUP:
                if self._jobs[0].work != first.work:
                    break
                group.append(self._jobs.popleft())
        return [job for job in group if job.future.set_running_or_notify_cancel()]


class _DatabaseThread:
    """One thread and its connection. Jobs run in the order in which they came."""

    def __init__(self) -> None:
        self.backlog = _Backlog()
        self._busy = threading.Lock()
        self._connection: Any = None
        self.thread = threading.Thread(target=self._serve, name="timetravel-archive", daemon=True)
        self.thread.start()

    def suspend(self) -> None:
        """Disconnect before a fork, since SQLite's locks would be wrong in the child."""
        self._busy.acquire()
        self._disconnect()

    def resume(self) -> None:
        self._busy.release()

    def _disconnect(self) -> None:
        if self._connection is not None:
            with suppress(Error):
                self._connection.close()

    def _serve(self) -> None:
        while self._serve_next():
            pass
        with self._busy:
            self._disconnect()

    def _serve_next(self) -> bool:
        """Run the next jobs, in a method of its own, so that none is kept while it waits."""
        if group := self.backlog.take():
            with self._busy:
                self._finish(group)
        return group is not None

    def _finish(self, group: list[_Job]) -> None:
        first = group[0]
        items = [item for job in group for item in job.items or ()]
        try:
            result = self._call(first.work, *([] if first.items is None else [items]))
        except BaseException as error:
            if len(group) == 1:
                first.future.set_exception(error)
                return
            for job in group:  # one caller's bad row must not fail the others
                self._finish([job])
        else:
            for job in group:
                job.future.set_result(result)

    def _call(self, work: Callable[..., Any], *arguments: Any) -> Any:
        """Run jobs, and again on a new connection if theirs dropped. Every job can be repeated."""
        if self._connection is None:
            self._connection = connections["default"]
            self._connection.inc_thread_sharing()
        connection, delays = self._connection, list(_RECONNECT_DELAYS)
        while True:
            used = None
            try:
                connection.ensure_connection()
                used = connection.connection
                if connection.vendor == "sqlite":
                    # Whatever a project sets: a deferred writer fails where it should wait.
                    connection.transaction_mode = "IMMEDIATE"
                return work(*arguments)
            except (OperationalError, InterfaceError):
                # Django reconnects by itself on leaving a broken transaction.
                kept = used is not None and connection.connection is used
                if not delays or (kept and connection.is_usable()):
                    raise
                self._disconnect()
                time.sleep(delays.pop(0))


class DatabaseThreads:
    """A pool in which a LangGraph thread always takes the same one. SQLite gets only one."""

    def __init__(self) -> None:
        sqlite = "sqlite" in connections.settings["default"]["ENGINE"]
        self._count = 1 if sqlite else _POSTGRES_THREADS
        self.open: dict[int, _DatabaseThread] = {}
        weakref.finalize(self, _close, self.open)
        with _lock:
            _everyone.add(self)

    def submit(
        self, thread_id: str, work: Callable[..., Any], items: Sequence[Any] | None = None
    ) -> Future[Any]:
        job, number = _Job(work, items), hash(thread_id) % self._count
        with _lock:
            if number not in self.open:
                self.open[number] = _DatabaseThread()
            self.open[number].backlog.add(job)
        return job.future

    def close(self) -> None:
        """Finish what is queued and disconnect. A later job connects again."""
        with _lock:
            closing = _close(self.open)
        for db_thread in closing:
            db_thread.thread.join()


def _close(db_threads: dict[int, _DatabaseThread]) -> list[_DatabaseThread]:
    closing = [db_threads.pop(number) for number in list(db_threads)]
    for db_thread in closing:
        db_thread.backlog.close()
    return closing


_lock = threading.Lock()
_everyone: weakref.WeakSet[DatabaseThreads] = weakref.WeakSet()
_suspended: list[_DatabaseThread] = []


def _before_fork() -> None:
    _lock.acquire()
    _suspended[:] = [db_thread for pool in _everyone for db_thread in pool.open.values()]
    for db_thread in _suspended:
        db_thread.suspend()


def _in_parent() -> None:
    while _suspended:
        _suspended.pop().resume()
    _lock.release()


def _in_child() -> None:
    _suspended.clear()
    for pool in _everyone:
        pool.open.clear()
    _lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
