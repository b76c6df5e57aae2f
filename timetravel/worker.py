"""A Celery worker, with the executor, the sources' watchers and beat in threads beside it."""

import datetime as dt
import logging
import os
import signal
import threading
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from celery import Celery
from celery.beat import ScheduleEntry, Scheduler
from celery.worker import state
from django.db import connection

from timetravel import conf
from timetravel.archive.leases import LeaseLock
from timetravel.celery import WAKE, Pool, Sender, make_app, queue_name
from timetravel.cluster import member
from timetravel.experiments.suites.runs import serve_suites
from timetravel.runner.protocol.jobs import GraphSpec
from timetravel.runs import cluster, queue
from timetravel.runs.graphs import registry
from timetravel.runs.workers import Executor
from timetravel.scheduler import all_tasks, run_task
from timetravel.sources.watcher import help_reading, share_sources

log = logging.getLogger(__name__)

# MERGED: Celery's beat, in whichever worker holds its lease.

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
    hold = LeaseLock("beat", party)

    def schedule_chores() -> None:
        scheduler = _Scheduler(app, schedule)
        while hold.keep() and not stop.wait(min(scheduler.tick(), _PAUSE)):
            pass

    while not stop.is_set():
        run_task(schedule_chores)
        stop.wait(1)
    hold.release()
    connection.close()


class _Task:
    """A chore with a thread of its own, which a message wakes. So none keeps another waiting."""

    def __init__(self, queue: str, seconds: float, chore: Callable[[], object]) -> None:
        self.queue, self.seconds, self.chore = queue, seconds, chore
        self.name = f"{chore.__module__}.{chore.__name__}"
        self.called = threading.Event()

    def serve(self, stop: threading.Event, hears_broker: Callable[[], bool]) -> None:
        """Deadlines must pass and notifications go out while the broker is away, too."""
        while True:
            called = self.called.wait(self.seconds)
            self.called.clear()
            if stop.is_set():
                break
            if called or not hears_broker():
                run_task(self.chore)
            if self.seconds > 1:
                connection.close()
        connection.close()


class Worker:
    def __init__(self, specs: Sequence[GraphSpec], queues: Collection[str]) -> None:
        self.queues, self.app, self.stop = queues, make_app(), threading.Event()
        self.executor = Executor(specs, shared=True) if "runs" in queues else None
        graphs = [spec.name for spec in specs] if self.executor else []
        self.presence = cluster.Presence("worker", queues=list(queues), graphs=graphs)
        self._heard = time.monotonic()
        self._given_url = os.environ.get("TIMETRAVEL_BASE_URL")
        self.tasks = [
            _Task("runs", 10, registry.follow_workers),
            _Task("ingest", 1, self.read_shares),
            _Task("chores", 3600, cluster.forget_the_gone),
            *(_Task("chores", *chore) for chore in all_tasks()),
        ]

    def read_shares(self) -> None:
        help_reading(self.stop, self.presence.name)

    def find_address(self) -> None:
        """Links in notifications lead to a web process, unless an address is configured."""
        if not self._given_url and (urls := [p.url for p in cluster.processes() if p.url]):
            os.environ["TIMETRAVEL_BASE_URL"] = urls[-1]

    def hears_broker(self) -> bool:
        return time.monotonic() - self._heard < conf.current().lease

    def run(self, prepare: Callable[[], object], ready: Callable[[], None]) -> None:
        """Returns after Ctrl+C or SIGTERM, once runs and chores in progress have ended."""
        with member(self.presence, prepare, self._news), ExitStack() as ending:
            for number in (signal.SIGTERM, signal.SIGINT):
                signal.signal(number, self._on_signal)
            self.find_address()
            if self.executor:
                self.executor.start()
            consumer = self._start_celery()
            ending.callback(self._end, self._start_threads(), consumer)
            while self.executor and not (self.executor.published.wait(0.1) or self.stop.is_set()):
                pass
            if not self.stop.is_set():
                ready()
            connection.close()
            while not self.stop.is_set():
                time.sleep(0.1)  # a signal's handler may not set an event that its thread awaits
            log.info("Stopping, once work in progress has ended. A second signal ends it at once.")
        log.info("Stopped.")

    def _on_signal(self, number: int, frame: Any) -> None:
        signal.signal(number, signal.SIG_DFL)  # a second one ends it at once
        self.stop.set()

    def _news(self) -> dict[str, Any]:
        self.find_address()
        loaded = self.executor.loaded if self.executor else []
        return {"loaded": loaded, "hears_broker": self.hears_broker()}

    def _start_threads(self) -> list[threading.Thread]:
        party = self.presence.name
        schedule = {task.name: (task.queue, task.seconds) for task in self.tasks}
        schedule[WAKE] = "runs", min(1, conf.current().lease / 4)  # shows that the broker works
        threads = [threading.Thread(target=beat, args=[self.app, schedule, party, self.stop])]
        if "ingest" in self.queues:
            threads.append(threading.Thread(target=share_sources, args=[self.stop, party]))
        if self.executor:
            specs = list(self.executor.specs.values())
            threads.append(threading.Thread(target=serve_suites, args=[specs, self.stop]))
        threads += [
            threading.Thread(target=task.serve, args=[self.stop, self.hears_broker])
            for task in self.tasks
            if task.queue in self.queues
        ]
        for thread in threads:
            thread.start()
        return threads

    def _start_celery(self) -> threading.Thread:
        for task in self.tasks:
            self._register(task.name, task.called.set)
        self._register(WAKE, queue.work_arrived.set)
        controller = self.app.WorkController(
            hostname=self.presence.name,
            pool_cls=Pool,
            concurrency=2,
            queues=[queue_name(queue) for queue in self.queues],
            without_heartbeat=True,
            without_mingle=True,
            without_gossip=True,
        )
        thread = threading.Thread(target=controller.start, daemon=True)
        thread.start()
        return thread

    def _register(self, name: str, wake: Callable[[], None]) -> None:
        def task() -> None:
            self._heard = time.monotonic()
            wake()

        self.app.task(name=name, shared=False)(task)

    def _end(self, threads: list[threading.Thread], consumer: threading.Thread) -> None:
        self.stop.set()
        for task in self.tasks:
            task.called.set()
        state.should_stop = 0  # type: ignore[assignment]
        if self.executor:
            self.executor.stop()
        for thread in threads:
            thread.join()
        consumer.join(3)  # a broker that hangs must not keep it from ending
