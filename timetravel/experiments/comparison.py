"""Branches side by side: where they part, their paths, their results, their tokens and time.

Nothing here is masked. The first branch is the one that the others are measured against.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from functools import cached_property
from itertools import permutations
from typing import Any

from django.utils.text import Truncator

from timetravel.archive.graph_match import Catalog
from timetravel.archive.history import ArchivedHistory, Step, Steps, steps_of
from timetravel.errors import Invalid
from timetravel.formats import channels
from timetravel.formats.chat import is_chat
from timetravel.formats.decoder import decode
from timetravel.formats.diffs import Change, differences, gist
from timetravel.formats.english import tally
from timetravel.formats.history import State
from timetravel.formats.rows import Key
from timetravel.formats.status import Stop
from timetravel.formats.values import same
from timetravel.models import Decision, Experiment, Operation, Run, Thread
from timetravel.runs.live_actions.preconditions import line_to
from timetravel.threads.conversation import Usage, add_up

from .jobs import ancestors_of

MAX_BRANCHES = 25
_MAX_COUNTED_STEPS = 300
_MAX_ALIGNED = 1000
Action = Operation.Action


@dataclass
class ComparedBranch:
    """The line of checkpoints that ends at `tip`. An experiment that has not begun has none."""

    thread: Thread
    tip: Key | None
    name: str
    all_steps: Steps
    experiment: Experiment | None = None

    @cached_property
    def history(self) -> ArchivedHistory:
        return ArchivedHistory(self.thread)

    @cached_property
    def state(self) -> State:
        return self.history.state(self.tip) if self.tip else State()

    @cached_property
    def steps(self) -> list[Step]:
        """Its steps, oldest first, with those of the subgraphs that it called."""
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


class ThreadBranches:
    """A real thread's own branches, and their names."""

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

    def branch(self, checkpoint_id: str) -> ComparedBranch:
        if (tip := Key("", checkpoint_id)) not in self.steps:
            raise Invalid("This thread has no such top-level checkpoint.", field="checkpoint_id")
        name = self._name(tip)
        if checkpoint_id in self._children:
            name += f", up to step {self.steps[tip].step}"
        elif self._tip_names[name] > 1:
            name += f" ({checkpoint_id[-4:]})"
        return ComparedBranch(self.thread, tip, name, self.steps)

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

    def original_of(self, experiment: Experiment) -> ComparedBranch | None:
        """What really followed the experiment's start, to the end of the same turn.

        A later rollback is no part of it, nor an adoption, after which the two would look alike.
        """
        *_, (_, key) = ancestors_of(experiment.origin, experiment.key)
        while key.ns and key in self.steps:
            key = Key(self.steps[key].enclosing_ns, self.steps[key].enclosing_id)
        if key not in self.steps:
            return None
        turns = 1 if "input" in experiment.fork else 0
        then = _line(self.steps, Key("", experiment.origin_head))
        replacing = self.thread.operations.filter(action__in=[Action.ROLLBACK, Action.ADOPT])
        replaced = set(replacing.values_list("run", flat=True))
        while children := [
            step
            for step in self._children.get(key.checkpoint_id, ())
            if step.key in then or step.summary.get("run") not in replaced
        ]:
            child = max(children, key=lambda s: (s.key in then, s.key in self._live, s.key))
            if child.origin == "input":
                turns -= 1
            if turns < 0 or child.checkpoint_id <= key.checkpoint_id:
                break
            key = child.key
        return self.branch(key.checkpoint_id)


@dataclass(slots=True)
class PathStep:
    """A step in which nodes ran. It is `extra` if the first branch has none like it."""

    step: Step
    nodes: str
    extra: bool = False


@dataclass(slots=True)
class ComparisonColumn:
    """A branch since the parting. Those with the same `outcome` took one path to one state."""

    branch: ComparedBranch
    visits: list[PathStep]
    tokens: Usage
    seconds: float
    pauses: int  # steps left out of `seconds`, since their work cannot be told from the wait
    skipped: list[str] = field(default_factory=list)
    outcome: int = 0

    @property
    def path(self) -> list[str]:
        return [visit.nodes for visit in self.visits]

    def visits_beside(self, other: "ComparisonColumn") -> list[PathStep]:
        """Its visits, less those of the subagents whose results the other took without them."""
        own, theirs = (side._runs_inside(other.branch.not_entered) for side in (self, other))
        unmatched, waiting = [], list(theirs.values())
        for ns, path in own.items():
            if path in waiting:
                waiting.remove(path)
            else:
                unmatched.append(ns)
        spared = set(unmatched[len(waiting) :])  # the rest ran in both, and went another way
        return [visit for visit in self.visits if visit.step.ns not in spared]

    def path_beside(self, other: "ComparisonColumn") -> list[str]:
        return [visit.nodes for visit in self.visits_beside(other)]

    def went_like(self, other: "ComparisonColumn") -> bool:
        return self.path_beside(other) == other.path_beside(self)

    def _runs_inside(self, nodes: set[str]) -> dict[str, list[str]]:
        """The path of each graph that was called inside these nodes, by its namespace."""
        inside, runs = tuple(f"{node}|" for node in nodes), dict[str, list[str]]()
        for visit in self.visits if inside else ():
            if f"{channels.graph_path(visit.step.ns)}|".startswith(inside):
                runs.setdefault(visit.step.ns, []).append(visit.nodes)
        return runs


@dataclass(frozen=True, slots=True)
class ComparedValue:
    """One branch's value of a field, and how it differs from the first branch's, if it does."""

    is_set: bool
    value: Any
    change: Change | None

    @property
    def changes(self) -> list[Change]:
        return [self.change] if self.change else []


@dataclass(frozen=True, slots=True)
class ComparedConversation:
    """A list of messages: how many all branches share, then each one's own, marked if unlike."""

    name: str
    shared: int
    tails: list[list[tuple[Any, bool]]]


def choose_branches(
    thread: Thread, checkpoint_ids: Sequence[str], experiments: Sequence[Experiment], original: bool
) -> list[ComparedBranch]:
    """The branches to compare: the thread's own that end at these checkpoints, then experiments.

    With no checkpoints, `original` puts first what really followed the first experiment's start.
    """
    if len(checkpoint_ids) + len(experiments) > MAX_BRANCHES:
        raise Invalid(f"Compare at most {MAX_BRANCHES} branches at a time.")
    if any(experiment.real_thread != thread for experiment in experiments):
        raise Invalid("Only the branches and experiments of one thread can be compared.")
    branches = ThreadBranches(thread)
    own = list(map(branches.branch, dict.fromkeys(checkpoint_ids)))
    if original and not own:
        found = [branches.original_of(experiments[0])] if experiments else []
        tips = (branches.branch(key.checkpoint_id) for key in branches.tips[:4])
        own = list(filter(None, found or tips))
    for experiment in experiments:
        forked = experiment.thread
        own += [ComparedBranch(forked, forked.head, experiment.name, steps_of(forked), experiment)]
    return own


class Comparison:
    """Branches since their last shared checkpoint, with a column for each that has begun."""

    def __init__(self, branches: Sequence[ComparedBranch]) -> None:
        self.branches = [branch for branch in branches if branch.tip]
        self.unstarted = [branch for branch in branches if not branch.tip]
        keys = [{step.key for step in branch.steps} for branch in self.branches]
        shared = set.intersection(*keys) if keys else set()
        first = self.branches[0].steps if keys else []
        # The last checkpoint that they all have.
        self.parting = next((step for step in reversed(first) if step.key in shared), None)
        catalog, self.columns = Catalog(), []
        for branch in self.branches:
            own = [step for step in branch.steps if step.key not in shared]
            costs = _tokens_of(branch, own, self.parting), *_time_of(branch, own, catalog)
            self.columns.append(ComparisonColumn(branch, _visits(own), *costs))
        self._gists = [gist(branch.state.values) for branch in self.branches]
        self._align()

    def _align(self) -> None:
        """Number the outcomes, and mark where each path leaves the first."""
        earlier: list[tuple[ComparisonColumn, Any]] = []
        for column, state in zip(self.columns, self._gists, strict=True):
            end = [dict(sorted(state.items())), column.branch.status]
            # It joins the first group that it is like in full, or else begins a new one.
            groups = {other.outcome for other, _ in earlier}
            unlike = {c.outcome for c, e in earlier if not (same(end, e) and column.went_like(c))}
            column.outcome = min(groups - unlike, default=len(groups) + 1)
            earlier.append((column, end))
            base = self.columns[0].path_beside(column)[:_MAX_ALIGNED]
            visits = column.visits_beside(self.columns[0])[:_MAX_ALIGNED]
            path = [visit.nodes for visit in visits]
            for tag, a, b, c, d in SequenceMatcher(None, base, path, False).get_opcodes():
                if tag != "equal":
                    column.skipped += base[a:b]
                    for visit in visits[c:d]:
                        visit.extra = True

    @property
    def outcomes(self) -> int:
        return max((column.outcome for column in self.columns), default=0)

    @property
    def title(self) -> str:
        count = len(self.columns)
        if count < 2:
            return "The result"
        if self.unfinished:
            return "The results so far"
        if self.outcomes == 1:
            return "Both ended alike" if count == 2 else f"All {count} ended alike"
        if count > 2:
            return f"{count} branches, {self.outcomes} different outcomes"
        if self.differing:
            return f"They differ in {Truncator(', '.join(self.differing)).chars(160)}"
        return f"They differ in their {'status' if self.same_path else 'path'} alone"

    @property
    def unfinished(self) -> bool:
        """Whether an experiment is running, or waits to be continued."""
        waiting = ("queued", "running", "held", "paused", "interrupted")
        return any(b.experiment and b.status in waiting for b in [*self.branches, *self.unstarted])

    @property
    def same_path(self) -> bool:
        return all(column.went_like(self.columns[0]) for column in self.columns)

    @property
    def skips_subagents(self) -> bool:
        """Whether steps were left out of the comparison, because only some branches ran them."""
        pairs = permutations(self.columns, 2)
        return any(len(one.visits_beside(other)) < len(one.visits) for one, other in pairs)

    @cached_property
    def differing(self) -> list[str]:
        """The fields whose final value is not the same in all."""
        names = dict.fromkeys(name for state in self._gists for name in state)
        values = {name: [[s[name]] if name in s else [] for s in self._gists] for name in names}
        return [name for name, seen in values.items() if not all(same(v, seen[0]) for v in seen)]

    @property
    def alike(self) -> list[str]:
        return [name for state in self._gists[:1] for name in state if name not in self.differing]

    def _is_conversation(self, name: str) -> bool:
        values = [branch.state.values.get(name) or [] for branch in self.branches]
        return any(values) and all(value == [] or is_chat(value) for value in values)

    @cached_property
    def fields(self) -> dict[str, list[ComparedValue]]:
        """The differing fields that are not conversations."""
        states = [branch.state.values for branch in self.branches]

        def cell(name: str, state: dict[str, Any]) -> ComparedValue:
            first, own = ({name: s[name]} if name in s else {} for s in (states[0], state))
            changes = differences(first, own)
            return ComparedValue(name in state, state.get(name), next(iter(changes), None))

        plain_fields = (name for name in self.differing if not self._is_conversation(name))
        return {name: [cell(name, state) for state in states] for name in plain_fields}

    @cached_property
    def conversations(self) -> list[ComparedConversation]:
        return [self._conversation(name) for name in self.differing if self._is_conversation(name)]

    def _conversation(self, name: str) -> ComparedConversation:
        said = [state.get(name) or [] for state in self._gists]
        rows = enumerate(zip(*said, strict=False))
        unlike = (at for at, row in rows if not all(same(row[0], other) for other in row))
        shared = next(unlike, min(map(len, said)))
        known = set(map(repr, said[0][shared:]))
        tails = [
            [
                (message, repr(words) not in known)
                for message, words in zip(branch.state.values.get(name) or [], own, strict=True)
            ][shared:]
            for branch, own in zip(self.branches, said, strict=True)
        ]
        return ComparedConversation(name, shared, tails)


def _line(steps: Steps, tip: Key | None) -> set[Key]:
    return {step.key for step in line_to(steps, tip.checkpoint_id)} if tip else set()


def _tokens_of(branch: ComparedBranch, steps: list[Step], parting: Step | None) -> Usage:
    """The tokens of the messages that these steps wrote, even if a later step removed them."""
    history, written = branch.history, []
    starts = [step.parent for step in steps[:_MAX_COUNTED_STEPS] if step.origin == "loop"]
    history.preload_writes(starts)
    for write in (write for key in starts for write in history.writes(key)):
        if channels.is_state(write.channel):
            value = decode(write.value)
            written += value if isinstance(value, list) else [value]
    earlier = _messages(history.state(parting.key).values) if parting else []
    # A subgraph returns the messages that it was given, and a store may keep no writes at all.
    found = [*earlier, *_messages(branch.state.values), *written]
    whole, before = add_up(found), add_up(earlier)
    return Usage(
        whole.input - before.input,
        whole.output - before.output,
        whole.replies - before.replies,
        complete=len(steps) <= _MAX_COUNTED_STEPS,
    )


def _messages(values: dict[str, Any]) -> list[Any]:
    return [message for value in values.values() if is_chat(value) for message in value]


def _time_of(branch: ComparedBranch, steps: list[Step], catalog: Catalog) -> tuple[float, int]:
    """These steps' seconds and pauses. Subgraphs count by the step, to leave out a pause inside."""
    every, seconds, pauses = branch.all_steps, 0.0, 0
    callers = {Key(step.enclosing_ns, step.enclosing_id) for step in branch.steps}
    for step in steps:
        parent = every.get(step.parent)
        if step.origin != "loop" or parent is None or parent.key in callers:
            continue
        before = parent.summary
        stop = Stop(parent.key, before.get("next", []), before.get("nodes", []))
        gated = branch.experiment is None and catalog.breakpoint_at(branch.thread, stop)
        continued = before.get("run") != step.summary.get("run")
        if gated or continued or "asked" in before or "raised" in before:
            pauses += 1
        else:
            seconds += every.seconds(step) or 0
    return seconds, pauses


def _visits(steps: list[Step]) -> list[PathStep]:
    visits = []
    for step in steps:
        if nodes := [node for node in step.summary.get("nodes", ()) if node != channels.START]:
            visits.append(PathStep(step, tally(channels.node_path(step.ns, n) for n in nodes)))
    return visits
