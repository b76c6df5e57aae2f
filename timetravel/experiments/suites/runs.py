"""Runs of a suite. They have a thread and a child of their own, and take none of the workers."""

import logging
import threading
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import closing
from typing import Any

from django.db import IntegrityError, connection, transaction
from django.db.models.functions import Now
from django.utils import timezone

from timetravel import conf
from timetravel.accounts.masking import masks_for
from timetravel.accounts.permissions import Permission, require
from timetravel.audit.events import Actor, Event
from timetravel.audit.log import record
from timetravel.errors import Conflict, Invalid, TimetravelError
from timetravel.formats.trace import Trace
from timetravel.models import Case, CaseResult, Suite, SuiteRun, Thread
from timetravel.runner.protocol.cases import Definition, Observation, job_of
from timetravel.runner.protocol.forks import ThreadJob
from timetravel.runner.protocol.jobs import GraphInfo, GraphSpec, Unbuilt
from timetravel.runner.protocol.messages import JobRequest
from timetravel.runs.graphs.setup import (
    configured_defaults,
    lines_for_context,
    lines_for_nodes,
    note_nodes,
)
from timetravel.runs.process import ChildDied, GraphFailed, RunnerProcess
from timetravel.runs.queue import Heartbeat, lease_end
from timetravel.runs.supervisor import JobFailed, JobKilled, Supervisor

from .results import Report, judge
from .storage import encode, pack

log = logging.getLogger(__name__)

Status = SuiteRun.Status
Progress = Callable[[str, Report], None]
KEPT_RUNS = 20
_POLL = 0.5
_MIN_LEASE = 120
_NICENESS = 5  # a decision on a live thread comes first


class Stopped(Exception):
    """The run was cancelled, or its server is shutting down."""


class CaseRunner:
    """Runs cases one after another, in a process that loads the code as it is now.

    `named` are the graphs that the cases name. `wanted` is asked often whether to go on.
    """

    def __init__(
        self,
        specs: Sequence[GraphSpec],
        named: Collection[str],
        wanted: Callable[[], bool] = lambda: True,
    ) -> None:
        self._specs = {spec.name: spec for spec in specs}
        if len(specs) == len(set(named)) == 1:  # `--graph app.py:graph` needs no name
            self._specs = dict.fromkeys(named, specs[0])
        self._wanted = wanted
        self._host = RunnerProcess(storeless=True, niceness=_NICENESS)
        self._infos: dict[str, GraphInfo | str] = {}
        self._code: dict[str, Any] = {}
        # What kept cases from running, by graph: nodes' code by path, and fields of the context.
        self.unclassified: dict[str, dict[str, str]] = {}
        self._unsure: dict[str, list[str]] = {}

    def close(self) -> None:
        self._host.close()

    def describe(self, graph: str, sample: Callable[[], ThreadJob] | None = None) -> GraphInfo:
        """Describe a graph. Raises `Invalid` if it does not import, which is tried only once.

        `sample` gives a thread, for a factory that needs the config of one.
        """
        if graph not in self._specs:
            raise Invalid(
                f"The graph {graph!r} is not among those given ({', '.join(self._specs)}). "
                f"Name it with --graphs, or with --graph {graph}=module:attr."
            )
        if graph not in self._infos:
            try:
                found = self._ask(JobRequest("describe", self._specs[graph]))
                if isinstance(found, Unbuilt) and sample:
                    found = self._ask(JobRequest("describe", self._specs[graph], (sample(),)))
            except GraphFailed as error:
                found = f"The graph {graph} did not load: {error}"
            if isinstance(found, Unbuilt):  # another case's config may suit it
                raise Invalid(f"The factory of the graph {graph} raised {found.error}")
            self._infos[graph] = found
        if isinstance(info := self._infos[graph], str):
            raise Invalid(info)
        return info

    def run(self, case: dict[str, Any], allowed: list[str] | None = None) -> Report:
        """Run a case. For one from a file, give the further classes that it is `allowed`."""
        definition, config = Definition.read(case), conf.current().experiments
        try:
            self._code = self.describe(case["graph"], lambda: job_of(case).as_origin()).code
        except Invalid as error:
            return Report(problem=str(error))
        spec = self._specs[case["graph"]]
        case = case | {
            "safe_nodes": [*case["safe_nodes"], *config.safe_nodes],
            "context_defaults": [*case["context_defaults"], *configured_defaults(spec.name)],
            "guarded_nodes": [*case["guarded_nodes"], *config.guarded_nodes],
            "safe_tools": [*case["safe_tools"], *config.safe_tools],
        }
        began = time.monotonic()
        try:
            seen = self._ask(JobRequest("case", spec, (case, allowed)), definition.timeout)
        except GraphFailed as error:
            seen = Observation(problem=str(error), traceback=error.traceback, code=self._code)
        if seen.left_running:
            self.close()
        self.unclassified.setdefault(case["graph"], {}).update(seen.unclassified)
        if seen.unsure_context:
            self._unsure.setdefault(spec.name, []).extend(seen.unsure_context)
        report = judge(definition, Trace(**case["baseline"]), seen, time.monotonic() - began)
        report.needs_setup = seen.needs_setup
        return report

    def lines_to_add(self) -> list[str]:
        """The settings for want of which cases could not run."""
        paths = [path for nodes in self.unclassified.values() for path in nodes]
        lines = lines_for_nodes(paths) if paths else []
        for graph, fields in self._unsure.items():
            lines += lines_for_context(graph, fields)
        return lines

    def _ask(self, job: JobRequest, timeout: float = 0) -> Any:
        if not self._wanted():
            raise Stopped
        try:
            child = self._host.child(job.spec.python if job.spec else "")
            return _CaseSupervisor(timeout, self._wanted).follow(child, job)
        except JobFailed as error:
            raise GraphFailed(str(error), error.traceback) from None
        except (JobKilled, ChildDied) as error:
            if not self._wanted():
                raise Stopped from None
            raise GraphFailed(str(error)) from None


class _CaseSupervisor(Supervisor):
    """Counts a case's timeout from the moment that its first node is about to run."""

    def __init__(self, timeout: float, wanted: Callable[[], bool]) -> None:
        super().__init__(conf.current().load_timeout, wanted)
        self._timeout, self._loading = timeout, True

    def on_start(self, code: dict[str, Any]) -> bool:
        self._loading = False
        self.restart_clock(self._timeout)
        return True

    def too_late(self) -> str:
        if self._loading:
            return f"It was not ready within {self.limit:g} seconds."
        return f"It took more than {self.limit:g} seconds, and was killed."


def start_run(*, actor: Actor, suite: Suite, here: bool = False) -> SuiteRun:
    """Queue a run for a server, or with `here` lease it for the caller to `perform`."""
    require(actor, Permission.EXPERIMENT, suite.source)
    sweep()
    try:
        with transaction.atomic():
            if not (cases := list(suite.cases.values_list("pk", flat=True))):
                raise Invalid(f"The suite {suite} has no cases yet.")
            run = suite.runs.create(
                actor_name=actor.name,
                status=Status.RUNNING if here else Status.QUEUED,
                lease_until=lease_end(_lease_seconds()),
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


def _lease_seconds() -> float:
    return max(conf.current().lease, _MIN_LEASE)


def _end(run: SuiteRun, status: str, error: str = "") -> bool:
    active = SuiteRun.objects.filter(pk=run.pk, status__in=SuiteRun.ACTIVE)
    return bool(active.update(status=status, error=error, finished_at=timezone.now()))


def sweep() -> None:
    """Cancel the runs whose lease has run out."""
    for run in SuiteRun.objects.filter(status=Status.RUNNING, lease_until__lt=Now()):
        _end(run, Status.CANCELLED, "The process that ran it is gone.")


def take_next_suite_run() -> SuiteRun | None:
    for run in SuiteRun.objects.filter(status=Status.QUEUED).order_by("pk")[:10]:
        queued = SuiteRun.objects.filter(pk=run.pk, status=Status.QUEUED)
        if queued.update(status=Status.RUNNING, lease_until=lease_end(_lease_seconds())):
            return run
    return None


def perform(
    run: SuiteRun,
    specs: Sequence[GraphSpec],
    stop: threading.Event | None = None,
    progress: Progress = lambda name, report: None,
) -> list[str]:
    """Run the cases, and give the settings for want of which some could not run."""
    graphs = set(run.results.values_list("case__graph", flat=True))
    leased = SuiteRun.objects.filter(pk=run.pk, status=Status.RUNNING)

    def wanted() -> bool:
        return not (stop and stop.is_set()) and leased.exists()

    try:
        with (
            Heartbeat(leased, seconds=_lease_seconds()),
            closing(CaseRunner(specs, graphs, wanted)) as runner,
        ):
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


def _run_case(run: SuiteRun, key: int, runner: CaseRunner, progress: Progress) -> None:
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
        report=encode(report.dump(), case.thread),
    )
    progress(case.name, report)


def serve_suites(specs: Sequence[GraphSpec], stop: threading.Event) -> None:
    """A server's thread for suites: one run at a time, until `stop` is set."""
    while not stop.wait(_POLL):
        try:
            sweep()
            if specs and (run := take_next_suite_run()):
                perform(run, specs, stop)
        except Exception:
            log.exception("A suite's run hit a fault.")
            connection.close()
    connection.close()
