"""The scheduler of periodic work.

Each package lists its tasks in `tasks.py`, as the seconds between rounds and a function to call. A
function must be safe to call from several processes at once.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterable
from functools import wraps
from typing import Any

from django.core.signals import request_finished, request_started
from django.db import InterfaceError, OperationalError, connection

from timetravel.accounts.safeguards import (
    PoliciesMissing,
    remember_policies,
    require_latest_policies,
)
from timetravel.accounts.tokens import revoke_orphans
from timetravel.audit import tasks as audit
from timetravel.errors import first_line
from timetravel.monitoring import tasks as monitoring
from timetravel.reviews import tasks as reviews
from timetravel.runs import tasks as runs
from timetravel.threads import tasks as threads

log = logging.getLogger(__name__)

PeriodicTask = tuple[float, Callable[[], object]]

_PACKAGES = (reviews, monitoring, runs, audit, threads)


class Scheduler:
    """Runs each task in a thread of its own, so that a slow webhook never delays a deadline.

    A task runs when its time is up. While `driven` is true it waits for `wake` instead, so that
    one message from the broker has one worker do the round.
    """

    def __init__(
        self,
        tasks: Iterable[PeriodicTask],
        stop: threading.Event,
        driven: Callable[[], bool] = lambda: False,
    ) -> None:
        self._stop, self._driven = stop, driven
        self._woken: dict[Callable[[], object], threading.Event] = {}
        self._threads = []
        for seconds, function in tasks:
            self._woken[function] = threading.Event()
            thread = threading.Thread(target=self._repeat, args=[seconds, function], daemon=True)
            self._threads.append(thread)

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def wake(self, function: Callable[[], object]) -> None:
        """Have a task run at once, or again after the round that it is in."""
        self._woken[function].set()

    def finish(self) -> None:
        """Set `stop`, and wait for the rounds in progress."""
        self._stop.set()
        for woken in self._woken.values():
            woken.set()
        for thread in self._threads:
            thread.join()

    def _repeat(self, seconds: float, function: Callable[[], object]) -> None:
        woken, pause = self._woken[function], min(seconds, 1)
        while True:
            asked, pause = woken.wait(pause), seconds
            woken.clear()
            if self._stop.is_set():
                break
            if asked or not self._driven():
                with connection.execute_wrapper(GivingWay(min(seconds / 5, _MOST_PATIENCE))):
                    run_task(function)
            if seconds > 1 and connection.vendor == "postgresql":  # it has few to spare
                connection.close()
        connection.close()


def all_tasks() -> list[PeriodicTask]:
    """Those of every package."""
    tasks = [task for package in _PACKAGES for task in package.TASKS]
    return [(seconds, _under_policies(function)) for seconds, function in tasks]


def run_task(function: Callable[[], object]) -> None:
    """Call a function, and log a failure instead of raising it."""
    try:
        function()
    except (OperationalError, InterfaceError) as error:
        log.warning("%s could not use the archive: %s", function.__name__, first_line(error))
        connection.close()
    except Exception:
        log.exception("%s hit a fault, and will be tried again.", function.__name__)
        connection.close()


def catch_up_with_settings() -> None:
    """Bring the archive in line with this process's settings, before any page is served."""
    remember_policies(serving=True)
    revoke_orphans()
    reviews.reroute()
    threads.mask_threads_again(500)


def _under_policies(function: Callable[[], object]) -> Callable[[], None]:
    """Skip a task in a process with older policies, which would unmask or answer by them."""
    warned = False

    @wraps(function)
    def checked() -> None:
        nonlocal warned
        try:
            require_latest_policies()
        except PoliciesMissing as error:
            if not warned:
                log.warning("%s is left to other processes. %s", function.__name__, error)
            warned = True
        else:
            function()

    return checked


# Requests go before periodic work, with which they share one interpreter. A request lets go of it
# at each query, and a busy thread then keeps it for 5 ms.

_MOST_PATIENCE = 2  # seconds
# A page's next request usually follows at once.
_LINGER_SECONDS = 0.02
_LONGEST_REQUEST_SECONDS = 0.5
_busy_until = 0.0


def _started(**signal: Any) -> None:
    global _busy_until
    _busy_until = time.monotonic() + _LONGEST_REQUEST_SECONDS


def _finished(**signal: Any) -> None:
    global _busy_until
    _busy_until = time.monotonic() + _LINGER_SECONDS


def watch_requests() -> None:
    request_started.connect(_started)
    request_finished.connect(_finished)


class GivingWay:
    """Delays a connection's queries while a request is served, by at most `patience` in all."""

    def __init__(self, patience: float) -> None:
        self._patience = patience

    def __call__(self, execute: Callable[..., Any], *arguments: Any) -> Any:
        # Within a transaction, it may hold the very lock that the request is waiting for.
        while self._patience > 0 and not connection.in_atomic_block:
            if (began := time.monotonic()) >= _busy_until:
                break
            time.sleep(_LINGER_SECONDS)
            self._patience -= time.monotonic() - began
        return execute(*arguments)
