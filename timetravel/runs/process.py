"""Runner processes, as the server sees them: starting one, and asking it about graphs."""

import os
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

import msgpack

import timetravel
from timetravel import conf
from timetravel.formats.source_code import shown_code, shown_default
from timetravel.runner.protocol import messages
from timetravel.runner.protocol.cases import Observation
from timetravel.runner.protocol.forks import ForkOutcome
from timetravel.runner.protocol.jobs import GraphInfo, GraphSpec, Sample, Unbuilt
from timetravel.runner.protocol.messages import JobRequest, MessagePipe, Verb
from timetravel.runner.protocol.specs import Interpreter, Snapshot

from .interpreters import environment_for
from .supervisor import JobFailed, JobKilled, Supervisor

_SCRIPT = Path(timetravel.__file__).parent / "runner" / "__main__.py"
_CHECK_PATH = "Give a Python of 3.10 or later that runs your application, with --python."
_OTHER_VERSION = (
    "The process that runs the graph is of another version of timetravel: restart the server."
)


class ChildDied(Exception):
    """A runner's process is gone. The message says how."""


class GraphFailed(Exception):
    """A graph could not be loaded or read."""

    def __init__(self, message: str, traceback: str = "") -> None:
        super().__init__(message)
        self.traceback = traceback


class NeedsThread(GraphFailed):
    """The graph was imported, but its factory raised, and may do better with a thread's config."""


class Snapshots(dict[str, Snapshot]):
    """The application's source files as imported, by interpreter."""

    def of(self, spec: GraphSpec) -> Snapshot:
        return self.get(spec.python) or Snapshot()

    def changes(self) -> dict[str, str]:
        return {path: now for one in self.values() for path, now in one.changes().items()}


class RunnerProcess:
    """A child process for each interpreter, started when first needed and replaced once ended.

    Each child imports the application's code from `snapshots`, or with none from the disk.
    One that is `storeless`, as for experiments and cases, is never told where a store is.
    """

    def __init__(
        self,
        stopping: Callable[[], bool] = lambda: False,
        *,
        storeless: bool = False,
        niceness: int = 0,
    ) -> None:
        self._children: dict[str, Child] = {}
        self._stopping, self._storeless, self._niceness = stopping, storeless, niceness
        self.snapshots: Snapshots | None = None

    def child(self, python: str = "") -> "Child":
        """The child of this interpreter, by default timetravel's own. Raises `ChildDied`."""
        if (child := self._children.get(python)) and child.alive:
            return child
        if child:
            child.kill()
        child = Child(python, storeless=self._storeless, niceness=self._niceness)
        self._children[python] = child
        if self.snapshots and python in self.snapshots:
            child.send(messages.PinRequest(self.snapshots[python]))
        return child

    def ask(self, verb: Verb, spec: GraphSpec, *arguments: Any) -> Any:
        """Do a job that writes nothing, and return its result. Raises `GraphFailed`."""
        return self._ask(spec.python, JobRequest(verb, spec, arguments))

    def _ask(self, python: str, job: JobRequest) -> Any:
        limit = conf.current().load_timeout
        supervisor = Supervisor(limit, lambda: not self._stopping())
        try:
            return supervisor.follow(self.child(python), job)
        except JobFailed as error:
            raise GraphFailed(str(error), error.traceback) from None
        except JobKilled:
            raise GraphFailed(f"It did not load within {limit:g} seconds.") from None
        except ChildDied as error:
            raise GraphFailed(str(error)) from None

    def describe(self, spec: GraphSpec, sample: Sample | None = None) -> GraphInfo:
        info: GraphInfo | Unbuilt = self.ask("describe", spec, sample)
        if isinstance(info, Unbuilt):
            raise NeedsThread(info.error, info.traceback)
        return info

    def interpreter(self, spec: GraphSpec) -> Interpreter | None:
        """What the graph's last child said of its interpreter, if it got that far."""
        child = self._children.get(spec.python)
        return child.interpreter if child else None

    def imported(self) -> Snapshots:
        """What the present children have imported."""
        found = Snapshots()
        for python in [python for python, child in self._children.items() if child.alive]:
            with suppress(GraphFailed):
                found[python] = self._ask(python, JobRequest("snapshot"))
        return found

    def close_if_outdated(self) -> None:
        """End each child that has imported a file which has changed since."""
        for python, snapshot in self.imported().items():
            if snapshot.changes():
                self._children[python].kill()

    def use(self, snapshots: Snapshots | None) -> bool:
        """Run this code from now on, and say whether it is other code. Call it between jobs."""
        if snapshots is self.snapshots:
            return False
        self.close()
        self.snapshots = snapshots
        return True

    def close(self) -> None:
        for child in self._children.values():
            child.kill()


class Child:
    """A started `timetravel.runner` program, and the pipe to it.

    It has a process group of its own, so Ctrl+C does not reach a node in mid-payment.
    """

    def __init__(self, python: str, *, storeless: bool, niceness: int) -> None:
        ours, theirs = Pipe()
        self._pipe, self._storeless = MessagePipe(ours), storeless
        self._python = python or sys.executable
        self.interpreter: Interpreter | None = None  # known once it has answered a job
        arguments = [theirs.fileno(), niceness, Path(msgpack.__file__).parent]
        with theirs:
            try:
                self._process = subprocess.Popen(
                    [self._python, "-u", str(_SCRIPT), *map(str, arguments)],
                    pass_fds=[theirs.fileno()],
                    stdin=subprocess.DEVNULL,
                    stdout=2,  # what a node prints is not one of the command's results
                    env=environment_for(python),
                    start_new_session=True,
                )
            except OSError as error:
                ours.close()
                raise ChildDied(
                    f"{self._python} cannot be started: {error.strerror}. {_CHECK_PATH}"
                ) from None

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def send(self, message: object) -> None:
        if self._storeless and isinstance(message, JobRequest) and message.store:
            raise RuntimeError("A process for experiments or cases must not be given a store.")
        try:
            self._pipe.send(message)
        except OSError:
            self.receive(0)  # it may have said why
            raise self._died() from None

    def fence(self, deadline: float | None) -> None:
        """Have it end itself at this time. Any thread may call this."""
        with suppress(OSError):
            self._pipe.send(messages.FenceRequest(deadline))

    def receive(self, timeout: float) -> object:
        """The next message, or None if none comes in time."""
        try:
            message = self._pipe.receive(timeout)
        except (EOFError, OSError):
            raise self._died() from None
        except ValueError as error:
            self.kill()
            raise ChildDied(
                f"The process that runs the graph was not understood: {error}"
            ) from None
        match message:
            case messages.Hello(version) if version != messages.VERSION:
                self.kill()
                raise ChildDied(_OTHER_VERSION)
            case messages.Unfit(reason):
                self.kill()
                raise ChildDied(reason)
            case Interpreter():
                self.interpreter = message
            case messages.JobDone(result):
                return messages.JobDone(_without_secrets(result))
        if message is None and not self.alive:  # something that it forked keeps the pipe open
            raise self._died()
        return message

    def kill(self) -> None:
        if not self._pipe.closed:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
            self._pipe.close()

    def _died(self) -> ChildDied:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(1)
        self.kill()
        code = self._process.returncode
        how = f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"
        if code >= 0 and not self.interpreter:
            return ChildDied(f"{self._python} {how} before it could run a graph. {_CHECK_PATH}")
        return ChildDied(f"The process that runs the graph {how}.")


def _without_secrets(result: Any) -> Any:
    """A job's result with the application's source code masked, which a runner cannot do."""
    if isinstance(result, GraphInfo):
        nodes = {path: replace(n, code=shown_code(n.code)) for path, n in result.nodes.items()}
        defaults = {k: shown_default(k, text) for k, text in result.context_defaults.items()}
        return replace(result, nodes=nodes, context_defaults=defaults)
    if isinstance(result, ForkOutcome | Observation):
        masked = {path: shown_code(code) for path, code in result.unclassified.items()}
        return replace(result, unclassified=masked)
    return result
