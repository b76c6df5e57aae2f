"""Periodic work. Each package lists its own, as seconds between rounds and a function to call.

A function must be safe to call from several processes at once.
"""

import logging
import threading
from collections.abc import Callable, Iterable
from functools import wraps

from django.db import InterfaceError, OperationalError, connection

from timetravel.access.policies import PoliciesMissing, remember_policies, require_latest_policies
from timetravel.access.tokens import revoke_orphans
from timetravel.delivery import chores as delivery
from timetravel.errors import first_line
from timetravel.evidence import chores as evidence
from timetravel.handover import chores as handover
from timetravel.health import chores as health
from timetravel.insights import chores as insights
from timetravel.operations import chores as operations
from timetravel.retention import chores as retention
from timetravel.reviews import chores as reviews

from .precedence import GivingWay

log = logging.getLogger(__name__)
_PACKAGES = (reviews, delivery, handover, operations, evidence, retention, insights, health)
_MOST_PATIENCE = 2  # seconds

Chore = tuple[float, Callable[[], object]]


def catch_up_with_settings() -> None:
    """At a start, before any page is served."""
    remember_policies(serving=True)
    revoke_orphans()
    reviews.reroute()
    insights.mask_threads_again(500)


def all_chores() -> list[Chore]:
    chores = [chore for package in _PACKAGES for chore in package.CHORES]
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


def start_chores(
    stop: threading.Event, chores: Iterable[Chore] | None = None
) -> list[threading.Thread]:
    """A thread each, so that a slow webhook never delays a deadline."""
    threads = [
        threading.Thread(target=_repeat, args=[*chore, stop], daemon=True)
        for chore in (all_chores() if chores is None else chores)
    ]
    for thread in threads:
        thread.start()
    return threads


def attempt(chore: Callable[[], object]) -> None:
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
            attempt(chore)
    connection.close()
