"""The one loop that follows a job in a runner process: its requests, its time limit and its end."""

import math
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from timetravel.formats.rows import Row
from timetravel.models import Run
from timetravel.runner.protocol import messages
from timetravel.runner.protocol.messages import JobRaised, JobRequest

if TYPE_CHECKING:
    from .process import Child

_TICK = 0.1


class StopReason(NamedTuple):
    status: str  # how a run that stops for this reason ends
    cause: str


class JobFailed(Exception):
    """The job raised in the runner."""

    def __init__(self, raised: JobRaised) -> None:
        super().__init__(raised.error)
        self.kind, self.traceback = raised.kind, raised.traceback


class JobKilled(Exception):
    """The job had to stop, and its process was killed."""

    def __init__(self, reason: StopReason) -> None:
        super().__init__(reason.cause)
        self.reason = reason


class Supervisor:
    """Follows one job, for `limit` seconds and for as long as it is `wanted`.

    By itself it permits nothing, which suits a job that only reads. A subclass answers the job's
    requests. A job that has to stop is killed at once or, if it has started, after its `grace`.
    """

    child: "Child"
    stop_reason: StopReason | None = None

    def __init__(self, limit: float = math.inf, wanted: Callable[[], bool] = lambda: True) -> None:
        self._wanted, self._kill_at = wanted, math.inf
        self.restart_clock(limit)

    def follow(self, child: "Child", job: JobRequest) -> Any:
        """Send the job, and return its result. Raises `JobFailed`, `JobKilled` or `ChildDied`."""
        self.child = child
        try:
            child.send(job)
            while True:
                message = child.receive(_TICK)
                if isinstance(message, messages.JobDone):
                    return message.result
                if isinstance(message, JobRaised):
                    break
                self._handle(message)
        except BaseException:
            child.kill()  # nobody is left to answer it
            raise
        if self.started:
            child.kill()  # a node may still be running
        raise JobFailed(message)

    def _handle(self, message: object) -> None:
        if isinstance(message, messages.SavedRows):
            self.on_rows(message.offers)
        self.check()
        if time.monotonic() > self._began + self.limit:
            self.stop(Run.Status.TIMED_OUT, self.too_late())
        if self.stop_reason and (not self.started or time.monotonic() >= self._kill_at):
            raise JobKilled(self.stop_reason)
        match message:
            case messages.StartRequest(code) if self.on_start(code):
                self.child.send(messages.Permit())
            case messages.WriteRequest() if self.on_write():
                self.child.send(messages.Permit())

    def stop(self, status: str, cause: str) -> None:
        """Have the job stop. The first reason stands."""
        if self.stop_reason is None:
            self.stop_reason = StopReason(status, cause)
            self._kill_at = time.monotonic() + self.grace
            self.child.send(messages.StopRequest())

    def restart_clock(self, limit: float) -> None:
        self._began, self._limit = time.monotonic(), limit

    # What a subclass may change.

    @property
    def started(self) -> bool:
        """Whether the job has been permitted to write, or to run a node."""
        return False

    @property
    def limit(self) -> float:
        return self._limit

    @property
    def grace(self) -> float:
        """How long a started job has to reach the end of its step, once it is told to stop."""
        return 0

    def too_late(self) -> str:
        return f"It took more than {self.limit:g} seconds."

    def check(self) -> None:
        """Called before each request is answered, and ten times a second. It may `stop` the job."""
        if not self._wanted():
            self.stop(Run.Status.CANCELLED, "It was cancelled.")

    def on_start(self, code: dict[str, Any]) -> bool:
        """Whether the job may start, with this version of the graph's code."""
        return False

    def on_write(self) -> bool:
        """Whether the job may make one write to its store."""
        return False

    def on_rows(self, offers: list[tuple[Row, bool]]) -> None:
        """Take the rows that the job has saved."""
