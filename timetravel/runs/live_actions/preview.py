"""What a live action would do, as far as the archive tells. No graph code runs."""

from functools import cached_property
from typing import Any

from django.db.models import QuerySet

from timetravel.archive.graph_match import Catalog
from timetravel.archive.history import ArchivedHistory
from timetravel.errors import Conflict, Invalid, TimetravelError
from timetravel.formats.channels import START
from timetravel.formats.diffs import Change, diff_fields
from timetravel.formats.history import State
from timetravel.formats.rows import Key
from timetravel.formats.values import plain
from timetravel.models import Experiment, Operation, Review, Run, Thread
from timetravel.reviews.context import ReviewContext
from timetravel.reviews.validation import check_edits

from .definitions import Action, ActionRequest
from .preconditions import Position, line_to, names_of


class ActionPreview:
    """One live action on one thread: whether it is possible, and what it would change."""

    def __init__(
        self, thread: Thread, intent: ActionRequest, catalog: Catalog | None = None
    ) -> None:
        self.thread, self.intent, self.action = thread, intent, intent.action
        self.position = Position(thread, catalog, intent.review)
        self.history = self.position.history
        intent.require_sense()
        self.key = self._find_key()

    def _find_key(self) -> Key:
        intent, heads = self.intent, self.position.standing.heads
        if not heads:
            raise Invalid("This thread has no checkpoint yet.")
        if intent.experiment:
            return intent.experiment.thread.head or Key("", "")
        if intent.checkpoint_id or intent.ns is not None:
            if found := self.history.find(intent.checkpoint_id, intent.ns):
                return found.key
            raise Invalid("This thread has no such checkpoint.", field="checkpoint_id")
        return heads[0] if intent.action == Action.END else heads[-1]

    @cached_property
    def review_context(self) -> ReviewContext:
        """The fields and the graph at the checkpoint, which a review would be shown too."""
        at = self.position.standing.heads[0] if self.intent.experiment else self.key
        return self.review_context_at(at)

    def review_context_at(self, key: Key) -> ReviewContext:
        pause = Review(thread=self.thread, kind=Review.Kind.BREAKPOINT, **key._asdict())
        return ReviewContext(pause)

    @cached_property
    def unsettled(self) -> Run | None:
        return self.thread.runs.filter(live=True, status__in=Run.UNSETTLED).order_by("pk").first()

    def require_possible(self) -> None:
        if self.unsettled and self.unsettled.status == Run.Status.UNKNOWN:
            raise Conflict("A run was cut off. The thread is locked until a person settles it.")
        if self.unsettled:
            raise Conflict("Another run is under way on this thread. Wait for it to end.")
        if self.intent.experiment:
            require_adoptable(self.intent.experiment, self.thread)
        self.position.require_possible(self.action, self.key)
        if reason := self.review_context.cannot_preview:
            raise Invalid(reason)

    @cached_property
    def obstacle(self) -> str:
        """Why it cannot be done, or an empty string."""
        try:
            self.require_possible()
        except TimetravelError as error:
            return str(error)
        return ""

    def checked(self, edits: dict[str, Any]) -> dict[str, Any]:
        """The edits that change something, with what was masked put back."""
        return check_edits(self.review_context, "edits", edits, self.review_context.fields)

    @cached_property
    def result(self) -> State:
        """The state that the live head would have, before any edit."""
        if self.intent.experiment:
            return ArchivedHistory(self.intent.experiment.thread).state(self.key)
        return self.history.state(self.key)

    def changes(self, edits: dict[str, Any]) -> list[Change]:
        """How the state would differ from the live one, before any node runs."""
        if self.action in Operation.RUNS_NODES:
            return []
        head = self.key if self.action == Action.EDIT else self.position.standing.heads[0]
        before, after = self.history.state(head).values, self.result.values
        before = before | {name: plain(before[name]) for name in edits.keys() & before.keys()}
        return diff_fields(before, after | edits)

    @cached_property
    def next(self) -> list[str]:
        """The nodes that run, at once or when the thread is next continued."""
        if self.action == Action.ROLLBACK:
            return sorted(set(self.history.next_nodes(self.key)))
        if self.action == Action.ADOPT:
            return []
        waiting = [question.task for question in self.position.standing.waiting]
        return sorted({*self.position.unfinished, *names_of(waiting)})

    @cached_property
    def undone(self) -> list[str]:
        """The nodes that were started on the branch that a rollback leaves, oldest first."""
        if self.action != Action.ROLLBACK:
            return []
        steps = self.position.steps
        shared = {step.key for step in line_to(steps, self.key.checkpoint_id)}
        left = [step for step in self.position.lineage if step.key not in shared]
        callers = {self.thread.head, *(step.parent for step in left)}
        for step in steps.values():  # a subgraph's checkpoints come after those that called it
            if step.ns and Key(step.enclosing_ns, step.enclosing_id) in callers:
                callers.add(step.key)
                left.append(step)
        left.sort(key=lambda step: step.checkpoint_id)
        ran = [node for step in left for node in step.summary.get("nodes", ())]
        ran += [*self.position.kept, *names_of([t for _, t in self.position.standing.failures])]
        if self.position.stalled or self.position.took_effect:
            ran += self.position.unfinished
            ran += names_of([question.task for question in self.position.standing.waiting])
        return [node for node in dict.fromkeys(ran) if node != START]

    @property
    def nodes(self) -> list[str]:
        return self.next if self.action in Operation.RUNS_NODES else self.undone

    @property
    def confirmations(self) -> list[str]:
        needed = {
            "confirm_stalled": self.position.stalled,
            "confirm_repeat": self.position.repeats(self.action, self.intent.results),
        }
        return [name for name, is_needed in needed.items() if is_needed]

    @property
    def warnings(self) -> list[str]:
        found, waits = [], self.position.review is not None
        if self.action == Action.RETRY:
            found.append("A node that failed part of the way may repeat what it had done by then.")
        if self.undone:
            found.append(
                f"What {', '.join(self.undone)} did outside the thread is not undone. A node that "
                "runs again has its effects again."
            )
        if self.action in Operation.RUNS_NODES and (names := really_ran(self.thread)):
            found.append(
                f"{', '.join(names)} ran for real in an experiment on this thread. If this run "
                "gets there, the effect happens again."
            )
        if waits and self.action == Action.ROLLBACK:
            found.append("The waiting review is closed. It is asked anew if the run gets there.")
        if waits and self.action == Action.EDIT:
            found.append("The review keeps waiting. A first approval of it no longer counts.")
        if experiment := self.intent.experiment:
            if names := pretended(experiment):
                found.append(
                    f"{', '.join(names)} did not really run in the experiment, and does not run "
                    "now. The adopted state may tell of an effect that never happened."
                )
            found.append("Only the state is adopted, not what it wrote to the long-term store.")
        return found


def _line_of(experiment: Experiment) -> list[Experiment]:
    """An experiment and those that it was forked from, back to the live thread."""
    line = [experiment]
    while earlier := Experiment.objects.filter(thread=line[-1].origin_id).first():
        line.append(earlier)
    return line


def require_adoptable(experiment: Experiment, thread: Thread) -> None:
    """Refuse an experiment that is another thread's, out of date or unfinished.

    An unfinished one could have been taken past a question, with the payment still to run.
    """
    if experiment.real_thread.pk != thread.pk:
        raise Invalid("That experiment started from another thread.", field="experiment")
    if experiment.status != Experiment.Status.DONE:
        raise Conflict("The experiment has not finished, so it has no result to adopt.")
    # A subgraph moves on without moving the root's head.
    began = _line_of(experiment)[-1].created_at
    if experiment.origin_head != thread.head_id or thread.updated_at > began:
        adoptions = thread.operations.filter(adopted=experiment.thread_id, run__live=True)
        if done := adoptions.filter(run__status=Run.Status.SUCCEEDED).last():
            raise Conflict(f"{done.actor_name} has adopted this experiment already.")
        raise Conflict(
            "The live thread has moved since the experiment began, and adopting would lose that. "
            "Fork it again."
        )


def pretended(experiment: Experiment) -> list[str]:
    """The guarded nodes and tools that were given a result, and did not run."""
    runs = Run.objects.filter(thread__in=[one.thread_id for one in _line_of(experiment)])
    return _calls(runs, "recorded", "result")


def really_ran(thread: Thread) -> list[str]:
    """The guarded nodes and tools that a person let run in one of the thread's experiments."""
    return _calls(Run.objects.filter(thread__experiment__root=thread), "run")


def _calls(runs: QuerySet[Run], *actions: str) -> list[str]:
    results = runs.values_list("result", flat=True)
    effects = [effect for result in results for effect in result.get("effects", ())]
    return sorted({effect["name"] for effect in effects if effect["action"] in actions})
