"""The rows of a thread's timeline, with its branches in columns as in a git graph.

It reads derived columns of the archive only, never a stored value.
"""

import datetime as dt
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import count, pairwise
from typing import Any, NamedTuple

from django.db.models import Q, QuerySet
from django.utils.safestring import SafeString, mark_safe
from django.utils.text import Truncator

from timetravel.archive.history import Step, Steps
from timetravel.archive.related_tables import Belongings, belongings_of
from timetravel.experiments.queries import forks_under
from timetravel.formats import channels
from timetravel.formats.english import duration, tally
from timetravel.formats.rows import Key
from timetravel.markup import visible
from timetravel.models import (
    Checkpoint,
    Decision,
    Experiment,
    LogLine,
    Operation,
    OutsideAction,
    Run,
    Thread,
)
from timetravel.pages import time_tag
from timetravel.reviews.receipts import decisions_of

from .logs.links import LineLink, lines_of, link_lines

_MAX_COLUMNS = 8  # further branches share the last column
_STEP, _MARGIN, _DOT_Y, _BEND_Y = 14, 10, 17, 34
_NONE, _FIRST = frozenset[int](), frozenset({0})
WINDOW = 120
_LONG_WAIT = 60
MAX_LINES = 500
_MAX_OFFSHOOTS = 8
_MAX_INDENT = 4
_MAX_LABEL = 70
_EVENTS = {"flaw", "raised", "asked"}
_ORIGINS = {"input": "Input", "update": "Edit", "fork": "Fork"}


@dataclass(frozen=True, slots=True)
class Track:
    """What to draw beside one row. `column` is None where lines only pass by."""

    above: frozenset[int]
    below: frozenset[int]
    column: int | None = None
    forks: frozenset[int] = frozenset()

    @property
    def columns(self) -> int:
        return min(max([0, self.column or 0, *self.above, *self.below]) + 1, _MAX_COLUMNS)


_STRAIGHT = Track(_FIRST, _FIRST, 0)


@dataclass(slots=True)
class Offshoot:
    """An experiment, as a branch under the step that it started from."""

    experiment: Experiment
    depth: int
    track: Track
    drawing: str = ""


@dataclass(slots=True)
class Row:
    """One checkpoint in the timeline, with all that is listed under it."""

    point: Step
    depth: int
    track: Track
    title: str = ""
    took: str = ""
    waited: str = ""
    note: str = ""
    is_head: bool = False
    head_label: str = ""
    is_selected: bool = False
    is_base: bool = False
    is_noted: bool = False
    url: str = ""
    drawing: str = ""
    wait_drawing: str = ""
    passing_drawing: str = ""  # beside what is listed under the row
    lines: list[LineLink] = field(default_factory=list)
    offshoots: list[Offshoot] = field(default_factory=list)
    more_offshoots: int = 0
    decisions: list[Decision] = field(default_factory=list)
    outside: list[str] = field(default_factory=list)
    operations: list[Operation] = field(default_factory=list)

    # A template is slow to work these out, and a page has many rows.

    @property
    def id(self) -> str:
        return str(self.point.pk)

    @property
    def css(self) -> str:
        aside, base = " aside" if self.track.column else "", " base" if self.is_base else ""
        return f"step{aside}{base}"

    @property
    def indent(self) -> str:
        return f"depth-{self.depth}"

    @property
    def label(self) -> str:
        title = visible(self.title)
        return title if len(title) <= _MAX_LABEL else Truncator(title).chars(_MAX_LABEL)

    @property
    def changed(self) -> str:
        return ", ".join(self.point.summary.get("changed", ()))

    @property
    def when(self) -> str:
        time = self.point.time
        return self.took or (time_tag(time, form="%H:%M:%S") if time else "time unknown")

    @property
    def shows_next(self) -> bool:
        """Whether it is a head with work to do, that no question or error explains."""
        summary = self.point.summary
        explained = summary.get("asked") or summary.get("raised")
        return bool(self.is_head and summary.get("next") and not explained)

    @property
    def has_marks(self) -> bool:
        return bool(self.note or self.is_head or self.is_base or self.is_noted or self.point.gone)

    @property
    def has_events(self) -> bool:
        return bool(self.is_head or self.lines or self.point.summary.keys() & _EVENTS)


class _PlacedStep(NamedTuple):
    point: Step
    depth: int
    track: Track


class Timeline:
    """A thread's steps. `order` is all of them, and `rows` the window around the selection."""

    def __init__(
        self, thread: Thread, steps: Steps, selected: Key, has: Belongings | None = None
    ) -> None:
        self._thread, self._steps = thread, steps
        self._has = belongings_of(thread) if has is None else has
        places = list(_arrange(steps, thread.head_id))
        self.order = [place.point.key for place in places]
        self.at = self.order.index(selected) if selected in steps else 0
        # Windows start at fixed places, so that the rows stay put while one steps through them.
        stride = WINDOW // 2
        self.earlier = max(0, min((self.at - stride // 2) // stride * stride, len(places) - WINDOW))
        self.rows = [Row(*place) for place in places[self.earlier : self.earlier + WINDOW]]
        self.later = len(places) - self.earlier - len(self.rows)
        self.has_branches = any(place.track.forks for place in places)
        if Experiment in self._has:
            self._add_experiments()
        self._add_actions()
        self._describe()

    def key_at(self, index: int) -> Key:
        return self.order[max(0, min(index, len(self.order) - 1))]

    def _add_experiments(self) -> None:
        forks = forks_under(self._thread)
        self.has_branches |= bool(forks)

        def with_own_forks(found: list[Experiment], depth: int) -> Iterator[tuple[Experiment, int]]:
            for experiment in found:
                yield experiment, min(depth, _MAX_INDENT)
                yield from with_own_forks(forks[experiment.thread_id], depth + 1)

        for row in self.rows if forks else ():
            here = [found for found in forks[self._thread.pk] if found.key == row.point.key]
            if not (tree := list(with_own_forks(here, row.depth))):
                continue
            shown, below = tree[-_MAX_OFFSHOOTS:], row.track.below
            taken = {*row.track.above, *below, row.track.column}
            column = next(n for n in count(1) if n not in taken)
            row.more_offshoots = len(tree) - len(shown)
            row.track = replace(row.track, below=below | {column}, forks=row.track.forks | {column})
            for experiment, depth in shown:
                after = below if experiment is shown[-1][0] else below | {column}
                track = Track(below | {column}, after, column)
                row.offshoots.append(Offshoot(experiment, depth, track))

    def _add_actions(self) -> None:
        """What people did at each step, here or outside the dashboard."""
        thread, rows = self._thread, {row.point.key: row for row in self.rows}
        if Run in self._has:
            for decision in decisions_of(thread).defer("draft", "review__payload"):
                if row := rows.get(Key(decision.review.ns, decision.checkpoint_id)):
                    row.decisions.append(decision)
        if OutsideAction in self._has:
            actions = thread.outside_actions.order_by("kind").distinct()
            for kind, *place in actions.values_list("kind", "ns", "checkpoint_id"):
                if row := rows.get(Key(*place)):
                    row.outside.append(str(OutsideAction.Kind(kind).label))
        if Operation in self._has:
            started = thread.operations.filter(run__started_at__isnull=False).select_related("run")
            operations = list(started.exclude(run__status=Run.Status.REFUSED).order_by("pk"))
            for row in self.rows:
                row.operations = [found for found in operations if _is_at(found, row.point)]

    def _describe(self) -> None:
        names: dict[int, str] = {}
        rolled_back: set[int] = set()
        tags = [tag for row in self.rows if 0 < (tag := row.point.summary.get("run", 0)) < 2**63]
        if tags:
            decided = Decision.objects.filter(review__thread=self._thread, run__in=tags)
            names.update(decided.values_list("run", "actor_name"))
            rollbacks = self._thread.operations.filter(action=Operation.Action.ROLLBACK)
            rolled_back.update(rollbacks.filter(run__in=tags).values_list("run", flat=True))
        head = self._thread.head
        columns = max((track.columns for track in {row.track for row in self.rows}), default=1)
        for row in self.rows:
            point, seconds = row.point, self._steps.seconds(row.point)
            row.title = _title_of(point.origin, point.summary)
            if point.origin == "fork" and point.summary.get("run") in rolled_back:
                row.title = "Rollback"
            if point.key == head:
                row.is_head, row.head_label = True, "last head" if point.gone else "live head"
                if self._thread.source.origin_id:
                    row.head_label = "latest"
            if seconds is not None and seconds >= _LONG_WAIT:
                row.waited = duration(seconds)
            elif seconds is not None and point.origin == "loop":
                row.took = duration(seconds)
            if point.gap or row.waited:
                row.wait_drawing = _drawing(Track(row.track.above, row.track.above), columns)
            if point.origin == "update" and point.summary.get("run") in names:
                row.note = f"by {names[point.summary['run']]}"
            elif point.parent_id and point.parent not in self._steps and not point.gap:
                row.note = "the step before it is not stored"
            elif point.ns and not point.parent_id:
                row.note = f"of subgraph {channels.graph_path(point.ns).rpartition('|')[2]}"
            dot = "head" if row.is_head else "outside" if point.origin in _ORIGINS else ""
            row.drawing = _drawing(row.track, columns, dot)
            if row.decisions or row.outside or row.operations:
                row.passing_drawing = _drawing(Track(row.track.below, row.track.below), columns)
            for offshoot in row.offshoots:
                offshoot.drawing = _drawing(offshoot.track, columns, "outside")

    def add_lines(self, level: Q, among: QuerySet[LogLine] | None = None) -> None:
        """Put the window's log lines under their steps. If there are too many, the gravest win."""
        lines = (lines_of(self._thread) if among is None else among).filter(level)
        times = [row.point.time for row in self.rows if row.point.time]
        during = self._around(min(times), max(times)) if times else Q()
        ids = {key for row in self.rows for key in (row.point.checkpoint_id, row.point.parent_id)}
        lines = lines.filter(during | Q(checkpoint_id__in=ids - {""})) if during else lines
        found = sorted(lines.order_by("-level", "time")[:MAX_LINES], key=lambda x: (x.time, x.pk))
        rows = {row.point.key: row for row in self.rows}
        for link in link_lines(self._thread, found):
            if (key := link.step_in(self._steps)) in rows:
                rows[key].lines.append(link)

    def _around(self, first: dt.datetime, last: dt.datetime) -> Q:
        """When the window's lines can be: from the root step before it to the one after."""
        roots = [step.time for step in self._steps.values() if step.time and not step.ns]
        during = Q()
        if self.earlier and (before := [time for time in roots if time < first]):
            during &= Q(time__gte=max(before).replace(microsecond=0))
        if self.later and (after := [time for time in roots if time > last]):
            during &= Q(time__lte=min(after))
        return during


def _title_of(origin: str, summary: dict[str, Any]) -> str:
    nodes = [node for node in summary.get("nodes", ()) if node != channels.START]
    started = "Start" if summary.get("nodes") else "Checkpoint"
    return tally(nodes) or _ORIGINS.get(origin) or started


def title_in(thread: Thread, step: Step | Checkpoint) -> str:
    """What a step is called. A rollback, which to LangGraph is a fork, is a "Rollback"."""
    run = step.summary.get("run", 0) if step.origin == "fork" else 0
    rollbacks = thread.operations.filter(action=Operation.Action.ROLLBACK)
    if 0 < run < 2**63 and rollbacks.filter(run=run).exists():
        return "Rollback"
    return _title_of(step.origin, step.summary)


def lay_out(nodes: Sequence[tuple[str, str]], head: str) -> dict[str, Track]:
    """The track of each of `nodes`: IDs with their parents', oldest first.

    Column 0 leads to the head.
    """
    if len(nodes) > 1 and nodes[-1][0] == head and all(a[0] == b[1] for a, b in pairwise(nodes)):
        ends = {nodes[0][0]: Track(_NONE, _FIRST, 0), head: Track(_FIRST, _NONE, 0)}
        return {node: _STRAIGHT for node, _ in nodes} | ends
    position = {node: index for index, (node, _) in enumerate(nodes)}
    parents = {
        node: parent for node, parent in nodes if position.get(parent, len(nodes)) < position[node]
    }
    children = defaultdict(list)
    for node, parent in parents.items():
        children[parent].append(node)
    live, step = set(), head if head in position else None
    while step is not None:
        live.add(step)
        step = parents.get(step)
    live_from = min(map(position.__getitem__, live), default=0)

    tracks: dict[str, Track] = {}
    awaited: dict[str, int] = {}  # the column that runs down to each child still to come

    def free(*taken: int) -> int:
        return next(column for column in count(1) if column not in {*awaited.values(), *taken})

    for index, (node, _) in enumerate(nodes):
        above = frozenset(awaited.values())
        column = awaited.pop(node, None)
        if column is None:
            # A line whose start is not stored may use column 0 if it is a single, earlier step.
            column = 0 if node in live or (index < live_from and not children[node]) else free()
        forks = set()
        for rank, child in enumerate(sorted(children[node], key=lambda child: child not in live)):
            goes_on = rank == 0 and (child in live or node not in live)
            awaited[child] = column if goes_on else free(column)
            forks |= set() if goes_on else {awaited[child]}
        tracks[node] = Track(above, frozenset(awaited.values()), column, frozenset(forks))
    return tracks


def _is_at(operation: Operation, step: Step) -> bool:
    """Whether it made this checkpoint, or ran nodes from it."""
    if operation.action in Operation.RUNS_NODES:
        return operation.key == step.key
    return operation.run_id == step.summary.get("run")


def _arrange(steps: Steps, head: str) -> Iterator[_PlacedStep]:
    """Root checkpoints in order, each followed by those of the subgraphs that led to it."""
    nested, strays = defaultdict(list), []
    for point in (point for point in steps.values() if point.ns):
        caller = Key(point.enclosing_ns, point.enclosing_id)
        if caller in steps and caller.ns != point.ns:
            nested[steps.result_of(caller)].append(point)
        else:
            strays.append(point)

    def inside(key: Key, depth: int, track: Track) -> Iterator[_PlacedStep]:
        # Parallel subgraphs interleave in time, but each is easier to follow in one piece.
        group = nested.pop(key, []) if depth < 100 else []
        first = {point.ns: index for index, point in reversed(list(enumerate(group)))}
        for point in sorted(group, key=lambda point: first[point.ns]):
            yield _PlacedStep(point, min(depth, _MAX_INDENT), track)
            yield from inside(point.key, depth + 1, track)

    roots = [point for point in steps.values() if not point.ns]
    tracks = lay_out([(point.checkpoint_id, point.ancestor_id) for point in roots], head)
    for point in roots:
        track = tracks[point.checkpoint_id]
        yield _PlacedStep(point, 0, track)
        if point.key in nested:
            yield from inside(point.key, 1, Track(track.below, track.below))
    # Subgraph checkpoints whose caller is not stored still have to show.
    for point in [*strays, *(point for group in nested.values() for point in group)]:
        yield _PlacedStep(point, 1, Track(_NONE, _NONE))


@lru_cache(maxsize=256)
def _drawing(track: Track, columns: int, dot: str = "") -> SafeString:
    parts = []
    for column in track.above | track.below:
        css, x = f"branch-{min(column, _MAX_COLUMNS - 1)}", _x(column)
        top = 0 if column in track.above else _BEND_Y if column in track.forks else _DOT_Y
        bottom = "100%" if column in track.below else _DOT_Y
        parts.append(f'<line class="{css}" x1="{x}" y1="{top}" x2="{x}" y2="{bottom}"/>')
        if column in track.forks:
            curve = f"M{_x(track.column or 0)} {_DOT_Y}Q{x} {_DOT_Y} {x} {_BEND_Y}"
            parts.append(f'<path class="{css}" d="{curve}"/>')
    if track.column is not None:
        css = f"dot branch-{min(track.column, _MAX_COLUMNS - 1)} {dot}"
        parts.append(f'<circle class="{css}" cx="{_x(track.column)}" cy="{_DOT_Y}" r="4.5"/>')
    width = _x(columns - 1) + _MARGIN
    return mark_safe(f'<svg width="{width}" aria-hidden="true">{"".join(parts)}</svg>')


def _x(column: int) -> int:
    return _MARGIN + _STEP * min(column, _MAX_COLUMNS - 1)
