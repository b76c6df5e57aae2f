"""Periodic work. Each package lists its own, as seconds between rounds and a function to call.

A function must be safe to call from several processes at once.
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
from timetravel.audit.retention import tasks as retention
from timetravel.errors import first_line
from timetravel.monitoring.health import tasks as health
from timetravel.monitoring.notifications import tasks as notifications
from timetravel.reviews import tasks as reviews
from timetravel.runs import tasks as runs
from timetravel.threads import tasks as threads

log = logging.getLogger(__name__)

# MERGED: Letting requests go before periodic work, with which they share one interpreter.
#
# A request lets go of the interpreter at each query, and a busy thread then keeps it for 5 ms.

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
    """A wrapper for a connection's queries. In all, it waits no longer than `patience` seconds."""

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


_PACKAGES = (reviews, notifications, runs, audit, retention, threads, health)
_MOST_PATIENCE = 2  # seconds

Task = tuple[float, Callable[[], object]]


def catch_up_with_settings() -> None:
    """At a start, before any page is served."""
    remember_policies(serving=True)
    revoke_orphans()
    reviews.reroute()
    threads.mask_threads_again(500)


def all_tasks() -> list[Task]:
    chores = [chore for package in _PACKAGES for chore in package.TASKS]
    return [(seconds, _under_policies(chore)) for seconds, chore in chores]


def _under_policies(chore: Callable[[], object]) -> Callable[[], None]:
    """A process with older policies would take masks off, or give a default answer by them."""
    warned = False

    @wraps(chore)
    def checked() -> None:
        nonlocal warned
        try:
            require_latest_policies()
        except PoliciesMissing as error:
            if not warned:
                log.warning("%s is left to other processes. %s", chore.__name__, error)
            warned = True
        else:
            chore()

    return checked


def start_tasks(
    stop: threading.Event, chores: Iterable[Task] | None = None
) -> list[threading.Thread]:
    """A thread each, so that a slow webhook never delays a deadline."""
    threads = [
        threading.Thread(target=_repeat, args=[*chore, stop], daemon=True)
        for chore in (all_tasks() if chores is None else chores)
    ]
    for thread in threads:
        thread.start()
    return threads


def run_task(chore: Callable[[], object]) -> None:
    try:
        chore()
    except (OperationalError, InterfaceError) as error:
        log.warning("%s could not use the archive: %s", chore.__name__, first_line(error))
        connection.close()
    except Exception:
        log.exception("%s hit a fault, and will be tried again.", chore.__name__)
        connection.close()


def _repeat(interval: float, chore: Callable[[], object], stop: threading.Event) -> None:
    pause = min(interval, 1)
    while not stop.wait(pause):
        pause = interval
        with connection.execute_wrapper(GivingWay(min(interval / 5, _MOST_PATIENCE))):
            run_task(chore)
    connection.close()
