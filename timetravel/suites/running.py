"""Runs of a suite. They have a thread and a child of their own, and take none of the workers."""

import datetime as dt
import logging
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import closing

from django.db import IntegrityError, connection, transaction
from django.utils import timezone

from timetravel import conf
from timetravel.access.masking import masks_for
from timetravel.access.permissions import Permission, require
from timetravel.audit.actors import Actor
from timetravel.audit.chain import record
from timetravel.audit.events import Event
from timetravel.errors import Conflict, Invalid, TimetravelError
from timetravel.executor.graph_setup import note_nodes
from timetravel.graphs.jobs import GraphSpec
from timetravel.models import Thread
from timetravel.models.suites import Case, CaseResult, Suite, SuiteRun

from .jobs import job_of
from .judging import Report
from .keeping import keep
from .packing import pack
from .runner import Runner, Stopped

log = logging.getLogger(__name__)
Status = SuiteRun.Status
KEPT_RUNS = 20
_POLL = 0.5
Progress = Callable[[str, Report], None]


def start_run(*, actor: Actor, suite: Suite, here: bool = False) -> SuiteRun:
    """Queue a run for a server, or with `here` hold it for the caller to `perform`."""
    require(actor, Permission.EXPERIMENT, suite.source)
    sweep()
    try:
        with transaction.atomic():
            if not (cases := list(suite.cases.values_list("pk", flat=True))):
                raise Invalid(f"The suite {suite} has no cases yet.")
            run = suite.runs.create(
                actor_name=actor.name,
                status=Status.RUNNING if here else Status.QUEUED,
                lease_until=_until(),
            )
            CaseResult.objects.bulk_create(CaseResult(run=run, case_id=key) for key in cases)
            old = list(suite.runs.order_by("-pk").values_list("pk", flat=True)[KEPT_RUNS:])
            suite.runs.filter(pk__in=old).delete()
            details = {"suite": suite.name, "suite_run": run.pk, "cases": len(cases)}
            record(Event.SUITE_RUN, actor=actor, source=suite.source, details=details)
    except IntegrityError:
        raise Conflict(f"{suite} is already being run. Wait for that run, or cancel it.") from None
    return run


def cancel_run(*, actor: Actor, run: SuiteRun) -> None:
    require(actor, Permission.EXPERIMENT, run.suite.source)
    if not _end(run, Status.CANCELLED, f"It was cancelled by {actor.name}."):
        raise Conflict("This run has already ended.")


def _until() -> dt.datetime:
    return timezone.now() + dt.timedelta(seconds=max(conf.current().lease, 120))


def _end(run: SuiteRun, status: str, error: str = "") -> bool:
    active = SuiteRun.objects.filter(pk=run.pk, status__in=SuiteRun.ACTIVE)
    return bool(active.update(status=status, error=error, finished_at=timezone.now()))


def sweep() -> None:
    for run in SuiteRun.objects.filter(status=Status.RUNNING, lease_until__lt=timezone.now()):
        _end(run, Status.CANCELLED, "The process that ran it is gone.")


def claim() -> SuiteRun | None:
    for run in SuiteRun.objects.filter(status=Status.QUEUED).order_by("pk")[:10]:
        queued = SuiteRun.objects.filter(pk=run.pk, status=Status.QUEUED)
        if queued.update(status=Status.RUNNING, lease_until=_until()):
            return run
    return None


class _Lease:
    """Called often, it says whether the run is still wanted, and keeps it from the sweep."""

    def __init__(self, run: SuiteRun, stop: threading.Event) -> None:
        self.held = SuiteRun.objects.filter(pk=run.pk, status=Status.RUNNING)
        self.stop, self.renewed = stop, time.monotonic()

    def __call__(self) -> bool:
        if time.monotonic() > self.renewed + 10:
            self.renewed = time.monotonic()
            self.held.update(lease_until=_until())
        return not self.stop.is_set() and self.held.exists()


def perform(
    run: SuiteRun,
    specs: Sequence[GraphSpec],
    stop: threading.Event | None = None,
    progress: Progress = lambda name, report: None,
) -> list[str]:
    """Run the cases, and give the settings for want of which some could not run."""
    graphs = set(run.results.values_list("case__graph", flat=True))
    lease = _Lease(run, stop or threading.Event())
    try:
        with closing(Runner(specs, graphs, lease)) as runner:
            for key in list(run.results.order_by("case").values_list("case", flat=True)):
                _run_case(run, key, runner, progress)
        for graph, nodes in runner.unclassified.items():
            note_nodes(graph, nodes)
        statuses = set(run.results.values_list("status", flat=True))
        _end(run, Status.PASSED if statuses == {CaseResult.Status.PASSED} else Status.FAILED)
    except (Stopped, KeyboardInterrupt) as error:
        _end(run, Status.CANCELLED, "The process that ran it was stopped.")
        if not isinstance(error, Stopped):
            raise
        return []
    except Exception:
        _end(run, Status.FAILED, "timetravel hit a fault, which is in its log.")
        raise
    return runner.lines_to_add()


def _run_case(run: SuiteRun, key: int, runner: Runner, progress: Progress) -> None:
    try:
        case = Case.objects.select_related("thread__source__origin").get(pk=key)
        try:
            info = runner.describe(case.graph, lambda: job_of(pack(case)).as_origin())
            report = runner.run(pack(case, info.guarded_nodes))
        except TimetravelError as error:
            report = Report(problem=str(error))
    except (Case.DoesNotExist, Thread.DoesNotExist):
        return  # it was deleted or erased, and its result with it
    run.results.filter(case=case).update(
        revision=case.revision,
        status=report.status,
        # An encrypted thread's values stay in the report, which is encrypted too.
        headline="" if case.thread.encrypted else report.headline(masks_for(case.thread.source)),
        code=report.code,
        seconds=report.seconds,
        report=keep(report.dump(), case.thread),
    )
    progress(case.name, report)


def serve_suites(specs: Sequence[GraphSpec], stop: threading.Event) -> None:
    """A server's thread for suites: one run at a time, until `stop` is set."""
    while not stop.wait(_POLL):
        try:
            sweep()
            if specs and (run := claim()):
                perform(run, specs, stop)
        except Exception:
            log.exception("A suite's run hit a fault.")
            connection.close()
    connection.close()
