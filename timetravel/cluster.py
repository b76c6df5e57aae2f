"""What a web process and a worker both do, when several processes share the archive."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from django.db import connection

from timetravel.archive.leases import with_lease
from timetravel.celery import WAKE, Sender, make_app
from timetravel.runs import queue
from timetravel.runs.cluster import Presence, end_stuck_transactions
from timetravel.scheduler import catch_up_with_settings, run_task, start_tasks

_TELLING = 0.5


@contextmanager
def member(
    presence: Presence, prepare: Callable[[], object], news: Callable[[], dict[str, Any]] = dict
) -> Iterator[None]:
    """Join the others, and give signs of life. `prepare` runs while no other is starting."""
    over = threading.Event()

    def show_life() -> None:
        presence.tell(**news())
        end_stuck_transactions()  # not left to beat or to a worker, which may be what is stuck

    with with_lease("starting"):
        presence.join()
    (telling,) = start_tasks(over, [(_TELLING, show_life)])
    try:
        with with_lease("starting"):
            prepare()
            catch_up_with_settings()
        yield
    finally:
        over.set()
        telling.join()
        connection.close()
        run_task(presence.leave)


def _wake_workers(sender: Sender) -> None:
    """In a thread of its own, so that no request ever waits for the broker."""
    while queue.work_arrived.wait():
        queue.work_arrived.clear()
        sender.send(WAKE, "runs", expires=5)


@contextmanager
def web(prepare: Callable[[], object]) -> Iterator[None]:
    sender = Sender(make_app())
    with member(Presence("web", url=os.environ["TIMETRAVEL_BASE_URL"]), prepare):
        threading.Thread(target=_wake_workers, args=[sender], daemon=True).start()
        yield
