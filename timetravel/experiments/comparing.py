"""Branches side by side: where they part, their paths, their results, their tokens and time.

Nothing here is masked. The first branch is the one that the others are measured against.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from functools import cached_property
from itertools import permutations
from typing import Any

from timetravel.archive.catalog import Catalog
from timetravel.archive.steps import Step
from timetravel.errors import Invalid
from timetravel.formats import channels
from timetravel.formats.diffing import Change
from timetravel.formats.gist import differences, gist
from timetravel.formats.values import same
from timetravel.formats.wording import tally
from timetravel.insights import chat
from timetravel.insights.usage import Usage
from timetravel.models import Thread
from timetravel.models.experiments import Experiment

from .branches import Branch, Family
from .costs import Time, time_of, tokens_of

MAX_BRANCHES = 25
_MAX_ALIGNED = 1000


@dataclass(slots=True)
class Visit:
    """A step in which nodes ran. It is `extra` if the first branch has none like it."""

    step: Step
    nodes: str
    extra: bool = False


@dataclass(slots=True)
class Column:
    """A branch since the parting. Those with the same `outcome` took one path to one state."""

    branch: Branch
    visits: list[Visit]
    tokens: Usage
    time: Time
    skipped: list[str] = field(default_factory=list)
    outcome: int = 0

    @property
    def path(self) -> list[str]:
        return [visit.nodes for visit in self.visits]

    def visits_beside(self, other: "Column") -> list[Visit]:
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

    def path_beside(self, other: "Column") -> list[str]:
        return [visit.nodes for visit in self.visits_beside(other)]

    def went_like(self, other: "Column") -> bool:
        return self.path_beside(other) == other.path_beside(self)

    def _runs_inside(self, nodes: set[str]) -> dict[str, list[str]]:
        """The path of each graph that was called inside these nodes, by its namespace."""
        inside, runs = tuple(f"{node}|" for node in nodes), dict[str, list[str]]()
        for visit in self.visits if inside else ():
            if f"{channels.graph_path(visit.step.ns)}|".startswith(inside):
                runs.setdefault(visit.step.ns, []).append(visit.nodes)
        return runs


@dataclass(frozen=True, slots=True)
class Cell:
    """One branch's value of a field, and how it differs from the first branch's, if it does."""

    is_set: bool
    value: Any
    change: Change | None

    @property
    def changes(self) -> list[Change]:
        return [self.change] if self.change else []


@dataclass(frozen=True, slots=True)
class Talk:
    """A list of messages: how many all branches share, then each one's own, marked if unlike."""

    name: str
    shared: int
    tails: list[list[tuple[Any, bool]]]


def choose_branches(
    thread: Thread, checkpoint_ids: Sequence[str], experiments: Sequence[Experiment], original: bool
) -> list[Branch]:
    """`original` puts first what really followed the start of the first experiment."""
    if len(checkpoint_ids) + len(experiments) > MAX_BRANCHES:
        raise Invalid(f"Compare at most {MAX_BRANCHES} branches at a time.")
    if any(experiment.real_thread != thread for experiment in experiments):
        raise Invalid("Only the branches and experiments of one thread can be compared.")
    family = Family(thread)
    own = list(map(family.branch, dict.fromkeys(checkpoint_ids)))
    if original and not own:
        found = [family.original_of(experiments[0])] if experiments else []
        tips = (family.branch(key.checkpoint_id) for key in family.tips[:4])
        own = list(filter(None, found or tips))
    return [*own, *map(Branch.of_experiment, experiments)]


class Comparison:
    def __init__(self, branches: Sequence[Branch]) -> None:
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
            costs = tokens_of(branch, own, self.parting), time_of(branch, own, catalog)
            self.columns.append(Column(branch, _visits(own), *costs))
        self._gists = [gist(branch.state.values) for branch in self.branches]
        self._align()

    def _align(self) -> None:
        earlier: list[tuple[Column, Any]] = []
        for column, state in zip(self.columns, self._gists, strict=True):
            end = [dict(sorted(state.items())), column.branch.status]
            column.outcome = _outcome(column, end, earlier)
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
        held = {name: [[s[name]] if name in s else [] for s in self._gists] for name in names}
        return [name for name, seen in held.items() if not all(same(v, seen[0]) for v in seen)]

    @property
    def alike(self) -> list[str]:
        return [name for state in self._gists[:1] for name in state if name not in self.differing]

    def _is_talk(self, name: str) -> bool:
        values = [branch.state.values.get(name) or [] for branch in self.branches]
        return any(values) and all(value == [] or chat.is_chat(value) for value in values)

    @cached_property
    def fields(self) -> dict[str, list[Cell]]:
        """The differing fields that are not conversations."""
        states = [branch.state.values for branch in self.branches]

        def cell(name: str, state: dict[str, Any]) -> Cell:
            first, own = ({name: s[name]} if name in s else {} for s in (states[0], state))
            changes = differences(first, own)
            return Cell(name in state, state.get(name), next(iter(changes), None))

        plain_fields = (name for name in self.differing if not self._is_talk(name))
        return {name: [cell(name, state) for state in states] for name in plain_fields}

    @cached_property
    def talks(self) -> list[Talk]:
        return [self._talk(name) for name in self.differing if self._is_talk(name)]

    def _talk(self, name: str) -> Talk:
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
        return Talk(name, shared, tails)


def _outcome(column: Column, end: Any, earlier: list[tuple[Column, Any]]) -> int:
    """The number of the first group that it is like in full, or else a new number."""
    groups = {other.outcome for other, _ in earlier}
    unlike = {
        other.outcome
        for other, other_end in earlier
        if not (same(end, other_end) and column.went_like(other))
    }
    return min(groups - unlike, default=len(groups) + 1)


def _visits(steps: list[Step]) -> list[Visit]:
    visits = []
    for step in steps:
        if nodes := [node for node in step.summary.get("nodes", ()) if node != channels.START]:
            outer = f"{channels.graph_path(step.ns)}|" * bool(step.ns)
            visits.append(Visit(step, tally(outer + node for node in nodes)))
    return visits
