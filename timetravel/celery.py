"""The Celery app, its publisher and its beat. A message is only a name, and any may be lost."""

import datetime as dt
import logging
import ssl
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from celery import Celery
from celery.beat import ScheduleEntry, Scheduler
from celery.concurrency.thread import TaskPool
from django.db import connection
from kombu import Connection

from timetravel.archive.leases import LeaseLock
from timetravel.errors import Invalid
from timetravel.runs.cluster import broker_url
from timetravel.scheduler import run_task

log = logging.getLogger(__name__)
WAKE = "timetravel.wake"
# Redis drops no message when it expires, so a queue that nobody reads is not added to.
MOST_WAITING = 100
_TIMEOUT = 2
_RETRY_INTERVAL = 2
_BEAT_PAUSE = 0.25

# Each task's name, with its queue and the seconds between rounds.
Schedule = Mapping[str, tuple[str, float]]


def queue_name(queue: str) -> str:
    return f"timetravel.{queue}"


class _App(Celery):
    """An app that ignores the CELERY_* variables, which are the application's."""

    def connection_for_read(self, url: str | None = None, **options: Any) -> Connection:
        return super().connection_for_read(broker_url(), **options)

    def connection_for_write(self, url: str | None = None, **options: Any) -> Connection:
        return super().connection_for_write(broker_url(), **options)


class Pool(TaskPool):
    """A thread pool that looks tasks up in our app, so that the default app stays the host's."""

    def on_apply(self, target: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        def within_app(*given: Any, **named: Any) -> Any:
            self.app.set_current()
            return target(*given, **named)

        return super().on_apply(within_app, *arguments, **options)


def make_app() -> Celery:
    try:
        Connection(broker_url())  # only parses it
    except (TypeError, ValueError):
        raise Invalid(
            "TIMETRAVEL_BROKER_URL has an option after its ? that Celery does not take. Give the "
            "password and the database as in redis://:PASSWORD@HOST:6379/0."
        ) from None
    app = _App("timetravel", loader="app", backend="disabled", fixups=[], set_as_current=False)
    checked = {"ssl_cert_reqs": ssl.CERT_REQUIRED, "ssl_check_hostname": True}
    app.conf.update(
        broker_url=broker_url(),
        broker_use_ssl=checked if broker_url().startswith("rediss:") else None,
        broker_connection_retry_on_startup=True,
        broker_connection_max_retries=None,
        broker_channel_error_retry=True,
        broker_transport_options={
            "global_keyprefix": "timetravel:",
            "socket_timeout": _TIMEOUT,
            "socket_connect_timeout": _TIMEOUT,
            "socket_keepalive": True,
        },
        accept_content=["json"],
        task_serializer="json",
        task_ignore_result=True,
        task_publish_retry=False,
        result_expires=None,
        worker_enable_remote_control=False,
        worker_prefetch_multiplier=0,  # a task only wakes a thread
    )
    return app


class Publisher:
    """Sends messages to the broker, for one thread that can afford to wait for a timeout."""

    def __init__(self, app: Celery) -> None:
        self._app = app
        self._connection: Connection | None = None
        self._retry_at = 0.0

    def send(self, task: str, queue: str, expires: float) -> None:
        if time.monotonic() < self._retry_at:
            return
        try:
            self._send(task, queue_name(queue), expires)
        except Exception as error:
            if not self._retry_at:  # an error's text might hold the URL's password
                log.warning(
                    "The broker takes no messages (%s). Work goes on without it.",
                    type(error).__name__,
                )
            self._retry_at = time.monotonic() + _RETRY_INTERVAL
            if self._connection:
                with suppress(Exception):
                    self._connection.collect()
            self._connection = None
        else:
            self._retry_at = 0.0

    def _send(self, task: str, queue: str, expires: float) -> None:
        if self._connection is None:
            self._connection = self._app.connection_for_write()
            self._connection.ensure_connection(max_retries=0)
        channel: Any = self._connection.default_channel
        if channel.queue_declare(queue).message_count < MOST_WAITING:
            self._app.send_task(
                task, queue=queue, expires=expires, connection=self._connection, ignore_result=True
            )


def beat(app: Celery, schedule: Schedule, party: str, stop: threading.Event) -> None:
    """Publish the schedule's messages, for as long as this worker has the lease on that."""
    lease = LeaseLock("beat", party)

    def publish_tasks() -> None:
        scheduler = _Beat(app, schedule)
        while lease.keep() and not stop.wait(min(scheduler.tick(), _BEAT_PAUSE)):
            pass

    while not stop.is_set():
        run_task(publish_tasks)
        stop.wait(1)
    lease.release()
    connection.close()


class _Beat(Scheduler):
    """Celery's scheduler without its file: it starts with a round of everything."""

    producer: Any = None  # Celery's own would wait for a lost broker without end

    def __init__(self, app: Celery, schedule: Schedule) -> None:
        super().__init__(app, max_interval=1, lazy=True)
        self._publisher, self._tasks = Publisher(app), schedule
        for name, (_, seconds) in schedule.items():
            last = app.now() - dt.timedelta(seconds=seconds)
            self.add(name=name, task=name, schedule=seconds, last_run_at=last)

    def apply_entry(self, entry: ScheduleEntry, producer: Any = None) -> None:
        queue, seconds = self._tasks[task := str(entry.task)]
        self._publisher.send(task, queue, expires=max(seconds, 5))
