"""Runner processes, as the server sees them: starting one, and asking it about graphs."""

import os
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import Pipe
from pathlib import Path
from typing import Any, cast

import timetravel
from timetravel import conf
from timetravel.runner.protocol import messages
from timetravel.runner.protocol.jobs import GraphInfo, GraphSpec, Sample, Unbuilt
from timetravel.runner.protocol.messages import JobRequest, MessagePipe, Verb
from timetravel.runner.protocol.specs import Snapshot

from .supervisor import JobFailed, JobKilled, Supervisor

# Collecting garbage during the imports finds none, and takes a third of their time.
_START = (
    "import gc, sys; sys.path.append({!r}); gc.disable();"
    " from timetravel.runner.__main__ import main; gc.freeze(); gc.enable(); main()"
)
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


class RunnerProcess:
    """One child process, started when it is first needed and replaced whenever it has ended.

    Each child imports the application's code from `snapshot`, or with none from the disk.
    One that is `storeless`, as for experiments and cases, is never told where a store is.
    """

    def __init__(
        self,
        stopping: Callable[[], bool] = lambda: False,
        *,
        storeless: bool = False,
        niceness: int = 0,
    ) -> None:
        self._child: Child | None = None
        self._stopping, self._storeless, self._niceness = stopping, storeless, niceness
        self.snapshot: Snapshot | None = None

    @property
    def child(self) -> "Child":
        if self._child is None or not self._child.alive:
            self.close()
            self._child = Child(storeless=self._storeless, niceness=self._niceness)
            if self.snapshot:
                with suppress(ChildDied):  # whoever sends it a job is told
                    self._child.send(messages.PinRequest(self.snapshot))
        return self._child

    def ask(self, verb: Verb, spec: GraphSpec | None, *arguments: Any) -> Any:
        """Do a job that writes nothing, and return its result. Raises `GraphFailed`."""
        limit = conf.current().load_timeout
        supervisor = Supervisor(limit, lambda: not self._stopping())
        try:
            return supervisor.follow(self.child, JobRequest(verb, spec, arguments))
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

    def imported(self) -> Snapshot | None:
        """What the present child has imported, if there is one."""
        if self._child is None or not self._child.alive:
            return None
        try:
            return cast(Snapshot, self.ask("snapshot", None))
        except GraphFailed:
            return None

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


class Child:
    """A started `timetravel.runner` program, and the pipe to it.

    It has a process group of its own, so Ctrl+C does not reach a node in mid-payment.
    """

    def __init__(self, *, storeless: bool, niceness: int) -> None:
        ours, theirs = Pipe()
        self._pipe, self._storeless = MessagePipe(ours), storeless
        code = _START.format(str(Path(timetravel.__file__).parent.parent))
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-c", code, str(theirs.fileno()), str(niceness)],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=2,  # what a node prints is not one of the command's results
                env=_environment(),
                start_new_session=True,
            )

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def send(self, message: object) -> None:
        if self._storeless and isinstance(message, JobRequest) and message.store:
            raise RuntimeError("A process for experiments or cases must not be given a store.")
        try:
            self._pipe.send(message)
        except OSError:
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
        if isinstance(message, messages.Hello) and message.version != messages.VERSION:
            self.kill()
            raise ChildDied(_OTHER_VERSION)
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
        return ChildDied(f"The process that runs the graph {how}.")


def _environment() -> dict[str, str]:
    environment = dict(os.environ)
    if (settings := environment.pop("TIMETRAVEL_GRAPH_SETTINGS", None)) is not None:
        environment.pop("DJANGO_SETTINGS_MODULE", None)
        environment |= {"DJANGO_SETTINGS_MODULE": settings} if settings else {}
    return environment
