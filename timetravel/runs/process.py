"""Keeping a child process ready, with its graphs loaded."""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

import timetravel
from timetravel import conf
from timetravel.runner.protocol.jobs import GraphInfo, GraphSpec, Sample, Unbuilt
from timetravel.runner.protocol.specs import Snapshot

# MERGED: A worker's handle on its child process.

# Collecting garbage during the imports finds none, and takes a third of their time.
_START = (
    "import gc, sys; sys.path.append({!r}); gc.disable();"
    " from {} import main; gc.freeze(); gc.enable(); main()"
)


class ChildDied(Exception):
    """The message says how."""


class Child:
    """It has a process group of its own, so Ctrl+C does not reach a node in mid-payment."""

    def __init__(self, module: str = "timetravel.runner.child") -> None:
        self._connection, theirs = Pipe()
        self._sending = threading.Lock()
        code = _START.format(str(Path(timetravel.__file__).parent.parent), module)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-c", code, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=2,  # what a node prints is not one of the command's results
                env=_environment(),
                start_new_session=True,
            )

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def send(self, *message: Any) -> None:
        try:
            with self._sending:
                self._connection.send(message)
        except OSError:
            raise self._died() from None

    def fence(self, deadline: float | None) -> None:
        """Have it end itself at this time. Any thread may call this."""
        with self._sending, suppress(OSError):
            self._connection.send(("fence", deadline))

    def receive(self, timeout: float) -> tuple[Any, ...] | None:
        try:
            if self._connection.poll(timeout):
                return tuple(self._connection.recv())
        except (EOFError, OSError):
            raise self._died() from None
        if not self.alive:  # something that it forked still holds the line open
            raise self._died()
        return None

    def kill(self) -> None:
        if not self._connection.closed:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
            with self._sending:
                self._connection.close()

    def _died(self) -> ChildDied:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(1)
        self.kill()
        code = self._process.returncode
        how = f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"
        return ChildDied(f"The process that runs the graph {how}.")


def _environment() -> dict[str, str]:
    environment = dict(os.environ)
    if (settings := environment.pop("TIMETRAVEL_GRAPH_SETTINGS", None)) is not None:
        environment.pop("DJANGO_SETTINGS_MODULE", None)
        environment |= {"DJANGO_SETTINGS_MODULE": settings} if settings else {}
    return environment


class GraphFailed(Exception):
    def __init__(self, message: str, traceback: str = "") -> None:
        super().__init__(message)
        self.traceback = traceback


class NeedsThread(GraphFailed):
    """The graph was imported, but its factory raised, and may do better with a thread's config."""


class RunnerProcess:
    """One child process, replaced whenever it dies or has to be killed.

    Each child imports the application's code from `snapshot`, or with none from the disk.
    """

    def __init__(self, stopping: Callable[[], bool] = lambda: False) -> None:
        self._child: Child | None = None
        self._stopping = stopping
        self.snapshot: Snapshot | None = None

    @property
    def child(self) -> Child:
        if self._child is None or not self._child.alive:
            self.close()
            self._child = Child()
            if self.snapshot:
                with suppress(ChildDied):  # whoever sends it a job is told
                    self._child.send("pin", None, self.snapshot)
        return self._child

    def ask(self, verb: str, spec: GraphSpec | None, *arguments: Any) -> Any:
        """Run a job that writes nothing, and wait for its result."""
        limit = conf.current().load_timeout
        deadline, child = time.monotonic() + limit, self.child
        try:
            child.send(verb, spec, *arguments)
            while (message := child.receive(0.1)) is None:
                if time.monotonic() > deadline or self._stopping():
                    child.kill()
                    raise GraphFailed(f"It did not load within {limit:g} seconds.")
        except ChildDied as error:
            raise GraphFailed(str(error)) from None
        if message[0] == "raised":
            raise GraphFailed(*message[1:])
        return message[1]

    def describe(self, spec: GraphSpec, sample: Sample | None = None) -> GraphInfo:
        info: GraphInfo | Unbuilt = self.ask("describe", spec, sample)
        if isinstance(info, Unbuilt):
            raise NeedsThread(info.error, info.traceback)
        return info

    def imported(self) -> Snapshot | None:
        """What the present child has imported, if there is one."""
        if self._child is None or not self._child.alive:
            return None
        try:
            snapshot: Snapshot = self.ask("snapshot", None)
        except GraphFailed:
            return None
        return snapshot

    def close_if_outdated(self) -> None:
        """End a child that has imported a file which has changed since."""
        if (imported := self.imported()) and imported.changes():
            self.close()

    def use(self, snapshot: Snapshot | None) -> bool:
        """Run this code from now on, and say whether it is other code. Call it between jobs."""
        if snapshot is self.snapshot:
            return False
        self.close()
        self.snapshot = snapshot
        return True

    def close(self) -> None:
        if self._child:
            self._child.kill()
