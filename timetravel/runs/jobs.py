"""What decisions and live actions share on the worker: their jobs, and the gate to the store."""

import logging
import math
import threading
from abc import abstractmethod
from dataclasses import asdict
from functools import partial
from typing import Any

from django.db import transaction
from django.db.models import QuerySet

from timetravel import conf
from timetravel.archive import open_reviews
from timetravel.archive.graph_match import Catalog
from timetravel.archive.history import ArchivedHistory, delta_ancestors, turn_metadata
from timetravel.archive.status import lock_thread
from timetravel.archive.store_claims import claimant_of
from timetravel.errors import Conflict
from timetravel.formats.rows import Key
from timetravel.formats.store_claims import stored_claim
from timetravel.models import Review, Run, Thread
from timetravel.runner.protocol import messages
from timetravel.runner.protocol.jobs import GraphSpec, LiveJob, OperateJob, Outcome, Pause
from timetravel.runner.protocol.messages import ArchiveAccess, JobRequest, StoreAccess
from timetravel.runs.graphs.setup import GraphSetup
from timetravel.runs.live_actions.preconditions import why_not_live
from timetravel.sources.backends import address_of
from timetravel.sources.sync import sync_thread

from . import queue
from .finish import catch_up, end, with_any_repeat
from .kinds import NODE_KILLED, RunKind
from .supervisor import StopReason

log = logging.getLogger(__name__)
Status = Run.Status
_PAIRED_SINCE = "The source was given its server just now, so nothing ran. Ask again."


def build_job(
    run_id: int, review: Review, history: ArchivedHistory, graph: str = "", **request: Any
) -> LiveJob:
    """A job at a review's pause. Raises Conflict if the thread no longer waits there.

    The set-up that applies is that of `graph`: by default, the one that wrote the thread.
    """
    if not open_reviews.is_pending(review, history):
        why = Review.Closure(open_reviews.why_closed(review, history)).label
        raise Conflict(f"The thread has moved on since this was reviewed. {why}.")
    graph = graph or str(Catalog().match(review.thread).graph or "")
    heads, pause = history.standing.heads, _pause(review, history)
    return _job(run_id, review.thread, graph, history, heads, at=pause, **request)


def job_at(
    run: Run, history: ArchivedHistory, heads: list[Key], at: Key, **request: Any
) -> LiveJob:
    """A job at a checkpoint, for the run's thread. The rows may be those of an experiment."""
    return _job(run.pk, run.thread, run.graph, history, heads, at=at, **request)


def _job(
    run_id: int,
    thread: Thread,
    graph: str,
    history: ArchivedHistory,
    heads: list[Key],
    **request: Any,
) -> LiveJob:
    keys = [*heads, *(key for head in heads for key in delta_ancestors(history, head))]
    return LiveJob(
        run_id=run_id,
        thread_id=thread.thread_id,
        heads=dict(heads),
        checkpoints=[row for key in keys if (row := history.row(key))],
        writes=[write for key in keys for write in history.writes(key)],
        metadata=turn_metadata(history, heads[0]),
        interrupt_before=thread.source.interrupt_before,
        interrupt_after=thread.source.interrupt_after,
        context_defaults=GraphSetup.named(graph).context_defaults,
        **request,
    )


def _pause(review: Review, history: ArchivedHistory) -> Pause:
    question = open_reviews.question_of(review, history)
    if question is None:
        return Pause("breakpoint", review.ns, review.checkpoint_id, review.node)
    return Pause.at_question(question, review.node)


class LiveKind(RunKind):
    """A run that changes a live thread, or previews such a change.

    Its start is committed before its first write or node, and each write waits until the lease is
    known to stand. Once nodes run, only a person's cancellation or a configured timeout kills it.
    """

    def __init__(self, run: Run, stopping: threading.Event, heartbeat: queue.Heartbeat) -> None:
        super().__init__(run, stopping, heartbeat)
        self._continues, self._suspending = run.suspended, False

    @staticmethod
    @abstractmethod
    def job_for(run: Run) -> LiveJob | OperateJob:
        """Raises Conflict if the thread is no longer as the person saw it."""

    @staticmethod
    @abstractmethod
    def proven(run: Run, history: ArchivedHistory) -> str:
        """The status that the store proves for a run that was lost, or else unknown.

        An unchanged store proves nothing where a node ran: it may have paid before the save.
        """

    def build_job(self, spec: GraphSpec) -> JobRequest:
        run = self.run
        if not run.live:
            return JobRequest("preview", spec, (self.job_for(run),))
        if reason := why_not_live(run.thread):
            raise Conflict(reason)
        sync_thread(run.thread)
        # Reading may have shown that a server runs the thread.
        thread = Thread.objects.select_related("source").get(pk=run.thread_id)
        if reason := why_not_live(thread) or (thread.source.server_url and _PAIRED_SINCE):
            raise Conflict(reason)
        job = _continuation(run) if run.suspended else self.job_for(run)
        return JobRequest("live", spec, (job,), _store_of(run), claimant_of(run))

    @property
    def limit(self) -> float:
        config = conf.current()
        return config.run_timeout or (math.inf if self.started else config.overdue_after)

    @property
    def grace(self) -> float:
        return conf.current().stop_grace

    def on_start(self, code: dict[str, Any]) -> bool:
        # The lease is checked again, as the commit may have been long ago if this process froze.
        return self.heartbeat.insist(partial(self._commit_start, code)) and self.on_write()

    def _commit_start(self, code: dict[str, Any]) -> bool:
        if self.started:  # an earlier try broke off, and may yet have been committed
            self.run.refresh_from_db(fields=["started_at", "request", "result"])
            if self.started:
                return True
        return (queue.go_on if self._continues else queue.start)(self.run, code)

    def on_write(self) -> bool:
        return self.heartbeat.permit(self.child.fence)

    def on_shutdown(self) -> None:
        if not self._suspending:
            self._suspending = True
            self.child.send(messages.SuspendRequest())
            log.warning(
                "Waiting for run %s to finish its node. A second signal kills it.", self.run.pk
            )

    def finish(self, outcome: Outcome) -> None:
        run, status, error = self.run, str(outcome.status), outcome.error
        if run.live:
            # A refusal may mean that the store lost rows, which only a full read shows.
            catch_up(run, full=outcome.status == "refused" and not outcome.field)
        if outcome.status == "stopped":
            if self.stop_reason is None:
                self.heartbeat.insist(partial(queue.suspend, run, outcome))
                return
            status = self.stop_reason.status
            error = f"{self.stop_reason.cause} It stopped between two steps."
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

    def refusal(self, error: str, traceback: str) -> Outcome:
        return Outcome("refused", error, traceback)

    @transaction.atomic
    def end_unstarted(self, status: str, error: str, **details: Any) -> None:
        if self._continues:  # it has had its effects, so it cannot count as refused
            status = Status.CANCELLED if status == Status.REFUSED else status
            error = f"It stopped between two steps for a restart, and did not go on. {error}"
        elif self.started:  # it got no further than its store claim, so the step was not tried
            lock_thread(self.run.thread_id)
            queue.leased_run(self.run).update(started_at=None)
        end(self.run, status, error=error, **details)

    def on_died_unstarted(self, cause: str) -> None:
        self.end_unstarted(Status.REFUSED, f"{cause} Nothing was written.")

    def on_killed(self, reason: StopReason) -> None:
        if self.started:
            self.recover(self.run, f"{reason.cause} {NODE_KILLED}")
        else:
            self.end_unstarted(reason.status, f"{reason.cause} Nothing was written.")

    @classmethod
    def recover(cls, run: Run, cause: str, *, only: QuerySet[Run] | None = None) -> None:
        """The run is unknown, unless the store proves its outcome."""
        catch_up(run)
        status = cls.proven(run, ArchivedHistory(Thread.objects.get(pk=run.thread_id)))
        if status == Status.UNKNOWN:
            end(run, status, only=only, error=f"{cause} Its node may have had its effect.")
            return
        result = {"warnings": [f"{cause} The outcome was read from the store."]}
        end(run, status, only=only, result=result, error=cause if status == Status.FAILED else "")


def _store_of(run: Run) -> StoreAccess | ArchiveAccess:
    source = run.thread.source
    if source.capabilities.is_store:
        return ArchiveAccess(source.name, run.lease)
    return StoreAccess(address_of(source).target, source.schema)


def _continuation(run: Run) -> OperateJob:
    """The job of a suspended run: it goes on from where it stopped, if nobody has touched that."""
    history = ArchivedHistory(Thread.objects.get(pk=run.thread_id))
    head, standing = Key("", run.request["suspended_at"]), history.standing
    untouched = standing.heads == [head] and standing.stops
    if not untouched or stored_claim(history, head).number:
        raise Conflict("Something else has moved the thread since.")
    return OperateJob(job_at(run, history, [head], head, action="resume"))
