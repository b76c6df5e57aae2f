"""Celery's beat, in whichever worker holds its lease."""

import datetime as dt
import threading
from collections.abc import Mapping
from typing import Any

from celery import Celery
from celery.beat import ScheduleEntry, Scheduler
from django.db import connection

from timetravel.archive.holding import Hold

from .broker import Sender
from .chores import attempt

# Each task's name, with its queue and the seconds between rounds.
Schedule = Mapping[str, tuple[str, float]]
_PAUSE = 0.25


class _Scheduler(Scheduler):
    """It keeps no file: a new holder starts with a round of everything."""

    producer: Any = None  # Celery's own would wait for a lost broker without end

    def __init__(self, app: Celery, schedule: Schedule) -> None:
        super().__init__(app, max_interval=1, lazy=True)
        self._sender, self._tasks = Sender(app), schedule
        for name, (_, seconds) in schedule.items():
            last = app.now() - dt.timedelta(seconds=seconds)
            self.add(name=name, task=name, schedule=seconds, last_run_at=last)

    def apply_entry(self, entry: ScheduleEntry, producer: Any = None) -> None:
        queue, seconds = self._tasks[task := str(entry.task)]
        self._sender.send(task, queue, expires=max(seconds, 5))


def beat(app: Celery, schedule: Schedule, party: str, stop: threading.Event) -> None:
    hold = Hold("beat", party)

    def schedule_chores() -> None:
        scheduler = _Scheduler(app, schedule)
        while hold.keep() and not stop.wait(min(scheduler.tick(), _PAUSE)):
            pass

    while not stop.is_set():
        attempt(schedule_chores)
        stop.wait(1)
    hold.release()
    connection.close()
