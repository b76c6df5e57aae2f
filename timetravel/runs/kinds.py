"""The table of run kinds, and what a worker does alike for all of them.

To add a kind, give it a value in `Run.Kind`, subclass `RunKind` in its feature's `jobs.py`, and
name the class in `KINDS`.
"""

import logging
import threading
from abc import ABC, abstractmethod
from contextlib import suppress
from typing import Any

from django.db.models import QuerySet
from django.utils.module_loading import import_string

from timetravel.accounts.permissions import Permission
from timetravel.errors import TimetravelError
from timetravel.models import Run, Thread
from timetravel.runner.protocol.jobs import GraphSpec
from timetravel.runner.protocol.messages import JobRequest

from . import queue
from .process import ChildDied, RunnerProcess
from .supervisor import JobFailed, JobKilled, StopReason, Supervisor

log = logging.getLogger(__name__)

# By name, since the features import this package.
KINDS = {
    Run.Kind.DECISION: "timetravel.reviews.jobs.DecisionKind",
    Run.Kind.PREVIEW: "timetravel.reviews.jobs.DecisionKind",
    Run.Kind.HANDOVER: "timetravel.reviews.jobs.DecisionKind",  # no worker takes one
    Run.Kind.OPERATION: "timetravel.runs.live_actions.jobs.LiveActionKind",
    Run.Kind.EXPERIMENT: "timetravel.experiments.jobs.ExperimentKind",
    Run.Kind.FORK_PREVIEW: "timetravel.experiments.jobs.ForkPreviewKind",
}
NODE_KILLED = "A node was still running, and was killed."


def kind_of(run: Run) -> type["RunKind"]:
    kind: type[RunKind] = import_string(KINDS[Run.Kind(run.kind)])
    return kind


def perform(
    run: Run,
    spec: GraphSpec,
    host: RunnerProcess,
    stopping: threading.Event,
    *,
    fenced: bool = False,
) -> None:
    """Carry out a run that this worker has taken. After a fault, the sweep ends the run.

    `fenced` is for where other workers could take over while this one is frozen or cut off.
    """
    with queue.Heartbeat(queue.leased_run(run), fenced=fenced) as heartbeat, suppress(RunGone):
        kind_of(run)(run, stopping, heartbeat).carry_out(spec, host)


class RunGone(Exception):
    """The run is no longer this worker's: it lost its lease, was requeued, or was deleted."""


class RunKind(Supervisor, ABC):
    """What one kind of run does. An instance supervises one run, on the worker that took it.

    The class's own methods serve any process, such as the one that cancels a run or finds it lost.
    """

    def __init__(self, run: Run, stopping: threading.Event, heartbeat: queue.Heartbeat) -> None:
        super().__init__()
        self.run, self.stopping, self.heartbeat = run, stopping, heartbeat

    def carry_out(self, spec: GraphSpec, host: RunnerProcess) -> None:
        try:
            job = self.build_job(spec)
        except TimetravelError as error:
            self.end_unstarted(Run.Status.REFUSED, str(error))
            return
        try:
            outcome = self.follow(host.child(spec.python), job)
        except JobFailed as error:
            if self.started:
                self.recover(self.run, f"The run broke off with {error}.")
            else:
                self.finish(self.refusal(str(error), error.traceback))
        except JobKilled as error:
            self.on_killed(error.reason)
        except ChildDied as error:
            if self.started:
                self.recover(self.run, str(error))
            else:
                self.on_died_unstarted(str(error))
        else:
            self.finish(outcome)

    @property
    def started(self) -> bool:
        return bool(self.run.started_at) and not self.run.suspended

    def check(self) -> None:
        leased = queue.leased_run(self.run)
        cancelled = self.heartbeat.insist(leased.values_list("cancel_requested", flat=True).first)
        if cancelled is None:
            if self.run.live:
                log.warning("Run %s lost its lease, so its process was killed.", self.run.pk)
            raise RunGone
        if self.stopping.is_set() and not self.started:
            self.child.kill()
            queue.requeue(leased)
            raise RunGone
        if cancelled:
            self.stop(Run.Status.CANCELLED, "It was cancelled.")
        if self.stopping.is_set():
            self.on_shutdown()

    # What each kind supplies, beside the `on_start`, `on_write` and `on_rows` of a supervisor.

    @staticmethod
    @abstractmethod
    def permission(run: Run) -> Permission:
        """What it takes to cancel or settle the run."""

    @abstractmethod
    def build_job(self, spec: GraphSpec) -> JobRequest:
        """Raises a `TimetravelError` to refuse the run."""

    @abstractmethod
    def on_shutdown(self) -> None:
        """Called again and again for a started run, once its worker is stopping."""

    @abstractmethod
    def finish(self, outcome: Any) -> None:
        """End the run with what its job returned."""

    @abstractmethod
    def refusal(self, error: str, traceback: str) -> Any:
        """The outcome of a job that raised before it started."""

    @abstractmethod
    def end_unstarted(self, status: str, error: str) -> None:
        """End a run that has neither written nor run a node."""

    @abstractmethod
    def on_died_unstarted(self, cause: str) -> None:
        """End a run whose process died before it started."""

    @abstractmethod
    def on_killed(self, reason: StopReason) -> None:
        """End a run that was cancelled or took too long, and whose process has been killed."""

    @classmethod
    @abstractmethod
    def recover(cls, run: Run, cause: str, *, only: QuerySet[Run] | None = None) -> None:
        """End a started run whose process or worker is gone. `only` is as for `finish.end`."""

    @staticmethod
    def release(run: Run, thread: Thread) -> None:
        """Called in the transaction that ends a live run, with the thread's lock."""
