"""Seeing one claimed run through, from the worker's side."""

import logging
import math
import threading
import time
from dataclasses import asdict
from functools import partial
from typing import Any

from django.db import transaction

from timetravel import conf
from timetravel.archive.claims import claim_token
from timetravel.archive.settling import lock_thread
from timetravel.errors import Conflict, TimetravelError
from timetravel.formats.claims import Claimant
from timetravel.graphs.jobs import DecideJob, GraphSpec, Outcome
from timetravel.graphs.operation_jobs import OperateJob
from timetravel.models import Run, Source
from timetravel.sources.opening import address_of
from timetravel.sources.sync import sync_thread

from . import continuations, leases
from .ending import catch_up, end, end_lost
from .experimenting import perform_experiment
from .heartbeat import Heartbeat
from .hosting import Host
from .operating import operation_job
from .position import why_not_live
from .preparing import job_for_run
from .processes import Child, ChildDied
from .repeats import with_any_repeat

log = logging.getLogger(__name__)
Status = Run.Status
_TICK = 0.1


def perform(
    run: Run, spec: GraphSpec, host: Host, stopping: threading.Event, *, fenced: bool = False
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
    job: OperateJob | DecideJob
    if run.suspended:
        job = continuations.continuation_of(run)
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
            leases.held(self.run).update(started_at=None)
        end(self.run, status, error=error, **details)

    def _start(self, code: dict[str, Any]) -> bool:
        if self.started:  # an earlier try broke off, and may yet have been committed
            self.run.refresh_from_db(fields=["started_at", "request", "result"])
            if self.started:
                return True
        return (continuations.go_on if self.continues else leases.start)(self.run, code)

    def _may_go_on(self) -> bool:
        run, now, config = self.run, time.monotonic(), conf.current()
        asked = leases.held(run).values_list("cancel_requested", flat=True)
        cancelled = self.heartbeat.insist(asked.first)
        if cancelled is None:
            log.warning("Run %s lost its lease, so its process was killed.", run.pk)
            self.child.kill()
            return False
        if self.stopping.is_set() and not self.started:
            self.child.kill()
            leases.requeue(leases.held(run))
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
            self.heartbeat.insist(partial(continuations.suspend, run, outcome))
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
