"""The branches that can be compared: a real thread's own, and its experiments."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property

from timetravel.archive.history import ArchivedHistory
from timetravel.archive.steps import Step, Steps, steps_of
from timetravel.errors import Invalid
from timetravel.executor.forking import ancestors_of
from timetravel.executor.position import line_to
from timetravel.formats.rows import Key
from timetravel.formats.state import State
from timetravel.models import Decision, Run, Thread
from timetravel.models.experiments import Experiment
from timetravel.models.operations import Operation

Action = Operation.Action


@dataclass
class Branch:
    """The line of checkpoints that ends at `tip`. An experiment that has not begun has none."""

    thread: Thread
    tip: Key | None
    name: str
    all_steps: Steps
    experiment: Experiment | None = None

    @classmethod
    def of_experiment(cls, experiment: Experiment) -> "Branch":
        thread = experiment.thread
        return cls(thread, thread.head, experiment.name, steps_of(thread), experiment)

    @cached_property
    def history(self) -> ArchivedHistory:
        return ArchivedHistory(self.thread)

    @cached_property
    def state(self) -> State:
        return self.history.state(self.tip) if self.tip else State()

    @cached_property
    def steps(self) -> list[Step]:
        """Oldest first, with those of the subgraphs that it called."""
        kept = _line(self.all_steps, self.tip)
        for key, step in self.all_steps.items():
            if key.ns and Key(step.enclosing_ns, step.enclosing_id) in kept:
                kept.add(key)
        return [step for key, step in self.all_steps.items() if key in kept]

    @cached_property
    def not_entered(self) -> set[str]:
        """The nodes whose tools got a result in place of running their subagents.

        An experiment has the steps of those that it was forked from, so theirs count too.
        """
        if self.experiment is None or self.tip is None:
            return set()
        threads = [thread for thread, _ in ancestors_of(self.thread, self.tip)]
        runs = Run.objects.filter(thread__in=threads, kind=Run.Kind.EXPERIMENT)
        results = runs.values_list("result", flat=True)
        return {node for result in results for node in result.get("not_entered", ())}

    @property
    def is_live(self) -> bool:
        """Whether the application will carry on from its end."""
        return not self.experiment and self.tip == self.thread.head

    @property
    def status(self) -> str:
        if self.experiment:
            return self.experiment.status
        if self.tip is None or self.tip == self.thread.head:
            return self.thread.status
        summary = self.all_steps[self.tip].summary
        if not summary.get("next"):
            return "done"
        return (
            "failed" if "raised" in summary else "interrupted" if "asked" in summary else "paused"
        )

    @property
    def status_label(self) -> str:
        return self.experiment.status_label.lower() if self.experiment else self.status


def _line(steps: Steps, tip: Key | None) -> set[Key]:
    return {step.key for step in line_to(steps, tip.checkpoint_id)} if tip else set()


class Family:
    """A real thread, as the origin of branches."""

    def __init__(self, thread: Thread) -> None:
        self.thread, self.steps = thread, steps_of(thread)
        self._live = _line(self.steps, thread.head)
        self._children: dict[str, list[Step]] = {}
        for step in self.steps.values():
            if not step.ns:
                self._children.setdefault(step.ancestor_id, []).append(step)

    @property
    def tips(self) -> list[Key]:
        """Where each of the thread's own branches ends, the live one first."""
        ends = [key for key in self.steps if not key.ns and key.checkpoint_id not in self._children]
        return sorted(ends, key=lambda key: (key in self._live, key), reverse=True)

    def branch(self, checkpoint_id: str) -> Branch:
        if (tip := Key("", checkpoint_id)) not in self.steps:
            raise Invalid("This thread has no such top-level checkpoint.", field="checkpoint_id")
        name = self._name(tip)
        if checkpoint_id in self._children:
            name += f", up to step {self.steps[tip].step}"
        elif self._tip_names[name] > 1:
            name += f" ({checkpoint_id[-4:]})"
        return Branch(self.thread, tip, name, self.steps)

    @cached_property
    def _tip_names(self) -> Counter[str]:
        return Counter(map(self._name, self.tips))

    def _name(self, tip: Key) -> str:
        """How a branch came about: the newest thing on it that was not the graph running on.

        An edit that left no other branch behind counts only until the next turn begins.
        """
        same_turn = True
        for step in line_to(self.steps, tip.checkpoint_id):
            forked = self._children[step.ancestor_id][0] is not step
            if (forked or same_turn) and step.ancestor_id and step.origin in ("update", "fork"):
                return self._act_at(step)
            if forked:
                return self._departure_at(step)
            same_turn = same_turn and step.origin != "input"
        return "The original"

    def _act_at(self, step: Step) -> str:
        """The name for a checkpoint that a person or the application made."""
        run = step.summary.get("run", 0)
        operation, start = self._operations.get(run), self._start_of(step)
        if operation and operation.action == Action.ADOPT:
            return f"Adopted from {operation.adopted_name}"
        if operation and operation.action == Action.ROLLBACK:
            return f"Rolled back to {start}"
        if operation and operation.action in Operation.ONLY_TO_RECOVER:
            return f"{operation.actor_name} {operation.done} after {start}"
        if step.origin == "fork":
            return f"Replayed from {start}"
        person = operation.actor_name if operation else self._deciders.get(run)
        return f"Edited by {person} after {start}" if person else f"Edited after {start}"

    def _departure_at(self, step: Step) -> str:
        """The name for a run from a checkpoint that another run had already continued from."""
        if not step.ancestor_id:
            return "Started again"
        if step.origin == "input":
            return f"New input after {self._start_of(step)}"
        return f"Replayed from {self._start_of(step)}"

    def _start_of(self, step: Step) -> str:
        before = self.steps.get(Key("", step.ancestor_id))
        return f"step {before.step}" if before and before.step is not None else "an earlier step"

    @cached_property
    def _operations(self) -> dict[int, Operation]:
        return {found.run_id: found for found in self.thread.operations.defer("edits", "results")}

    @cached_property
    def _deciders(self) -> dict[int | None, str]:
        decisions = Decision.objects.filter(review__thread=self.thread)
        return dict(decisions.values_list("run", "actor_name"))

    def original_of(self, experiment: Experiment) -> Branch | None:
        """What really followed the experiment's start, to the end of the same turn.

        A later rollback is no part of it, nor an adoption, after which the two would look alike.
        """
        *_, (_, key) = ancestors_of(experiment.origin, experiment.key)
        while key.ns and key in self.steps:
            key = Key(self.steps[key].enclosing_ns, self.steps[key].enclosing_id)
        if key not in self.steps:
            return None
        turns = int("input" in experiment.fork)
        then = _line(self.steps, Key("", experiment.origin_head))
        replacing = self.thread.operations.filter(action__in=[Action.ROLLBACK, Action.ADOPT])
        replaced = set(replacing.values_list("run", flat=True))
        while children := [
            step
            for step in self._children.get(key.checkpoint_id, ())
            if step.key in then or step.summary.get("run") not in replaced
        ]:
            child = max(children, key=lambda s: (s.key in then, s.key in self._live, s.key))
            turns -= child.origin == "input"
            if turns < 0 or child.checkpoint_id <= key.checkpoint_id:
                break
            key = child.key
        return self.branch(key.checkpoint_id)
