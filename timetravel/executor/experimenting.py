"""Seeing an experiment's run through. Its child has no store: the worker archives what it saves."""

import threading
import time
from typing import Any

from django.db import transaction
from django.utils import timezone

from timetravel import conf
from timetravel.access.masking import masked_field
from timetravel.archive.branches import inherited_rows
from timetravel.archive.history import ArchivedHistory
from timetravel.archive.merging import Offer, merge_rows
from timetravel.archive.settling import lock_threads
from timetravel.archive.writer import write_rows
from timetravel.errors import TimetravelError
from timetravel.formats.rows import Encoded
from timetravel.graphs.forks import ForkOutcome
from timetravel.graphs.jobs import GraphSpec
from timetravel.models import Run, Thread
from timetravel.models.experiments import Experiment

from . import leases
from .ending import end
from .forking import experiment_job, preview_job
from .graph_setup import note_nodes
from .hosting import Host
from .processes import Child, ChildDied

Status = Run.Status
_TICK = 0.1
# An experiment that is told to stop has this long to reach the end of its step.
_GRACE = 2.0


class _Over(Exception):
    """The run is no longer ours, or has been ended."""


def perform_experiment(run: Run, spec: GraphSpec, host: Host, stopping: threading.Event) -> None:
    found = Experiment.objects.filter(run=run).select_related("origin__source", "root")
    experiment = found.first()
    try:
        for row in filter(None, (run, experiment)):
            row.require_readable()
        if run.kind == Run.Kind.FORK_PREVIEW:
            request = "preview_fork", spec, preview_job(run)
        elif experiment:
            request = "fork", spec, experiment_job(run, experiment)
        else:
            return  # it was deleted, and its run with it
    except TimetravelError as error:
        end(run, Status.REFUSED, error=str(error))
        return
    child = host.child
    try:
        child.send(*request)
        _Supervisor(run, experiment, child, stopping).follow()
    except ChildDied as error:
        end(run, Status.FAILED if run.started_at else Status.REFUSED, error=str(error))
    except BaseException as error:
        child.kill()
        if not isinstance(error, _Over | Thread.DoesNotExist):
            raise


class _Supervisor:
    def __init__(
        self, run: Run, experiment: Experiment | None, child: Child, stopping: threading.Event
    ) -> None:
        self.run, self.experiment, self.child, self.stopping = run, experiment, child, stopping
        self.this = Experiment.objects.filter(run=run)
        # The experiment's own time starts once the graph is loaded.
        self.limit = conf.current().load_timeout
        self.deadline, self.kill_at = time.monotonic() + self.limit, float("inf")
        self.stop_status = self.stop_cause = ""

    def follow(self) -> None:
        while True:
            verb, *content = self.child.receive(_TICK) or ("",)
            if verb == "done":
                return self._conclude(content[0])
            if verb == "raised" and not self.run.started_at:
                return self._conclude(ForkOutcome("refused", *content))
            if verb == "raised":
                self.child.kill()
                raise ChildDied(f"The run broke off with {content[0]}.")
            if verb == "rows":
                self._archive(content[0])
            self._check()
            if verb == "start":
                self._start(content[0])

    def _hold(self) -> None:
        """Writing to a thread that was deleted would bring it back."""
        locked = lock_threads(Thread.objects.filter(pk=self.run.thread_id))
        if not (locked and leases.held(self.run).exists()):
            raise _Over

    def _start(self, code: dict[str, Any]) -> None:
        run, experiment = self.run, self.experiment
        assert experiment is not None
        if "answers" not in run.request:
            origin = ArchivedHistory(experiment.origin)
            for page in inherited_rows(origin, experiment.key, run.thread.thread_id):
                with transaction.atomic():
                    self._hold()
                    write_rows(run.thread.source, page, whole=())
        with transaction.atomic():
            self._hold()
            run.started_at, run.result = timezone.now(), {"code": code}
            leases.held(run).update(started_at=run.started_at, result=run.result)
            self.this.update(code=code, ending="", holds_codec="", holds=b"")
        self.limit = experiment.timeout
        self.deadline = time.monotonic() + self.limit
        self.child.send("go")

    @transaction.atomic
    def _archive(self, offers: list[Offer]) -> None:
        self._hold()
        merge_rows(self.run.thread.source, offers)

    def _check(self) -> None:
        run, now = self.run, time.monotonic()
        cancelled = leases.held(run).values_list("cancel_requested", flat=True).first()
        if cancelled is None:
            raise _Over
        if self.stopping.is_set() and not run.started_at:
            leases.requeue(leases.held(run))
            raise _Over
        if cancelled:
            self._stop(Status.CANCELLED, "It was cancelled.")
        elif self.stopping.is_set():
            self._stop(Status.CANCELLED, "The server was shut down.")
        elif now > self.deadline:
            self._stop(Status.TIMED_OUT, f"It reached its timeout of {self.limit:g} s.")
        if self.stop_status and (now > self.kill_at or not run.started_at):
            self.child.kill()
            how = "A node was still running, and was killed." if run.started_at else "Nothing ran."
            end(run, self.stop_status, error=f"{self.stop_cause} {how}")
            raise _Over

    def _stop(self, status: str, cause: str) -> None:
        if not self.stop_status:
            self.stop_status, self.stop_cause = status, cause
            self.kill_at = time.monotonic() + min(_GRACE, conf.current().stop_grace)
            self.child.send("stop")

    def _conclude(self, outcome: ForkOutcome) -> None:
        run, status, error = self.run, str(outcome.status), outcome.error
        if outcome.left_running:
            self.child.kill()
        ending = outcome.ending or ("stopped" if status == "stopped" else "error")
        if status == "stopped":
            status = self.stop_status or Status.CANCELLED
            error = f"{self.stop_cause} It stopped between two steps.".strip()
        changes = {
            name: {side: masked_field(name, value, run.thread.source) for side, value in c.items()}
            for name, c in outcome.changes.items()
        }
        result = {name: getattr(outcome, name) for name in ("field", "code", "notes", "next")}
        result |= {"ending": outcome.ending, "path": outcome.path, "effects": outcome.effects}
        result |= {"unclassified": [*outcome.unclassified], "unsure": outcome.unsure_context}
        result["not_entered"] = outcome.not_entered
        result["changes"] = None if self.experiment else changes
        with transaction.atomic():
            self._hold()
            if run.started_at and outcome.memory:
                holds = outcome.stored_holds or Encoded("", b"")
                self.this.update(
                    ending=ending,
                    memory_codec=outcome.memory.codec,
                    memory=outcome.memory.data,
                    holds_codec=holds.codec,
                    holds=holds.data,
                )
            if outcome.unclassified:
                note_nodes(run.graph, outcome.unclassified)
            kept = {name: value for name, value in result.items() if value}
            end(run, status, error=error, traceback=outcome.traceback, result=kept)
