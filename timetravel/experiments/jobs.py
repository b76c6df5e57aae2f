"""An experiment's run, from the worker's side: its job, and archiving what it saves."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import msgpack
from django.db import transaction
from django.db.models import QuerySet
from django.utils import timezone

from timetravel import conf
from timetravel.accounts.masking import masked_field
from timetravel.accounts.permissions import Permission
from timetravel.archive.changes import Offer
from timetravel.archive.graph_match import Catalog
from timetravel.archive.history import (
    ArchivedHistory,
    inherited_rows,
    rows_for,
    steps_of,
    turn_metadata,
)
from timetravel.archive.status import lock_threads
from timetravel.archive.writer import write_offers, write_rows
from timetravel.errors import Conflict
from timetravel.formats.outline import LISTING
from timetravel.formats.rows import CheckpointRow, Encoded, Key, pack
from timetravel.models import Experiment, Run, Thread
from timetravel.runner.protocol.forks import BlockedCallChoice, Fork, ForkJob, ForkOutcome, Guards
from timetravel.runner.protocol.jobs import GraphSpec
from timetravel.runner.protocol.messages import JobRequest
from timetravel.runs.finish import end
from timetravel.runs.graphs.setup import GraphSetup, note_nodes
from timetravel.runs.kinds import NODE_KILLED, RunGone, RunKind
from timetravel.runs.process import Child, RunnerProcess
from timetravel.runs.queue import leased_run
from timetravel.runs.supervisor import StopReason

from .recordings import recordings_from

# An experiment that is told to stop has this long to reach the end of its step.
_GRACE = 2.0


def ancestors_of(thread: Thread, key: Key) -> Iterator[tuple[Thread, Key]]:
    """The place itself, then where its experiment was forked from, and so on to the real thread."""
    yield thread, key
    experiments = Experiment.objects.select_related("origin__source")
    while found := experiments.filter(thread=thread).first():
        thread = found.origin
        yield thread, found.key


def guards_with_recordings(graph: str, thread: Thread, key: Key) -> Guards:
    """A run's guards. What the graph that wrote the thread guards stays so in other versions."""
    setup = GraphSetup.named(graph)
    guards = setup.guards()
    for earlier, start in ancestors_of(thread, key):
        if wrote := Catalog().match(earlier).graph:
            guards.nodes.extend(sorted({*wrote.info.get("guarded_nodes", ())} - {*guards.nodes}))
            for path, answer in GraphSetup(wrote).node_answers.items():
                if answer == "guarded":
                    guards.answers.setdefault(path, answer)
        history, wanted = ArchivedHistory(earlier), partial(setup.may_block, guards)
        guards.recordings.extend(recordings_from(history, start, wanted, setup.nodes))
    return guards


def fork_job(thread: Thread, start: Key | None, **options: Any) -> ForkJob:
    """A job with the thread's rows, its metadata and its source's breakpoints."""
    history, source = ArchivedHistory(thread), thread.source.origin or thread.source
    place = start or thread.head
    if place is None or history.stored(place) is None:
        raise Conflict("The checkpoint is no longer in the archive.")
    checkpoints, writes = rows_for(history, start)
    return ForkJob(
        start=start,
        checkpoints=[_with_past(history, row) for row in checkpoints],
        writes=writes,
        metadata=turn_metadata(history, place),
        interrupt_before=source.interrupt_before,
        interrupt_after=source.interrupt_after,
        **options,
    )


def _with_past(history: ArchivedHistory, row: CheckpointRow) -> CheckpointRow:
    """A row from a server's API with `Listing.past`, since it does not say which joins wait."""
    outline = history.outline(row.key)
    if not (outline and outline.listing):
        return row
    steps, past = steps_of(history.thread), list[list[str]]()
    step = steps[row.key]
    while parent := steps.get(step.parent):
        if step.origin == "update" or step.step != (parent.step or 0) + 1:
            return row
        past.append(step.summary.get("nodes", []))
        step = parent
    if step.parent_id or step.step != -1:
        return row
    body = msgpack.unpackb(row.body.data)
    body[LISTING]["past"] = past[::-1]
    return replace(row, body=Encoded("msgpack", pack(body)))


def _memory_of(thread: Thread) -> Encoded | None:
    found = Experiment.objects.filter(thread=thread).first()
    return found.stored_memory if found else None


def experiment_job(run: Run, experiment: Experiment) -> ForkJob:
    """The job of a first run or, if the request has `answers`, of one that continues."""
    continues = "answers" in run.request
    pacing = run.request.get("pacing", {})
    return fork_job(
        run.thread if continues else experiment.origin,
        None if continues else experiment.key,
        thread_id=run.thread.thread_id,
        origin_thread_id=experiment.real_thread.thread_id,
        name=experiment.name,
        run_id=run.pk,
        fork=Fork(**experiment.fork | pacing),
        guards=guards_with_recordings(run.graph, experiment.origin, experiment.key),
        context_defaults=GraphSetup.named(run.graph).context_defaults,
        step_limit=experiment.step_limit,
        memory=experiment.stored_memory if continues else _memory_of(experiment.origin),
        answers=run.request.get("answers", {}),
        choices={key: BlockedCallChoice(**v) for key, v in run.request.get("verdicts", {}).items()},
    )


class ExperimentKind(RunKind):
    """An experiment's run. Its process has no store, so the worker archives what it saves."""

    experiment: Experiment | None = None

    @staticmethod
    def permission(run: Run) -> Permission:
        return Permission.EXPERIMENT

    def carry_out(self, spec: GraphSpec, host: RunnerProcess) -> None:
        with suppress(Thread.DoesNotExist):  # it was deleted meanwhile
            super().carry_out(spec, host)

    def build_job(self, spec: GraphSpec) -> JobRequest:
        found = Experiment.objects.filter(run=self.run).select_related("origin__source", "root")
        self.run.require_readable()
        if (experiment := found.first()) is None:
            raise RunGone  # it was deleted, and its run with it
        experiment.require_readable()
        self.experiment = experiment
        return JobRequest("fork", spec, (experiment_job(self.run, experiment),))

    def follow(self, child: Child, job: JobRequest) -> Any:
        self.restart_clock(conf.current().load_timeout)  # its own time counts from its start
        return super().follow(child, job)

    @property
    def grace(self) -> float:
        return min(_GRACE, conf.current().stop_grace)

    def too_late(self) -> str:
        return f"It reached its timeout of {self.limit:g} s."

    def on_shutdown(self) -> None:
        self.stop(Run.Status.CANCELLED, "The server was shut down.")

    def on_start(self, code: dict[str, Any]) -> bool:
        run, experiment = self.run, self.experiment
        assert experiment is not None
        if "answers" not in run.request:
            origin = ArchivedHistory(experiment.origin)
            for page in inherited_rows(origin, experiment.key, run.thread.thread_id):
                with self._locked():
                    write_rows(run.thread.source, page, whole=())
        with self._locked():
            run.started_at, run.result = timezone.now(), {"code": code}
            leased_run(run).update(started_at=run.started_at, result=run.result)
            Experiment.objects.filter(run=run).update(
                code=code, ending="", holds_codec="", holds=b""
            )
        self.restart_clock(experiment.timeout)
        return True

    def on_rows(self, offers: list[Offer]) -> None:
        with self._locked():
            write_offers(self.run.thread.source, offers)

    def finish(self, outcome: ForkOutcome) -> None:
        run, status, error = self.run, str(outcome.status), outcome.error
        if outcome.left_running:
            self.child.kill()
        ending = outcome.ending or ("stopped" if status == "stopped" else "error")
        if status == "stopped":
            status, cause = self.stop_reason or (Run.Status.CANCELLED, "")
            error = f"{cause} It stopped between two steps.".strip()
        result = self._result(outcome)
        with self._locked():
            if run.started_at and outcome.memory:
                blocked = outcome.stored_blocked or Encoded("", b"")
                Experiment.objects.filter(run=run).update(
                    ending=ending,
                    memory_codec=outcome.memory.codec,
                    memory=outcome.memory.data,
                    holds_codec=blocked.codec,
                    holds=blocked.data,
                )
            if outcome.unclassified:
                note_nodes(run.graph, outcome.unclassified)
            end(run, status, error=error, traceback=outcome.traceback, result=result)

    def _result(self, outcome: ForkOutcome) -> dict[str, Any]:
        names = "field", "code", "notes", "next", "ending", "path", "effects", "not_entered"
        result = {name: getattr(outcome, name) for name in names}
        result |= {"unclassified": [*outcome.unclassified], "unsure": outcome.unsure_context}
        return {name: value for name, value in result.items() if value}

    def refusal(self, error: str, traceback: str) -> ForkOutcome:
        return ForkOutcome("refused", error, traceback)

    def end_unstarted(self, status: str, error: str) -> None:
        end(self.run, status, error=error)

    def on_died_unstarted(self, cause: str) -> None:
        self.end_unstarted(Run.Status.REFUSED, cause)

    def on_killed(self, reason: StopReason) -> None:
        how = NODE_KILLED if self.started else "Nothing ran."
        end(self.run, reason.status, error=f"{reason.cause} {how}")

    @classmethod
    def recover(cls, run: Run, cause: str, *, only: QuerySet[Run] | None = None) -> None:
        end(run, Run.Status.FAILED, only=only, error=cause)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """A transaction with the thread's lock. Writing to a deleted thread would bring it back."""
        with transaction.atomic():
            found = lock_threads(Thread.objects.filter(pk=self.run.thread_id))
            if not (found and leased_run(self.run).exists()):
                raise RunGone
            yield


class ForkPreviewKind(ExperimentKind):
    """What a fork would change, and where it would go next. It never asks to start."""

    def build_job(self, spec: GraphSpec) -> JobRequest:
        run = self.run
        run.require_readable()
        key = Key(*run.request["place"])
        *_, (real, _) = ancestors_of(run.thread, key)
        job = fork_job(
            run.thread,
            key,
            thread_id="experiment-preview",
            origin_thread_id=real.thread_id,
            fork=Fork(**run.request["fork"]),
            context_defaults=GraphSetup.named(run.graph).context_defaults,
            run_id=run.pk,
            memory=_memory_of(run.thread),
        )
        return JobRequest("preview_fork", spec, (job,))

    def _result(self, outcome: ForkOutcome) -> dict[str, Any]:
        source = self.run.thread.source
        changes = {
            name: {side: masked_field(name, value, source) for side, value in sides.items()}
            for name, sides in outcome.changes.items()
        }
        return super()._result(outcome) | ({"changes": changes} if changes else {})
