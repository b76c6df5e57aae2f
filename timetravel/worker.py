"""The processes that share an archive through a broker: workers and web processes."""

import logging
import os
import signal
import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from celery.worker import state
from django.db import connection

from timetravel import conf, scheduler
from timetravel.archive.leases import with_lease
from timetravel.celery import WAKE, Pool, Publisher, beat, make_app, queue_name
from timetravel.experiments.suites.runs import serve_suites
from timetravel.runner.protocol.jobs import GraphSpec
from timetravel.runs import cluster, queue
from timetravel.runs.graphs import registry
from timetravel.runs.workers import Executor
from timetravel.sources.watcher import help_reading, share_sources

log = logging.getLogger(__name__)

_HEARTBEAT_SECONDS = 0.5


class Worker:
    """A Celery worker, with the executor, the sources' watchers and beat in threads beside it.

    A message only wakes a thread. While none arrives, each task keeps its own time, so that
    deadlines pass and notifications go out without the broker too.
    """

    def __init__(self, specs: Sequence[GraphSpec], queues: Collection[str]) -> None:
        self.queues, self.app, self.stop = queues, make_app(), threading.Event()
        self.executor = Executor(specs, shared=True) if "runs" in queues else None
        graphs = [spec.name for spec in specs] if self.executor else []
        self.presence = cluster.Presence("worker", queues=list(queues), graphs=graphs)
        self._heard = time.monotonic()
        self._given_url = os.environ.get("TIMETRAVEL_BASE_URL")
        self.tasks: dict[str, list[scheduler.PeriodicTask]] = {  # by queue
            "runs": [(10, registry.follow_workers)],
            "ingest": [(1, self.read_shares)],
            "chores": [(3600, cluster.forget_the_gone), *scheduler.all_tasks()],
        }
        self._own = [task for name in queues for task in self.tasks[name]]
        self._scheduler = scheduler.Scheduler(self._own, self.stop, driven=self.hears_broker)

    def read_shares(self) -> None:
        help_reading(self.stop, self.presence.name)

    def find_address(self) -> None:
        """Have links in notifications lead to a web process, unless an address is configured."""
        if not self._given_url and (urls := [p.url for p in cluster.processes() if p.url]):
            os.environ["TIMETRAVEL_BASE_URL"] = urls[-1]

    def hears_broker(self) -> bool:
        return time.monotonic() - self._heard < conf.current().lease

    def run(self, prepare: Callable[[], object], ready: Callable[[], None]) -> None:
        """Work until Ctrl+C or SIGTERM, and then until the runs and tasks in progress end."""
        with _membership(self.presence, prepare, self._news), ExitStack() as ending:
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
        schedule = {
            _task_name(function): (name, seconds)
            for name, tasks in self.tasks.items()
            for seconds, function in tasks
        }
        schedule[WAKE] = "runs", min(1, conf.current().lease / 4)  # shows that the broker works
        threads = [threading.Thread(target=beat, args=[self.app, schedule, party, self.stop])]
        if "ingest" in self.queues:
            threads.append(threading.Thread(target=share_sources, args=[self.stop, party]))
        if self.executor:
            specs = list(self.executor.specs.values())
            threads.append(threading.Thread(target=serve_suites, args=[specs, self.stop]))
        self._scheduler.start()
        for thread in threads:
            thread.start()
        return threads

    def _start_celery(self) -> threading.Thread:
        for _, function in self._own:
            self._register(_task_name(function), partial(self._scheduler.wake, function))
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
        state.should_stop = 0  # type: ignore[assignment]
        if self.executor:
            self.executor.stop()
        self._scheduler.finish()
        for thread in threads:
            thread.join()
        consumer.join(3)  # a broker that hangs must not keep it from ending


def _task_name(function: Callable[[], object]) -> str:
    return f"{function.__module__}.{function.__name__}"


@contextmanager
def web_process(prepare: Callable[[], object]) -> Iterator[None]:
    """What a web process does besides pages: it is listed, and wakes workers for new runs."""
    publisher = Publisher(make_app())
    with _membership(cluster.Presence("web", url=os.environ["TIMETRAVEL_BASE_URL"]), prepare):
        threading.Thread(target=_wake_workers, args=[publisher], daemon=True).start()
        yield


def _wake_workers(publisher: Publisher) -> None:
    """Publish a message for each new run, in a thread, so that no request waits for the broker."""
    while queue.work_arrived.wait():
        queue.work_arrived.clear()
        publisher.send(WAKE, "runs", expires=5)


@contextmanager
def _membership(
    presence: cluster.Presence,
    prepare: Callable[[], object],
    news: Callable[[], dict[str, Any]] = dict,
) -> Iterator[None]:
    """Register this process and send its heartbeats. `prepare` runs while no other is starting."""

    def send_heartbeat() -> None:
        presence.tell(**news())
        cluster.end_stuck_transactions()  # not left to beat or a worker, which may be what is stuck

    with with_lease("starting"):
        presence.join()
    heartbeats = scheduler.Scheduler([(_HEARTBEAT_SECONDS, send_heartbeat)], threading.Event())
    heartbeats.start()
    try:
        with with_lease("starting"):
            prepare()
            scheduler.catch_up_with_settings()
        yield
    finally:
        heartbeats.finish()
        connection.close()
        scheduler.run_task(presence.leave)
