"""The embedded executor: a few threads, each with one child process, serving the runs table."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress

from django.db import DatabaseError, InterfaceError, OperationalError, connection

from timetravel import conf
from timetravel.errors import first_line
from timetravel.models import Run
from timetravel.runner.protocol.jobs import GraphSpec

from . import queue
from .finish import sweep
from .graphs import registry
from .graphs.reloads import LoadedCode
from .kinds import perform
from .process import RunnerProcess
from .served.execution import perform_on_server

log = logging.getLogger(__name__)
POLL_INTERVAL = 0.25
SWEEP_INTERVAL = 1.0
WATCH_INTERVAL = 1.0
SPARE_DELAY = 60
# How many runs on servers one process follows at once. Each takes a thread, and no runner.
SERVER_RUNS = 16


class Executor:
    """The threads of one process that carry out runs, sweep lost ones and watch the code.

    `shared` is for one of several workers. It leaves a graph that it cannot load to others.
    """

    def __init__(self, specs: Sequence[GraphSpec], *, shared: bool = False) -> None:
        self.shared = shared
        self.specs = {spec.name: spec for spec in specs}
        self.published = threading.Event()
        self._stopping = threading.Event()
        self._code = LoadedCode(specs, self._stopping.is_set, shared=shared)
        self._threads = [threading.Thread(target=self._sweep, daemon=True)]
        self._threads.append(threading.Thread(target=self._use_servers, daemon=True))
        if specs:
            self._threads.append(threading.Thread(target=self._watch_code, daemon=True))
        for number in range(conf.current().workers if specs else 1):
            self._threads.append(threading.Thread(target=self._work, args=[number], daemon=True))
        for _ in range(conf.current().experiments.workers if specs else 0):
            self._threads.append(threading.Thread(target=self._experiment, daemon=True))

    @property
    def loaded(self) -> list[str]:
        return [spec.name for spec in self._code.runnable()]

    def start(self) -> None:
        announce = registry.announce_beside_others if self.shared else registry.announce
        announce(list(self.specs.values()))
        for thread in self._threads:
            thread.start()

    def stop(self) -> None:
        """Take no new run, and wait until each started one has ended or been suspended."""
        self._stopping.set()
        queue.work_arrived.set()
        for thread in self._threads:
            thread.join()

    def _sweep(self) -> None:
        while not self._stopping.wait(SWEEP_INTERVAL):
            self._safely(sweep)
        connection.close()

    def _use_servers(self) -> None:
        """Give a thread to each run that a server carries out, so a long one delays no other."""
        following: list[threading.Thread] = []
        next_look = 0.0

        def follow(run: Run) -> None:
            with closing(connection):
                self._safely(lambda: perform_on_server(run, self._stopping))

        def take() -> None:
            nonlocal next_look
            following[:] = [thread for thread in following if thread.is_alive()]
            run, free = None, len(following) < SERVER_RUNS
            if free and time.monotonic() >= next_look and not (run := queue.take_over_server_run()):
                next_look = time.monotonic() + SWEEP_INTERVAL
            if free and (run := run or queue.take_server_run()):
                following.append(threading.Thread(target=follow, args=[run], daemon=True))
                following[-1].start()
            elif queue.work_arrived.wait(POLL_INTERVAL):
                queue.work_arrived.clear()

        while not self._stopping.is_set():
            self._safely(take)
        for thread in following:
            thread.join()
        connection.close()

    def _watch_code(self) -> None:
        self.published.wait()
        while not self._stopping.wait(WATCH_INTERVAL):
            self._safely(self._code.watch)
        connection.close()

    def _work(self, number: int) -> None:
        with closing(connection), closing(RunnerProcess(self._stopping.is_set)) as host:
            if number == 0:
                while not (self._stopping.is_set() or self._safely(lambda: self._code.load(host))):
                    pass
                self.published.set()
            self.published.wait()
            if number and not self.shared:
                self._wait_until_needed()
            cold: list[GraphSpec] = []
            while not self._stopping.is_set():
                self._safely(lambda: self._take_one(host, cold))

    def _experiment(self) -> None:
        """Serve experiments, in a process of their own that starts with the first of them.

        So they neither keep a decision waiting nor leave anything in its memory.
        """
        host = RunnerProcess(self._stopping.is_set, storeless=True)
        with closing(host), closing(connection):
            self.published.wait()
            looked = time.monotonic()
            while not self._stopping.is_set():
                if time.monotonic() > looked + WATCH_INTERVAL:
                    self._safely(lambda: self._code.describe_edits(host))
                    looked = time.monotonic()
                self._safely(lambda: self._take_experiment(host))

    def _wait_until_needed(self) -> None:
        """Delay a spare worker, so that a start, which reads the stores too, loads graphs once."""
        until = time.monotonic() + SPARE_DELAY
        while not self._stopping.wait(POLL_INTERVAL * 2) and time.monotonic() < until:
            with suppress(DatabaseError):
                if queue.backed_up():
                    return

    def _take_one(self, host: RunnerProcess, cold: list[GraphSpec]) -> None:
        """Carry out a waiting run, or else import one of the graphs that are still `cold`."""
        self._use_loaded_code(host, cold)
        self._code.offer_new_threads(host)
        if run := self._next_run(experiments=False):
            self._use_loaded_code(host, cold)  # a reload may have ended this moment
            perform(run, self.specs[run.graph], host, self._stopping, fenced=self.shared)
        elif cold:
            host.ask("describe", cold.pop(0))  # so that a decision does not wait for its import

    def _use_loaded_code(self, host: RunnerProcess, cold: list[GraphSpec]) -> None:
        if host.use(self._code.snapshots):
            cold[:] = self._code.runnable()

    def _take_experiment(self, host: RunnerProcess) -> None:
        if run := self._next_run(experiments=True):
            with queue.Heartbeat(queue.leased_run(run), fenced=self.shared):
                self._code.describe_edits(host)
                host.close_if_outdated()
            perform(run, self.specs[run.graph], host, self._stopping, fenced=self.shared)

    def _next_run(self, *, experiments: bool) -> Run | None:
        """Take a run, or after a short wait none."""
        runnable = [spec.name for spec in self._code.runnable(experiments=experiments)]
        run = queue.take_next_run(runnable if self.shared else self.specs, experiments=experiments)
        if run is None and queue.work_arrived.wait(POLL_INTERVAL):
            queue.work_arrived.clear()
        return run

    def _safely(self, step: Callable[[], None]) -> bool:
        """Do a step, and say whether it worked. After a fault, the sweep ends its run."""
        try:
            step()
        except Exception as error:
            if isinstance(error, OperationalError | InterfaceError):
                log.warning("The executor could not use the archive: %s", first_line(error))
            elif not self._stopping.is_set():
                log.exception("The executor hit a fault, and will carry on.")
            connection.close()
            self._stopping.wait(1)
            return False
        return True
