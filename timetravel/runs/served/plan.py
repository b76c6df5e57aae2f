"""What to send a server for a job, once its thread is known to be as the person saw it.

A server checks almost nothing. It accepts an answer that comes too late, and with it applies edits,
passes a breakpoint or answers the node's next question. So all is checked here, under the claim.
"""

import datetime as dt
from dataclasses import dataclass, field
from functools import cached_property
from itertools import takewhile

from timetravel.archive import open_reviews
from timetravel.archive.history import ArchivedHistory
from timetravel.archive.store_claims import claim_token
from timetravel.errors import Conflict, Invalid
from timetravel.formats import channels
from timetravel.formats.rows import Key
from timetravel.formats.values import plain, same
from timetravel.models import Attempt, Review, Run, Thread
from timetravel.runner.protocol.jobs import Ending, LiveJob, OperateJob, Pause
from timetravel.runs.unfinished import last_decision
from timetravel.sources.agent_servers.connection import ServerError
from timetravel.sources.backends import open_source

from . import edits
from .limits import KEEPS_ITS_ANSWER
from .remote import Json, RemoteRun, RemoteThread

BUSY = "The server is running this thread right now, so nothing was sent. Look at it again."
MOVED = "The thread has moved on at its server, so nothing was sent. Look at it again."
_REJECTED = Ending([], "A person rejected this step and ended the run. This call has no result.")
_ENDED = Ending([], "A person ended the run. This call has no result, but may have had its effect.")
_NO_SETTINGS = (
    "The server does not show the run that paused here, so its context and config are not known, "
    "and the graph would run with their defaults. Resume it from the application."
)


@dataclass(frozen=True, slots=True)
class Plan:
    """One run to make, or else an `ending`, which runs no node.

    `afterwards` is the command of a second run, where the first only has the question asked again.
    """

    settings: Json = field(repr=False)
    head: str  # the checkpoint of the root graph that was checked
    command: Json = field(default_factory=dict, repr=False)
    afterwards: Json = field(default_factory=dict, repr=False)
    ending: Ending | None = None


def newest_run(remote: RemoteThread) -> RemoteRun:
    """The thread's last run. Raises Conflict unless there is one, and all have ended."""
    try:
        newest = next(remote.runs(), None)
        busy = remote.record()["status"] == "busy"
    except ServerError as error:
        if error.status != 404:
            raise
        raise Conflict(
            "The server does not show this thread to the source's user. Aegra lets only a thread's "
            "owner resume it, and an Agent Server's auth rules may do the same."
        ) from None
    if newest is None:
        raise Conflict(_NO_SETTINGS)
    if busy or newest.active:
        raise Conflict(BUSY)
    return newest


class Planner:
    """Checks one job against the server's own account of its thread, and plans it."""

    def __init__(self, run: Run, remote: RemoteThread, job: LiveJob | OperateJob) -> None:
        self._run, self._remote = run, remote
        self._job = job.live if isinstance(job, OperateJob) else job
        self._ending = job.ending if isinstance(job, OperateJob) else None
        thread = Thread.objects.select_related("source").get(pk=run.thread_id)
        self._history, self._source = ArchivedHistory(thread), thread.source
        self._review = Review.objects.filter(pk=run.review_id or 0).first()

    def plan(self, newest: RemoteRun) -> Plan:
        """`newest` is from before the thread was synced for the job, and must still be the last."""
        job = self._job
        self._require_same_head()
        if self._ending or job.action == "reject":
            had_begun = self._review is not None and self._review.kind == Review.Kind.INTERRUPT
            ending = self._ending or (_ENDED if had_begun else _REJECTED)
            plan = Plan(newest.settings({}), job.heads[""], ending=ending)
        else:
            self._require_no_other_attempt()
            if self._run.live:
                self._require_same_user()
            update = self._update()
            command, afterwards = self._commands({"update": update} if update else {})
            plan = Plan(self._settings(), job.heads[""], command, afterwards)
        if newest_run(self._remote).id != newest.id:
            raise Conflict(MOVED)
        return plan

    def _require_same_head(self) -> None:
        """Also what shows that a store and a server that were paired are still the same."""
        state, at = self._remote.state(), self._job.at
        if (state.get("checkpoint") or {}).get("checkpoint_id") != self._job.heads[""]:
            raise Conflict(MOVED)
        if isinstance(at, Pause) and at.kind == "interrupt":
            unfinished = [task for task in state["tasks"] if task.get("result") is None]
            asked = {one.get("id") for task in unfinished for one in task.get("interrupts") or ()}
            if not at.interrupt_id:
                raise Conflict("This question has no ID, so no answer can be addressed to it.")
            if at.interrupt_id not in asked and not at.ns:  # a caller repeats only one question
                raise Conflict(MOVED)

    @cached_property
    def _runs(self) -> list[RemoteRun]:
        """The runs back to the application's last one that led to the head, newest first."""
        found: list[RemoteRun] = []
        reached = False
        for run in self._remote.runs():
            found.append(run)
            reached |= run.id == self._made_head
            if reached and not run.token:
                break
        if not reached:
            raise Conflict(_NO_SETTINGS)
        return found

    @cached_property
    def _made_head(self) -> str:
        """The ID of the run that wrote the newest checkpoint. An edit has none."""
        newest = max(self._history.standing.heads, key=lambda key: key.checkpoint_id)
        return self._run_that_made(newest)

    def _run_that_made(self, key: Key) -> str:
        ran = (o for o in self._history.ancestry(key) if o.origin in ("loop", "input"))
        return next((str(outline.metadata.get("run_id", "")) for outline in ran), "")

    def _runs_after(self, run_id: str) -> list[RemoteRun]:
        return list(takewhile(lambda run: run.id != run_id, self._remote.runs()))

    @cached_property
    def _paused(self) -> RemoteRun:
        """The application's run whose settings are to be used. Those of dashboards are copies."""
        real = [r for r in self._runs if r.id == self._made_head or r.token or not r.broke_off]
        last = self._runs[-1]
        paused = next((run for run in (*real, last) if not run.token), last)
        if not paused.shows_its_config:
            raise Conflict(_NO_SETTINGS)
        return paused

    def _settings(self) -> Json:
        settings = self._paused.settings(self._remote.record()["metadata"])
        return settings | self._aegra_breakpoints() if self._remote.on_aegra else settings

    def _aegra_breakpoints(self) -> Json:
        """Those that the paused run was given. Aegra keeps them in its tables, but shows none.

        Failing that, the source's settings name them. A run's own replace the graph's.
        """
        if self._source.owner:
            with open_source(self._source) as store:
                if (stored := store.breakpoints_of(self._paused.id)) is not None:
                    return stored
        sides = {"before": self._job.interrupt_before, "after": self._job.interrupt_after}
        found = {}
        for side, named in sides.items():
            if named:
                stops = {n["id"]: (n.get("metadata") or {}) for n in self._drawing["nodes"]}
                own = [node for node, said in stops.items() if side in said.get("__interrupt", "")]
                found[f"interrupt_{side}"] = sorted({*named, *own})
        return found

    @cached_property
    def _drawing(self) -> Json:
        return self._remote.drawing(self._paused.data["assistant_id"])

    def _require_same_user(self) -> None:
        """Refuse if the nodes would run as somebody else, unless the source allows for that."""
        if self._source.resume_as_own_user:
            return
        paused, sent = self._paused, self._remote.connection.server.headers
        if paused.user and paused.user != (own := self._remote.own_user()):
            what = f"as the user {paused.user!r}, and would go on as {own or 'nobody'!r}"
        elif lacking := [name for name, value in paused.headers.items() if sent.get(name) != value]:
            what = f"with its caller's headers ({', '.join(lacking)}), and would go on without them"
        else:
            return
        raise Conflict(
            f"This thread was run {what}. Its nodes might then act for the wrong user or tenant, "
            "so nothing was sent. If they would not, an admin can turn on “Resume other users' "
            f"runs as its own user” in the settings of the source {self._source}."
        )

    def _require_no_other_attempt(self) -> None:
        """Refuse if another party's run broke off at this step. A cancelled one leaves no write."""
        run = self._run
        own = {claim_token(one) for one in run.thread.runs.filter(live=True)}
        tried = [r for r in self._runs_after(self._made_head) if r.broke_off and r.token not in own]
        unconfirmed = run.decision is not None and not run.request["repeat"]
        asked_at = run.created_at.astimezone(dt.UTC)
        if not (run.live and tried and (unconfirmed or tried[0].created_at > asked_at)):
            return
        if self._review:
            Attempt.objects.get_or_create(digest=Attempt.digest_of(self._review))
        raise Conflict(
            f"Somebody else started this step in the server's run {tried[0].id}, which broke off "
            "and may have had its effect. Find out whether it did, and then confirm that it may "
            "be repeated."
        )

    def _commands(self, command: Json) -> tuple[Json, Json]:
        """The command of the run, and of a second one if it takes two."""
        at, review = self._job.at, self._review
        question = review and open_reviews.question_of(review, self._history)
        if not (isinstance(at, Pause) and review and question):
            return command, {}
        answer = {"resume": {at.interrupt_id: self._job.answer}}
        exact = self._source.capabilities.lossless
        may_keep = question.crashed if exact else question.task.error is not None
        if may_keep and self._runs[0].broke_off:
            # Sent again, the answer would go to the node's next question.
            if self._run.live and not self._is_kept_answer(review):
                raise Invalid(KEEPS_ITS_ANSWER, field="answer")
            return command, {}
        if self._remote.takes_an_answer():
            return command | answer, {}
        if self._runs[0].broke_off and not self._runs[0].token:
            # An answer with no ID may be stored, and the node would take that.
            raise Conflict(
                "The application's last run was stopped here, and Aegra takes no answer after "
                "that. Resume it from the application."
            )
        return {}, command | answer

    def _is_kept_answer(self, review: Review) -> bool:
        """Whether the job's answer is that of every run which may have stored one.

        Trying again asks for nothing else than the stored answer, whatever that is.
        """
        if self._run.decision is None:
            return True
        answers, answer = {}, None
        started = review.runs.filter(live=True, started_at__isnull=False).order_by("pk")
        for run in started.select_related("decision"):
            answers[claim_token(run)] = answer = run.decision.answer if run.decision else answer
        broken = takewhile(lambda run: run.broke_off, self._runs)
        return all(r.token in answers and same(answers[r.token], self._job.answer) for r in broken)

    def _update(self) -> Json:
        """What sets the edited fields. A server keeps an update until its step has ended."""
        wanted, kept = self._wanted_edits(), self._kept_edits()
        if not (wanted or kept):
            return {}
        values = self._remote.state(self._job.heads[""])["values"] or {}
        wanted = {name: new for name, new in wanted.items() if not edits.holds(values, name, new)}
        if not wanted:
            return {}
        # A second update of a field would be applied beside the first, and wreck the thread.
        if again := wanted.keys() if kept is None else wanted.keys() & kept:
            raise Invalid(
                f"An earlier run of this step {'has' if kept else 'may have'} set {min(again)}, "
                "and the server cannot set a field twice in one step.",
                field=f"edits.{min(again)}",
            )
        shown = self._history.state(self._job.key).values
        return edits.rehearse(self._remote, edits.quiet_node(self._drawing), values, shown, wanted)

    def _wanted_edits(self) -> Json:
        """The job's edits. Trying a decision again takes that decision's, which may be lost."""
        review = self._review
        if self._run.kind != Run.Kind.OPERATION or review is None:
            return self._job.edits
        decision = last_decision(review) if open_reviews.is_pending(review, self._history) else None
        return dict(plain(decision.edits)) if decision else {}

    def _kept_edits(self) -> set[str] | None:
        """The fields that runs have set since the root's head was written. None if not known."""
        head = self._history.standing.heads[0]
        if self._source.capabilities.lossless:
            writes = self._history.writes(head)
            outside = {write.channel for write in writes if write.task_id == channels.NULL_TASK}
            return set(filter(channels.is_state, outside))
        found: set[str] = set()
        for run in self._runs_after(self._run_that_made(head)):
            if run.edited is None:
                return None
            found |= run.edited
        return found
