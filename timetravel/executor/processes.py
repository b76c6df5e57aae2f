"""A worker's handle on its child process."""

import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

import timetravel

# Collecting garbage during the imports finds none, and takes a third of their time.
_START = (
    "import gc, sys; sys.path.append({!r}); gc.disable();"
    " from {} import main; gc.freeze(); gc.enable(); main()"
)


class ChildDied(Exception):
    """The message says how."""


class Child:
    """It has a process group of its own, so Ctrl+C does not reach a node in mid-payment."""

    def __init__(self, module: str = "timetravel.executor.child") -> None:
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
