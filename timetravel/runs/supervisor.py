"""Seeing one claimed run through, from the worker's side."""

import logging
import math
import threading
import time
from dataclasses import asdict
from functools import partial
from typing import Any

from django.db import transaction
from django.utils import timezone

from timetravel import conf
from timetravel.accounts.masking import masked_field
from timetravel.archive.branches import inherited_rows
from timetravel.archive.changes import Offer
from timetravel.archive.history import ArchivedHistory
from timetravel.archive.status import lock_thread, lock_threads
from timetravel.archive.store_claims import claim_token
from timetravel.archive.writer import merge_rows, write_rows
from timetravel.errors import Conflict, TimetravelError
from timetravel.experiments.jobs import experiment_job, preview_job
from timetravel.formats.rows import Encoded
from timetravel.formats.store_claims import Claimant
from timetravel.models import Run, Source, Thread
from timetravel.models.experiments import Experiment
from timetravel.runner.protocol.forks import ForkOutcome
from timetravel.runner.protocol.jobs import GraphSpec, LiveJob, OperateJob, Outcome
from timetravel.runs.graphs.setup import note_nodes
from timetravel.runs.live_actions.jobs import operation_job
from timetravel.runs.live_actions.preconditions import why_not_live
from timetravel.sources.backends import address_of
from timetravel.sources.sync import sync_thread

from . import finish, queue
from .finish import catch_up, end, end_lost
from .jobs import job_for_run
from .process import Child, ChildDied, RunnerProcess
from .queue import Heartbeat
from .repeats import with_any_repeat

log = logging.getLogger(__name__)

# MERGED: Seeing an experiment's run through. Its child has no store: the worker archives what it
# saves.

ExperimentingStatus = Run.Status
_EXPERIMENTING_TICK = 0.1
# An experiment that is told to stop has this long to reach the end of its step.
_GRACE = 2.0


class _Over(Exception):
    """The run is no longer ours, or has been ended."""


def perform_experiment(
    run: Run, spec: GraphSpec, host: RunnerProcess, stopping: threading.Event
) -> None:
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
        end(run, ExperimentingStatus.REFUSED, error=str(error))
        return
    child = host.child
    try:
        child.send(*request)
        _ExperimentingSupervisor(run, experiment, child, stopping).follow()
    except ChildDied as error:
        end(
            run,
            ExperimentingStatus.FAILED if run.started_at else ExperimentingStatus.REFUSED,
            error=str(error),
        )
    except BaseException as error:
        child.kill()
        if not isinstance(error, _Over | Thread.DoesNotExist):
            raise


class _ExperimentingSupervisor:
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
            verb, *content = self.child.receive(_EXPERIMENTING_TICK) or ("",)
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
        if not (locked and queue.leased_run(self.run).exists()):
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
            queue.leased_run(run).update(started_at=run.started_at, result=run.result)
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
        cancelled = queue.leased_run(run).values_list("cancel_requested", flat=True).first()
        if cancelled is None:
            raise _Over
        if self.stopping.is_set() and not run.started_at:
            queue.requeue(queue.leased_run(run))
            raise _Over
        if cancelled:
            self._stop(ExperimentingStatus.CANCELLED, "It was cancelled.")
        elif self.stopping.is_set():
            self._stop(ExperimentingStatus.CANCELLED, "The server was shut down.")
        elif now > self.deadline:
            self._stop(
                ExperimentingStatus.TIMED_OUT, f"It reached its timeout of {self.limit:g} s."
            )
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
            status = self.stop_status or ExperimentingStatus.CANCELLED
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


Status = Run.Status
_TICK = 0.1


def perform(
    run: Run,
    spec: GraphSpec,
    host: RunnerProcess,
    stopping: threading.Event,
    *,
    fenced: bool = False,
) -> None:
    """`fenced` is for where other workers could take over while this one is frozen or cut off."""
    with Heartbeat(run, fenced=fenced) as heartbeat:
        if run.kind in Run.LAB_KINDS:
            perform_experiment(run, spec, host, stopping)
            return
        supervisor = _Supervisor(run, stopping, heartbeat)
        try:
            request = _request(run, spec)
        except TimetravelError as error:
            supervisor.end_unstarted(Status.REFUSED, str(error))
            return
        child = host.child
        try:
            child.send(*request)
            supervisor.follow(child)
        except ChildDied as error:
            if supervisor.started:
                end_lost(run, str(error))
            else:
                supervisor.end_unstarted(Status.REFUSED, f"{error} Nothing was written.")
        except BaseException:
            child.kill()  # nobody is left to grant its writes; the sweep will end the run
            raise


def _request(run: Run, spec: GraphSpec) -> tuple[Any, ...]:
    """The verb, the graph and the job. A live run adds where its store is, and its claimant."""
    operates, source = run.kind == Run.Kind.OPERATION, run.thread.source
    if not run.live:
        verb, make_job = ("rehearse", operation_job) if operates else ("preview", job_for_run)
        return verb, spec, make_job(run)
    if reason := why_not_live(run.thread):
        raise Conflict(reason)
    sync_thread(run.thread)
    job: OperateJob | LiveJob
    if run.suspended:
        job = finish.continuation_of(run)
    else:
        job = operation_job(run) if operates else job_for_run(run)
    if source.kind == Source.Kind.CHECKPOINTER:
        place = "archive", source.name, run.lease
    else:
        place = "store", address_of(source).target, source.schema
    dashboard = f"the dashboard at {conf.base_url()}" if conf.base_url() else "a dashboard"
    claimant = Claimant(claim_token(run), f"run {run.pk} of {dashboard}")
    return "operate" if isinstance(job, OperateJob) else "decide", spec, job, *place, claimant


class _Supervisor:
    """Answers the child's requests to start and to write, and stops it when it must.

    Once nodes run, only a person's cancellation or a configured timeout kills it.
    """

    child: Child

    def __init__(self, run: Run, stopping: threading.Event, heartbeat: Heartbeat) -> None:
        self.run, self.stopping, self.heartbeat = run, stopping, heartbeat
        self.began, self.kill_at = time.monotonic(), math.inf
        self.continues = run.suspended
        self.stop_status = self.stop_cause = ""
        self.suspending = False

    @property
    def started(self) -> bool:
        """Whether this worker has let it write, or run a node."""
        return bool(self.run.started_at) and not self.run.suspended

    def follow(self, child: Child) -> None:
        self.child = child
        while True:
            verb, *content = child.receive(_TICK) or ("",)
            if verb == "done":
                return self._conclude(content[0])
            if verb == "raised" and not self.started:
                return self._conclude(Outcome("refused", *content))
            if verb == "raised":
                child.kill()
                raise ChildDied(f"The run broke off with {content[0]}.")
            if not self._may_go_on():
                return None
            if verb == "start" and not self.heartbeat.insist(partial(self._start, *content)):
                continue
            # Also just after the start, whose commit may have been long ago if this process froze.
            if verb and self.heartbeat.permit(child):
                child.send("go")

    @transaction.atomic
    def end_unstarted(self, status: str, error: str, **details: Any) -> None:
        """A suspended run has had its effects, so it cannot count as refused."""
        if self.continues:
            status = Status.CANCELLED if status == Status.REFUSED else status
            error = f"It stopped between two steps for a restart, and did not go on. {error}"
        elif self.started:  # it got no further than its claim, so it is no attempt at the step
            lock_thread(self.run.thread_id)
            queue.leased_run(self.run).update(started_at=None)
        end(self.run, status, error=error, **details)

    def _start(self, code: dict[str, Any]) -> bool:
        if self.started:  # an earlier try broke off, and may yet have been committed
            self.run.refresh_from_db(fields=["started_at", "request", "result"])
            if self.started:
                return True
        return (finish.go_on if self.continues else queue.start)(self.run, code)

    def _may_go_on(self) -> bool:
        run, now, config = self.run, time.monotonic(), conf.current()
        asked = queue.leased_run(run).values_list("cancel_requested", flat=True)
        cancelled = self.heartbeat.insist(asked.first)
        if cancelled is None:
            log.warning("Run %s lost its lease, so its process was killed.", run.pk)
            self.child.kill()
            return False
        if self.stopping.is_set() and not self.started:
            self.child.kill()
            queue.requeue(queue.leased_run(run))
            return False
        if self.stopping.is_set() and not self.suspending:
            self.suspending = True
            self.child.send("suspend")
            log.warning("Waiting for run %s to finish its node. A second signal kills it.", run.pk)
        limit = config.run_timeout or (math.inf if self.started else config.overdue_after)
        if cancelled:
            self._stop(Status.CANCELLED, "It was cancelled.")
        elif now > self.began + limit:
            self._stop(Status.TIMED_OUT, f"It took more than {limit:g} seconds.")
        if self.stop_status and not self.started:
            self.child.kill()
            self.end_unstarted(self.stop_status, f"{self.stop_cause} Nothing was written.")
            return False
        if now > self.kill_at:
            self.child.kill()
            raise ChildDied(f"{self.stop_cause} A node was still running, and was killed.")
        return True

    def _stop(self, status: str, cause: str) -> None:
        if not self.stop_status:
            self.stop_status, self.stop_cause = status, cause
            self.kill_at = time.monotonic() + conf.current().stop_grace
            self.child.send("stop")

    def _conclude(self, outcome: Outcome) -> None:
        run, status, error = self.run, str(outcome.status), outcome.error
        if run.live:
            # A refusal may mean that the store lost rows, which only a full read shows.
            catch_up(run, full=outcome.status == "refused" and not outcome.field)
        if outcome.status == "stopped" and not self.stop_status:
            self.heartbeat.insist(partial(finish.suspend, run, outcome))
            return
        if outcome.status == "stopped":
            status, error = self.stop_status, f"{self.stop_cause} It stopped between two steps."
        found = {
            "field": outcome.field,
            "warnings": [*run.result.get("warnings", ()), *outcome.warnings],
            "rehearsal": outcome.rehearsal and not run.live and asdict(outcome.rehearsal),
        }
        result = {name: value for name, value in found.items() if value} | outcome.details
        if outcome.status == "refused":
            self.end_unstarted(status, error, traceback=outcome.traceback, result=result)
            return
        if run.live:
            result = with_any_repeat(run, result)
        end(run, status, error=error, traceback=outcome.traceback, result=result)
