"""Periodic work. Each package lists its own, as seconds between rounds and a function to call.

A function must be safe to call from several processes at once.
"""

import logging
import threading
from collections.abc import Callable

from django.db import connection

from timetravel.delivery import chores as delivery
from timetravel.evidence import chores as evidence
from timetravel.handover import chores as handover
from timetravel.health import chores as health
from timetravel.insights import chores as insights
from timetravel.operations import chores as operations
from timetravel.retention import chores as retention
from timetravel.reviews import chores as reviews
from timetravel.suites import chores as suites

log = logging.getLogger(__name__)
_PACKAGES = (reviews, delivery, handover, operations, suites, evidence, retention, insights, health)


def start_chores(stop: threading.Event) -> list[threading.Thread]:
    """A thread each, so that a slow webhook never delays a deadline."""
    threads = [
        threading.Thread(target=_repeat, args=[*chore, stop], daemon=True)
        for package in _PACKAGES
        for chore in package.CHORES
    ]
    for thread in threads:
        thread.start()
    return threads


def _repeat(interval: float, chore: Callable[[], object], stop: threading.Event) -> None:
    pause = min(interval, 1)
    while not stop.wait(pause):
        pause = interval
        try:
            chore()
        except Exception:
            log.exception("%s hit a fault, and will be tried again.", chore.__name__)
            connection.close()
    connection.close()
