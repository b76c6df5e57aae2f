"""Where a live thread stands, and so what may be done to it outside a review.

These checks are made when a person asks, and again under the thread's lock just before the run.
"""

import hashlib
from collections.abc import Collection
from functools import cached_property
from typing import assert_never

from django.db.models import Max
from django.utils import timezone

from timetravel import conf
from timetravel.archive import open_reviews, store_claims
from timetravel.archive.graph_match import Catalog
from timetravel.archive.history import ArchivedHistory, Step, Steps, steps_of
from timetravel.errors import Conflict, Invalid, Unconfirmed
from timetravel.formats.channels import START
from timetravel.formats.rows import Key
from timetravel.formats.status import Stop
from timetravel.formats.tasks import Task
from timetravel.models import Decision, Operation, Review, Run, Thread
from timetravel.runs.served.limits import why_behind_its_server, why_no_action
from timetravel.runs.unfinished import Work, WorkProgress, decision_stands, unfinished_work

from .definitions import Action

MOVED = "The thread has changed since it was previewed. Look at it again."
_WAITS = "A review is waiting on this thread. Only deciding it moves the run on."


def why_not_live(thread: Thread, history: ArchivedHistory | None = None) -> str:
    """Why nothing may be written to this thread's store, or an empty string."""
    source = thread.source
    if not source.capabilities.can_resume:
        return source.capabilities.why_no_live_actions
    if source.hand_over:
        return f"The source {source} hands its runs over, so only its application changes them."
    if source.read_only:
        return f"The source {source} is read-only."
    if conf.read_only():
        return "This server was started with --read-only."
    if thread.deleted_at:
        return "This thread was deleted at its source."
    return why_behind_its_server(thread, history)


def names_of(tasks: list[Task]) -> list[str]:
    return sorted({task.name or "?" for task in tasks})


def line_to(steps: Steps, checkpoint_id: str) -> list[Step]:
    """A root checkpoint and its ancestors, newest first, across any gap that retention left."""
    line: dict[str, Step] = {}
    while checkpoint_id not in line and (step := steps.get(Key("", checkpoint_id))):
        line[checkpoint_id], checkpoint_id = step, step.ancestor_id
    return list(line.values())


def runs_nodes(run: Run) -> bool:
    if run.decision:
        return run.decision.action == Decision.Action.RESUME
    return run.operation.action in Operation.RUNS_NODES


class Position:
    """Where a live thread stands.

    `recovering` is the review whose decision left the thread unfinished, for one who may act on the
    strength of that decision.
    """

    def __init__(
        self, thread: Thread, catalog: Catalog | None = None, recovering: Review | None = None
    ) -> None:
        self.thread, self.catalog, self.recovering = thread, catalog or Catalog(), recovering
        self.history = ArchivedHistory(thread)
        self.standing = self.history.standing

    @cached_property
    def seen(self) -> str:
        """A stamp that changes with any checkpoint or write that an action would start from."""
        heads = self.standing.heads
        writes = sorted(write.digest() for head in heads for write in self.history.writes(head))
        return hashlib.sha256(ascii((heads, writes)).encode()).hexdigest()[:32]

    @cached_property
    def review(self) -> Review | None:
        return self.thread.reviews.filter(status__in=Review.WAITING).order_by("pk").first()

    @cached_property
    def pauses(self) -> list[Review]:
        """The questions and declared breakpoints at the head, whatever became of their reviews."""
        return open_reviews.pauses(self.history, self.catalog)

    @property
    def unfinished(self) -> list[str]:
        """The nodes that would run on continuing."""
        return names_of([task for _, task in (*self.standing.failures, *self.standing.busy)])

    @cached_property
    def kept(self) -> list[str]:
        """The node of each task of this step whose result is stored, and does not run again."""
        tasks = [task for head in self.standing.heads for task in self.history.tasks(head)]
        return sorted(task.name or "?" for task in tasks if task.scheduled and task.finished)

    @cached_property
    def _last_run(self) -> Run | None:
        """The run that left the thread as it is, unless the application has written since."""
        ended = self.thread.runs.filter(live=True, started_at__isnull=False)
        run = ended.exclude(finished_at=None).order_by("pk").last()
        if run is None or run.started_at is None:
            return None
        newest = self.history.outline(max(self.standing.heads, key=lambda key: key.checkpoint_id))
        ours = newest is not None and store_claims.author_of(newest) == run.pk
        return run if ours or run.started_at > self.thread.updated_at else None

    @cached_property
    def _unexplained(self) -> bool:
        """Whether work is pending that neither failed nor waits, or an answer was sent."""
        stopped = {pause.key for pause in self.pauses if pause.kind == Review.Kind.BREAKPOINT}
        if self.standing.unapplied or any(key not in stopped for key, _ in self.standing.busy):
            return True
        return any(open_reviews.in_progress(pause, self.history) for pause in self.pauses)

    @property
    def stalled(self) -> bool:
        """Whether a person must confirm that nothing runs: a slow node looks like a dead one."""
        return self._unexplained and self._quiet and not self.recovering

    @property
    def _quiet(self) -> bool:
        return self.thread.updated_at < Thread.quiet_since()

    @property
    def running(self) -> bool:
        return self._unexplained and not self._quiet and self._last_run is None

    @cached_property
    def attempts(self) -> list[Run]:
        """The runs that were started and have ended since the thread last got a step further."""
        runs = self.thread.runs.filter(live=True, started_at__isnull=False)
        ended = list(runs.exclude(finished_at=None).select_related("decision").order_by("pk"))
        if not ended:
            return []
        steps = self.thread.checkpoint_set.filter(origin__in=["loop", "input"])
        advanced = steps.aggregate(last=Max("time"))["last"]
        return [run for run in ended if advanced is None or advanced <= run.finished_at]

    @cached_property
    def took_effect(self) -> list[Run]:
        """The runs that a person found to have had an effect which the thread does not show."""
        return [run for run in self.attempts if run.result.get("took_effect")]

    @property
    def had_no_effect(self) -> bool:
        """Whether a person found that of every attempt at this step."""
        findings = [run.result.get("took_effect") for run in self.attempts if runs_nodes(run)]
        return bool(findings) and all(finding is False for finding in findings)

    @cached_property
    def work(self) -> list[Work]:
        """The tool calls and nodes that going on would run."""
        tried = filter(runs_nodes, self.attempts)
        runs = [run for run in tried if run.was_settled or run.status != Run.Status.SUCCEEDED]
        lost = [run for run in runs if run.status == Run.Status.UNKNOWN or run.was_settled]
        broke = bool(lost) or any(run.status == Run.Status.FAILED for run in runs)
        return unfinished_work(
            self.history,
            self.recovering,
            may_have_started=broke or (not runs and self._unexplained),
            cut_off=bool(lost) and lost[-1] == runs[-1],
        )

    def require_possible(self, action: str, key: Key) -> None:
        """Refuse an action that cannot be done. `key` is a rollback's target or the edited head."""
        if reason := why_not_live(self.thread, self.history) or why_no_action(
            self.thread.source, action
        ):
            raise Invalid(reason)
        if self.standing.problem:
            raise Invalid(f"The live head cannot be read: it is {self.standing.problem.reason}.")
        match known := Action(action):
            case Action.RETRY | Action.CONTINUE | Action.RESULT:
                self._require_runnable(action)
            case Action.END:
                self._require_endable()
            case Action.EDIT:
                self._require_editable(key)
            case Action.ROLLBACK | Action.ADOPT:
                self._require_replaceable(action, key)
            case _:
                assert_never(known)
        if self.claim and not self.claim.quiet:
            raise Conflict(self.claim.notice)
        if self.running:
            raise Conflict(
                f"The thread was written in the last {conf.current().quiet_period:g} seconds, so "
                "its application is probably still running it. Wait, and look again."
            )

    @cached_property
    def claim(self) -> store_claims.ForeignClaim | None:
        return store_claims.foreign_claim(self.history)

    def repeats(self, action: str, given: Collection[str] = ()) -> bool:
        """Whether a step that took effect would run again. Work in `given` does not run."""
        if self.claim:
            return True
        if action in (Action.EDIT, Action.ADOPT, Action.END) or not self.took_effect:
            return False
        started = [work for work in self.work if work.progress != WorkProgress.NOT_STARTED]
        return action != Action.RESULT or any(work.id not in given for work in started)

    def require_confirmed(
        self, action: str, *, stalled: bool, repeat: bool, given: Collection[str] = ()
    ) -> None:
        if self.stalled and not stalled:
            raise Unconfirmed(
                "The application may still be running this thread: a store cannot tell a slow "
                "node from a dead process. Check, and confirm that it is not",
                "confirm_stalled",
            )
        store_claims.require_unclaimed(
            self.history, confirmed_at=timezone.now() if repeat else None
        )
        if self.repeats(action, given) and not repeat:
            raise Unconfirmed(
                "A run was cut off at this step, and was found to have taken effect. Running the "
                "step again repeats that effect: confirm that",
                "confirm_repeat",
            )

    def _require_endable(self) -> None:
        if self.review and not self.recovering:
            raise Conflict(_WAITS)
        if self.standing.status == "done":
            raise Conflict("The run has already ended.")

    def _require_decided(self, review: Review) -> None:
        """Refuse to pass an undecided breakpoint. Other questions are only asked again."""
        for pause in self.pauses:
            if pause.kind == Review.Kind.BREAKPOINT and pause.key != review.key:
                raise Conflict(f"The run is also paused at {pause.node}. Decide that review first.")
        for decided in {review, *self.thread.reviews.filter(status__in=Review.TROUBLED)}:
            if not decision_stands(decided, self.history):
                way = "End the run" if decided.status == Review.Status.STUCK else "Answer it again"
                raise Conflict(f"The state is no longer the one that was approved. {way} instead.")

    def _require_unpaused(self) -> None:
        if self.review:
            raise Conflict(_WAITS)
        if unanswered := [pause for pause in self.pauses if not self._was_approved(pause)]:
            raise Conflict(
                f"The run is paused at {unanswered[0].node or 'a node'} for a person's decision, "
                "which continuing may not pass. Roll back to this step to have it asked again."
            )

    def _require_runnable(self, action: str) -> None:
        if self.recovering:
            self._require_decided(self.recovering)
        else:
            self._require_unpaused()
        for head in self.standing.heads:
            if self._edited_here(head) and self._released(head):
                raise Conflict(self._needs_new_review(head))
        if action == Action.RETRY and not self.standing.failures:
            raise Conflict("No step has failed at the live head, so there is nothing to retry.")
        if action == Action.CONTINUE and self.standing.failures:
            raise Conflict("A node has failed at the live head. Retry the step instead.")
        if self.standing.status == "done":
            raise Conflict("The run has finished, so there is nothing to continue.")

    def _was_approved(self, pause: Review) -> bool:
        """A breakpoint looks untouched after its approved run was cut off inside the node."""
        approvals = Decision.objects.filter(
            run__in=self.took_effect,
            action=Decision.Action.RESUME,
            review__kind=Review.Kind.BREAKPOINT,
            review__ns=pause.ns,
            review__checkpoint_id=pause.checkpoint_id,
        )
        return pause.kind == Review.Kind.BREAKPOINT and approvals.exists()

    def _require_editable(self, key: Key) -> None:
        if key not in self.standing.heads:
            raise Conflict("Only the live head can be edited. Roll back to edit an earlier step.")
        if self.history.subgraph_heads(key) and key != self.standing.heads[-1]:
            raise Invalid("The run is inside a subgraph, so only that subgraph can be edited.")
        waits = self.thread.reviews.filter(status__in=Review.WAITING).exists()
        if not waits and self._released(key):
            raise Conflict(self._needs_new_review(key))

    def _released(self, key: Key) -> bool:
        """Whether this step runs only on a person's word, which was for the state as it was."""
        tasks = [task for task in self.history.tasks(key) if not task.finished]
        if not tasks or any(task.answers for task in tasks):
            return bool(tasks)
        steps = (o for o in self.history.ancestry(key) if o.origin not in ("update", "fork"))
        last = next(map(self.history.producers, steps), [])
        stop = Stop(key, [name for name in names_of(tasks) if name != START], last)
        return self.catalog.breakpoint_at(self.thread, stop) is not None

    def _edited_here(self, key: Key) -> bool:
        outline = self.history.outline(key)
        run = store_claims.author_of(outline) if outline else None
        edits = self.thread.operations.filter(action=Action.EDIT)
        return run is not None and edits.filter(run=run).exists()

    def _needs_new_review(self, key: Key) -> str:
        nodes = ", ".join(self.history.next_nodes(key))
        return (
            f"{nodes} runs on a person's decision, which does not cover an edit made after it. "
            "Roll back to this step with the edit, so that it is reviewed again."
        )

    def _require_replaceable(self, action: str, key: Key) -> None:
        inner = self.thread.checkpoint_set.exclude(ns="").exclude(ns__contains=":")
        if ns := inner.values_list("ns", flat=True).first():
            raise Invalid(
                f"The subgraph {ns} keeps its own state (checkpointer=True), which would stay as "
                "it is now. Try the change in a fork, or edit the state instead."
            )
        paused = self.review or self.pauses
        if action == Action.ADOPT:
            if paused:
                raise Conflict(
                    "The live thread waits for a review, and an experiment's result may not stand "
                    "in for the decision. Make the same edits in the review."
                )
            return
        target = self.history.stored(key)
        if key.ns:
            raise Invalid(
                "A thread cannot be rolled back into a subgraph. Choose the step that called it, "
                "or fork from here."
            )
        if target is None or target.gone:
            raise Invalid("That checkpoint is no longer in the store. Fork from it instead.")
        if paused and self.history.next_nodes(key) and self.steps[key] not in self.lineage:
            raise Conflict(
                "The thread waits for a review, and this step on another branch may lie past it. "
                "Decide the review first, or choose a step that led to the live head."
            )

    @cached_property
    def steps(self) -> Steps:
        return steps_of(self.thread)

    @cached_property
    def lineage(self) -> list[Step]:
        return line_to(self.steps, self.thread.head_id)
