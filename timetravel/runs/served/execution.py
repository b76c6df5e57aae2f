"""Carrying out a run through its thread's server: sending it once, and following it to its end.

The request that makes the server's run is never repeated. After a lost reply or a restart, the run
is found again by its mark, and a run that is not found is unknown.
"""

import datetime as dt
import logging
import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from functools import cached_property
from itertools import takewhile
from typing import Any, cast

from django.db import transaction
from django.utils import timezone

from timetravel import conf
from timetravel.archive import open_reviews
from timetravel.archive.history import ArchivedHistory, Step, Steps
from timetravel.archive.status import lock_thread
from timetravel.archive.store_claims import claim_token, claimant_of
from timetravel.errors import Conflict, Invalid, SourceError, TimetravelError
from timetravel.formats.channels import CLAIM_TAG, RUN_TAG
from timetravel.formats.rows import Key
from timetravel.formats.tasks import Task
from timetravel.models import Review, Run, Source, Thread
from timetravel.runner.protocol.jobs import Ending, LiveJob, Rehearsal
from timetravel.runs import queue
from timetravel.runs.finish import catch_up, end, with_any_repeat
from timetravel.runs.jobs import LiveKind
from timetravel.runs.kinds import RunGone, kind_of
from timetravel.runs.live_actions.preconditions import why_not_live
from timetravel.sources.agent_servers.connection import Server, ServerError
from timetravel.sources.sync import sync_thread

from . import edits
from .plan import BUSY, Plan, Planner, newest_run
from .remote import Json, RemoteRun, RemoteThread, ServerClaim

log = logging.getLogger(__name__)
Status = Run.Status

_REPLY_SECONDS = 20
# The server is asked about a run ever less often, between these.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 1.0
# What reading a reply raises, if it is not laid out as those of the tested servers are.
_MISREAD = (ValueError, LookupError, TypeError, AttributeError)
_NOT_UNDERSTOOD = "A reply of the server could not be read. The dashboard's log has the details."
_MAY_HAVE_RUN = "Its node may have had its effect."


def perform_on_server(run: Run, stopping: threading.Event) -> None:
    """Carry out or follow a run that this worker has taken."""
    with queue.Heartbeat(queue.leased_run(run)) as heartbeat, suppress(RunGone):
        ServerRun(run, stopping, heartbeat).carry_out()
    if stopping.is_set():  # the server goes on, and the next worker follows it from there
        queue.leased_run(run).update(lease_until=queue.lease_end(0.001))


class ServerRun:
    """One decision, live action or preview, on the worker that has its lease.

    Before anything is sent, the run's `request` gets what another worker needs to follow it: its
    token as `claim`, and as `server` the thread's `head`, the time of its last run (`after`), how
    many runs it has `sent`, and whether it `ends` the thread instead.
    """

    def __init__(self, run: Run, stopping: threading.Event, heartbeat: queue.Heartbeat) -> None:
        self.run, self._stopping, self._heartbeat = run, stopping, heartbeat
        self._kind = cast(type[LiveKind], kind_of(run))
        self._plan: Plan | None = None  # only the worker that sent the run has it
        self._stop_cause = ""
        self._pause = _FIRST_PAUSE

    @contextmanager
    def _connected(self) -> Iterator[RemoteThread]:
        """A new connection each time, since the source may have been given another key."""
        server = Server.of(Source.objects.get(pk=self.run.thread.source_id))
        with server.connect(reply_seconds=_REPLY_SECONDS) as connection:
            yield RemoteThread(connection, self.run.thread.thread_id)

    @cached_property
    def _mark(self) -> Json:
        return {RUN_TAG: self.run.pk, CLAIM_TAG: claim_token(self.run)}

    def carry_out(self) -> None:
        if not self.run.started_at:
            self._begin()
        if self.run.status == Status.RUNNING:
            self._follow()

    def _begin(self) -> None:
        """Send the run or make the preview, or else refuse it."""
        try:
            with self._connected() as remote:
                (self._send if self.run.live else self._preview)(remote)
        except TimetravelError as error:
            if self.run.on_server and self.run.request["server"]["sent"]:
                return
            if self.run.live:  # a refusal may mean that the thread has moved on
                catch_up(self.run)
            field = error.field if isinstance(error, Invalid) else ""
            self._end_unstarted(Status.REFUSED, str(error), {"field": field} if field else {})
        except _MISREAD:
            log.exception("Run %s met a reply that it cannot read.", self.run.pk)
            if not self.run.started_at:
                self._end_unstarted(Status.REFUSED, f"{_NOT_UNDERSTOOD} Nothing was sent.")

    def _preview(self, remote: RemoteThread) -> None:
        newest, job = newest_run(remote), self._kind.job_for(self.run)
        Planner(self.run, remote, job).plan(newest)
        live = job if isinstance(job, LiveJob) else job.live
        history = ArchivedHistory(self.run.thread)
        unfinished = [task for task in history.tasks(live.key) if not task.finished]
        waits = live.action == "resume"
        names = sorted(task.name or "?" for task in unfinished if task.scheduled and waits)
        rehearsal = Rehearsal(live.edits, names, [])
        end(self.run, Status.SUCCEEDED, result={"rehearsal": asdict(rehearsal)})

    # Sending.

    def _send(self, remote: RemoteThread) -> None:
        """Raises a TimetravelError only if the server has changed nothing."""
        run = self.run
        if reason := why_not_live(run.thread):
            raise Conflict(reason)
        self._note(claim=claim_token(run))
        self._wait_until_free(remote)
        with self._claimed(remote) as keep_claim:
            newest = newest_run(remote)
            sync_thread(run.thread)
            self._plan = plan = Planner(run, remote, self._kind.job_for(run)).plan(newest)
            found = {"head": plan.head, "after": newest.created_at.isoformat()}
            self._note(server=found | {"sent": 0, "ends": plan.ending is not None})
            if not self._heartbeat.insist(self._commit_start):
                self._check()
                raise RunGone
            if plan.ending:
                self._end_the_thread(remote, plan, plan.ending)
            elif not self._post(remote, plan, plan.command):
                keep_claim.set()

    def _wait_until_free(self, remote: RemoteThread) -> None:
        """A question is in the queue a moment before the run that asked it has ended."""
        deadline = time.monotonic() + self._patience
        with suppress(ServerError):  # the checks that follow say what is wrong
            while remote.record()["status"] == "busy" and time.monotonic() < deadline:
                self._rest()

    def _commit_start(self) -> bool:
        self.run.refresh_from_db(fields=["started_at"])  # an earlier try may have been committed
        return bool(self.run.started_at) or queue.start(self.run)

    def _note(self, **noted: Any) -> None:
        request = self.run.request | noted
        if not self._heartbeat.insist(lambda: queue.leased_run(self.run).update(request=request)):
            raise RunGone
        self.run.request = request

    def _require_lease(self) -> None:
        if not self._heartbeat.permit(lambda until: None):
            raise RunGone

    @contextmanager
    def _claimed(self, remote: RemoteThread) -> Iterator[threading.Event]:
        """Hold the claim on the thread. Set the event to keep it, for a request that may arrive.

        Another archive's claim is passed over once it has stayed for longer than its holder waits
        for a lost request. One of this archive's is left over, since this run has the lock.
        """
        claim, keep = ServerClaim(remote, claimant_of(self.run)), threading.Event()
        own = {claim_token(run) for run in self.run.thread.runs.filter(live=True)}
        holder, since = None, time.monotonic()
        while not claim.try_to_take():
            if claim.holder != holder:
                holder, since = claim.holder, time.monotonic()
            if (holder and holder.token in own) or time.monotonic() > since + 2 * self._patience:
                claim.pass_over()
                holder = None
            else:
                self._rest()
        try:
            yield keep
        finally:
            if not keep.is_set():
                claim.release()

    def _post(self, remote: RemoteThread, plan: Plan, command: Json) -> bool:
        """Send the one request. False if it is not known whether the server has the run."""
        noted = self.run.request["server"]
        self._note(server=noted | {"sent": noted["sent"] + 1})
        self._require_lease()
        try:
            made = remote.start(plan.settings, command, self._mark)
        except ServerError as error:
            if not error.may_have_acted:
                self._note(server=noted)
                raise Conflict(BUSY) if error.status == 409 else error from None
            log.warning(
                "Run %s got no reply, and is looked for by its mark: %s", self.run.pk, error
            )
            return False
        with suppress(ServerError):
            self._withdraw_if_late(remote, made)
        return True

    def _withdraw_if_late(self, remote: RemoteThread, made: RemoteRun) -> None:
        """Cancel a run that has yet to start, if the application's came and went just before it."""
        own, others = self._runs_since(remote)
        earlier = [other for other in others if other.created_at < made.created_at]
        if earlier and own and own[0].status == "pending":
            remote.cancel(made)

    def _end_the_thread(self, remote: RemoteThread, plan: Plan, ending: Ending) -> None:
        """Drop what is scheduled, and reply to open tool calls. No node runs."""
        needs_replies = edits.replies_to_open_calls(remote.state()["values"] or {}, ending)
        node = needs_replies and edits.quiet_node(remote.drawing(plan.settings["assistant_id"]))
        self._require_lease()
        try:
            remote.update(None, edits.END, self._mark)
        except ServerError as error:
            if not error.may_have_acted:
                raise Conflict(BUSY) if error.status == 409 else error from None
            return
        try:
            if replies := node and edits.replies_to_open_calls(remote.state()["values"], ending):
                remote.update(replies, str(node), self._mark)
                remote.update(None, edits.END, self._mark)
            # Aegra sets a thread's status only at the end of a run. This one finds nothing to do.
            stale = remote.on_aegra and remote.record()["status"] != "idle"
            if stale and not self._runs_since(remote)[1] and not remote.state()["next"]:
                made = remote.start(plan.settings, {}, self._mark)
                while remote.run(made.id).active:
                    self._rest()
        except ServerError as error:
            log.warning("Run %s could not finish ending its thread: %s", self.run.pk, error)

    # Following.

    @property
    def _patience(self) -> float:
        """How long a run or its rows may stay unseen, while the server answers."""
        return float(conf.current().lease)

    def _rest(self) -> None:
        self._stopping.wait(self._pause)
        self._pause = min(self._pause * 1.3, _LONGEST_PAUSE)
        self._check()

    def _check(self) -> None:
        """Raise RunGone unless this worker is to go on, and note any reason to stop the run."""
        run, leased = self.run, queue.leased_run(self.run)
        cancelled = self._heartbeat.insist(leased.values_list("cancel_requested", flat=True).first)
        if cancelled and not run.started_at:
            self._end_unstarted(Status.CANCELLED, "It was cancelled. Nothing was sent.")
        elif self._stopping.is_set() and not run.started_at:
            queue.requeue(leased)
        if cancelled is None or self._stopping.is_set() or run.status != Status.RUNNING:
            raise RunGone
        limit = conf.current().run_timeout
        if cancelled:
            self._stop_cause = "It was cancelled."
        elif limit and run.started_at and (timezone.now() - run.started_at).total_seconds() > limit:
            self._stop_cause = f"It took more than {limit:g} seconds."

    def _runs_since(self, remote: RemoteThread) -> tuple[list[RemoteRun], list[RemoteRun]]:
        """The runs that are newer than the plan, newest first: those with the mark, and others."""
        after = dt.datetime.fromisoformat(self.run.request["server"]["after"])
        newer = list(takewhile(lambda made: made.created_at > after, remote.runs()))
        token = self._mark[CLAIM_TAG]
        return [r for r in newer if r.token == token], [r for r in newer if r.token != token]

    def _follow(self) -> None:
        """Follow the run through the server's outages, until it has ended or somebody gives up."""
        told, missing_since, failed_at = "", 0.0, -math.inf
        while self.run.status == Status.RUNNING:
            try:
                with self._connected() as remote:
                    self._follow_while_reachable(remote)
            except SourceError as error:
                if told != (told := str(error)):
                    log.warning("Run %s cannot be followed for now: %s", self.run.pk, error)
                is_outage = isinstance(error, ServerError) and error.status != 404
                if is_outage or time.monotonic() > failed_at + self._patience:
                    missing_since = time.monotonic()
                failed_at = time.monotonic()
                if self._stop_cause or failed_at > missing_since + self._patience:
                    self._give_up(f"{self._stop_cause} The run could not be followed. {error}")
                else:
                    self._rest()
            except _MISREAD:
                log.exception("Run %s met a reply that it cannot read.", self.run.pk)
                self._give_up(_NOT_UNDERSTOOD)

    def _follow_while_reachable(self, remote: RemoteThread) -> None:
        if not self.run.request["server"]["sent"]:
            self._end_without_a_run(remote)
            return
        while self.run.status == Status.RUNNING:
            if (made := self._find(remote)) is None:
                self._give_up(
                    "The request for the run got no reply, and the server shows no such run. It "
                    "was not sent again, since it may still arrive."
                )
                return
            ServerClaim(remote, claimant_of(self.run)).release_if_own()
            if not self._has_ended(remote, made):
                self._give_up(f"{self._stop_cause} The server has not stopped its run {made.id}.")
            elif not self._sent_the_answer(remote):
                self._conclude(remote)

    def _has_ended(self, remote: RemoteThread, made: RemoteRun) -> bool:
        """Wait for the server's run to end. False if it goes on although it was told to stop."""
        deadline = math.inf
        while made.active:
            self._rest()
            if time.monotonic() > deadline:
                return False
            if self._stop_cause and deadline == math.inf:
                remote.cancel(made)
                deadline = time.monotonic() + conf.current().stop_grace + self._patience
            made = remote.run(made.id)
        return True

    def _find(self, remote: RemoteThread) -> RemoteRun | None:
        """The server's run for the last request that was sent."""
        deadline = time.monotonic() + self._patience
        while len(own := self._runs_since(remote)[0]) < self.run.request["server"]["sent"]:
            if time.monotonic() > deadline:
                return None
            self._rest()
        return own[0]

    def _sent_the_answer(self, remote: RemoteThread) -> bool:
        """Send the plan's second run, if its first has had the question asked again."""
        plan, self._plan = self._plan, None
        if plan is None or not plan.afterwards or self._stop_cause:
            return False
        with suppress(TimetravelError), self._claimed(remote) as keep_claim:
            (first, *_), others = self._runs_since(remote)
            if others or first.broke_off or not self._is_pending(self._read_back(remote)):
                return False
            if not self._post(remote, plan, plan.afterwards):
                keep_claim.set()
            return True
        return False

    # Ending.

    def _read_back(self, remote: RemoteThread) -> ArchivedHistory:
        """The thread, once the archive has all that the server has. A replica or mirror may lag."""
        state = remote.state()
        head = Key("", (state.get("checkpoint") or {}).get("checkpoint_id") or "")
        sync_thread(self.run.thread)
        thread = Thread.objects.select_related("source").get(pk=self.run.thread_id)
        history = ArchivedHistory(thread)
        behind = thread.head_id < head.checkpoint_id or not thread.derived_version
        if thread.head == head and not thread.source.capabilities.synced:
            behind |= not _has_same_stops(state, history.tasks(head))
        if behind:
            raise SourceError("The source lacks what the server wrote last.")
        return history

    @property
    def _review(self) -> Review | None:
        return Review.objects.filter(pk=self.run.review_id or 0).first()

    def _is_pending(self, history: ArchivedHistory) -> bool:
        return (review := self._review) is not None and open_reviews.is_pending(review, history)

    def _conclude(self, remote: RemoteThread) -> None:
        """End the run by what the thread shows, since a run that did nothing "succeeds" too."""
        history = self._read_back(remote)
        (made, *_), others = self._runs_since(remote)
        earlier = [other for other in others if other.created_at < made.created_at]
        beside = [other for other in others if other.overlaps(made)]
        result: Json = {"server_run": made.id}
        if any(not other.has_input for other in beside):
            result["ran_twice"] = True
        elif beside:
            result["warnings"] = [
                f"The server's run {beside[0].id} was given new input while this one was under "
                "way. Both wrote to the thread: check what each did."
            ]
        if earlier and not beside and not self._went_on_from_the_pause(history):
            status, error = Status.FAILED, self._overtaken(history, earlier[-1])
        elif made.status == "error":
            status, error = Status.FAILED, self._error_of(made, history)
        elif made.broke_off:
            cause = self._stop_cause or f"The server stopped the run ({made.status})."
            self._give_up(cause, result)
            return
        elif error := self._without_effect(remote, history):
            status = Status.FAILED
        else:
            status = Status.SUCCEEDED
        end(self.run, status, error=error, result=with_any_repeat(self.run, result))

    def _went_on_from_the_pause(self, history: ArchivedHistory) -> bool:
        """Whether this run wrote the step that follows the checkpoint that the person saw."""
        decision = self.run.decision
        seen = (
            Key(decision.review.ns, decision.checkpoint_id) if decision else self.run.operation.key
        )
        return any(step.parent == seen for step in self._own_steps(history))

    def _own_steps(self, history: ArchivedHistory) -> list[Step]:
        steps = Steps(history.thread).values()
        return [step for step in steps if step.summary.get("run") == self.run.pk]

    def _overtaken(self, history: ArchivedHistory, first: RemoteRun) -> str:
        said = f"The server's run {first.id} moved the thread on just before this one got there"
        ours = self._own_steps(history)
        if nodes := sorted({node for step in ours for node in step.summary.get("nodes", ())}):
            return (
                f"{said}. This run went on from there, where it was not meant to, and ran "
                f"{', '.join(nodes)}. Check their effects."
            )
        return f"{said}, so this was not used as it was meant. Look at the thread."

    def _error_of(self, made: RemoteRun, history: ArchivedHistory) -> str:
        errors = [task.error or "" for _, task in history.standing.failures]
        own = [error for error in errors if not error.startswith("CancelledError(")]
        said = next(iter(own or errors), "") or made.data.get("error_message")
        return str(said or f"The server's run {made.id} failed outside any node. Its log says why.")

    def _without_effect(self, remote: RemoteThread, history: ArchivedHistory) -> str:
        """What a run that ended well has left undone, or an empty string."""
        decision, review = self.run.decision, self._review
        if review and self._is_pending(history):
            if review.kind == Review.Kind.INTERRUPT:
                return f"{review.node} asked its question again, so the answer was not used."
            return f"The server did not run {review.node}. Look at the thread."
        if decision and decision.edits:
            values = remote.state(decision.checkpoint_id)["values"] or {}
            for name, value in decision.edits.items():
                if not edits.holds(values, name, value):
                    return f"The run went on, but the edit of {name} did not take effect."
        return ""

    def _end_without_a_run(self, remote: RemoteThread) -> None:
        """End a run that was to end its thread, or that was cut off before it had sent anything."""
        ServerClaim(remote, claimant_of(self.run)).release_if_own()
        if not self.run.request["server"]["ends"]:
            self._end_unstarted(Status.REFUSED, "The dashboard stopped before it sent anything.")
            return
        history = self._read_back(remote)
        ours = self._own_steps(history)
        if not ours:
            error = "The server did not end the run. Nothing ran, and it can be tried again."
            self._end_unstarted(Status.REFUSED, error)
        elif ours[0].parent_id != self.run.request["server"]["head"]:
            error = "The application moved the thread on first, and it was ended only after that."
            end(self.run, Status.FAILED, error=error)
        elif ours[-1].key == history.thread.head and history.standing.status != "done":
            end(self.run, Status.FAILED, error="The run was ended only in part. End it again.")
        else:
            end(self.run, Status.SUCCEEDED)

    def _give_up(self, cause: str, result: Json | None = None) -> None:
        """End a run that was cut off. It is unknown, unless the thread proves its outcome."""
        catch_up(self.run)
        cause, result = cause.strip(), result or {}
        history = ArchivedHistory(Thread.objects.get(pk=self.run.thread_id))
        status = self._kind.proven(self.run, history)
        if status == Status.UNKNOWN:
            end(self.run, status, error=f"{cause} {_MAY_HAVE_RUN}", result=result)
            return
        result |= {"warnings": [f"{cause} The outcome was read from the thread."]}
        end(self.run, status, error=cause if status == Status.FAILED else "", result=result)

    @transaction.atomic
    def _end_unstarted(self, status: str, error: str, result: Json | None = None) -> None:
        lock_thread(self.run.thread_id)
        queue.leased_run(self.run).update(started_at=None)
        if not end(self.run, status, error=error, result=result):
            raise RunGone


def _has_same_stops(state: Json, tasks: list[Task]) -> bool:
    """Whether the archived tasks are stopped by the questions and errors that the server shows."""
    theirs = {
        (task["id"], bool(task.get("error")), *(one.get("id") for one in task["interrupts"]))
        for task in state["tasks"]
        if task.get("result") is None and (task.get("error") or task["interrupts"])
    }
    return theirs == {
        (task.id, task.error is not None, *(one.id for one in task.interrupts))
        for task in tasks
        if task.scheduled and task.writes and not task.finished
    }
