"""Seeing one claimed run through, from the worker's side."""

import logging
import threading
import time
from dataclasses import asdict
from functools import partial
from typing import Any

from timetravel import conf
from timetravel.errors import TimetravelError
from timetravel.graphs.jobs import GraphSpec, Outcome
from timetravel.models import Run, Source
from timetravel.sources.opening import address_of
from timetravel.sources.sync import sync_thread

from . import leases, operating
from .ending import catch_up, end, end_lost
from .experimenting import perform_experiment
from .heartbeat import Heartbeat
from .hosting import Host
from .preparing import job_for_run
from .processes import Child, ChildDied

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
        try:
            request = _request(run, spec)
        except TimetravelError as error:
            end(run, Status.REFUSED, error=str(error))
            return
        child = host.child
        try:
            child.send(*request)
            _Supervisor(run, child, stopping, heartbeat).follow()
        except ChildDied as error:
            if run.started_at:
                end_lost(run, str(error))
            else:
                end(run, Status.REFUSED, error=f"{error} Nothing was written.")
        except BaseException:
            child.kill()  # nobody is left to grant its writes; the sweep will end the run
            raise


def _request(run: Run, spec: GraphSpec) -> tuple[Any, ...]:
    if run.kind == Run.Kind.OPERATION:
        return operating.request(run, spec)
    if not run.live:
        return "preview", spec, job_for_run(run)
    source = run.thread.source
    if source.read_only:
        raise TimetravelError(f"The source {source} is read-only.")
    sync_thread(run.thread)
    if source.kind == Source.Kind.CHECKPOINTER:
        return "decide", spec, job_for_run(run), "archive", source.name, run.lease
    return "decide", spec, job_for_run(run), "store", address_of(source).target, source.schema


class _Supervisor:
    """Answers the child's requests to start and to write, and stops it when it must."""

    def __init__(
        self, run: Run, child: Child, stopping: threading.Event, heartbeat: Heartbeat
    ) -> None:
        self.run, self.child, self.stopping, self.heartbeat = run, child, stopping, heartbeat
        self.deadline = time.monotonic() + conf.current().run_timeout
        self.stop_status = self.stop_cause = ""
        self.kill_at = self.shutdown_at = float("inf")

    def follow(self) -> None:
        while True:
            verb, *content = self.child.receive(_TICK) or ("",)
            if verb == "done":
                return self._conclude(content[0])
            if verb == "raised" and not self.run.started_at:
                return self._conclude(Outcome("refused", *content))
            if verb == "raised":
                self.child.kill()
                raise ChildDied(f"The run broke off with {content[0]}.")
            if not self._may_go_on():
                return None
            if verb == "start" and not self.heartbeat.insist(partial(self._start, *content)):
                continue
            # Also just after the start, whose commit may have been long ago if this process froze.
            if verb and self.heartbeat.permit(self.child):
                self.child.send("go")

    def _start(self, code: dict[str, Any]) -> bool:
        if self.run.started_at:  # an earlier try broke off, and may yet have been committed
            self.run.refresh_from_db(fields=["started_at", "result"])
            if self.run.started_at:
                return True
        return leases.start(self.run, code)

    def _may_go_on(self) -> bool:
        run, now, config = self.run, time.monotonic(), conf.current()
        asked = leases.held(run).values_list("cancel_requested", flat=True)
        cancelled = self.heartbeat.insist(asked.first)
        if cancelled is None:
            log.warning("Run %s lost its lease, so its process was killed.", run.pk)
            self.child.kill()
            return False
        if self.stopping.is_set():
            if not run.started_at:
                self.child.kill()
                leases.held(run).update(status=Status.QUEUED, lease="", lease_until=None)
                return False
            self.shutdown_at = min(self.shutdown_at, now + config.stop_grace)
        if cancelled:
            self._stop(Status.CANCELLED, "It was cancelled.")
        elif now > self.deadline:
            self._stop(Status.TIMED_OUT, f"It took more than {config.run_timeout:g} seconds.")
        elif now > self.shutdown_at:
            self._stop(Status.CANCELLED, "The server was shut down.")
        if self.stop_status and not run.started_at:
            self.child.kill()
            end(run, self.stop_status, error=f"{self.stop_cause} Nothing was written.")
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
        status, error = str(outcome.status), outcome.error
        if outcome.status == "stopped":
            status = self.stop_status or Status.CANCELLED
            error = f"{self.stop_cause} It stopped between two steps.".strip()
        if self.run.live:
            # A refusal may mean that the store lost rows, which only a full read shows.
            catch_up(self.run, full=outcome.status == "refused" and not outcome.field)
        found = {
            "field": outcome.field,
            "warnings": list(outcome.warnings),
            "rehearsal": outcome.rehearsal and not self.run.live and asdict(outcome.rehearsal),
        }
        result = {name: value for name, value in found.items() if value} | outcome.details
        end(self.run, status, error=error, traceback=outcome.traceback, result=result)
