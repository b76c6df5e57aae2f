"""The rows of a thread's timeline, grouped by turn.

It reads derived columns of the archive only, never a stored value. Unless all are asked for, the
checkpoints that tell nothing are folded away: see `_is_quiet`, and `Row.must_show` for exceptions.
"""

import datetime as dt
import logging
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from itertools import count, islice
from typing import Any, NamedTuple

from django.db.models import Q, QuerySet
from django.utils.text import Truncator

from timetravel.archive.history import Step, Steps
from timetravel.archive.related_tables import Belongings, belongings_of
from timetravel.experiments.queries import forks_under
from timetravel.formats import channels, story
from timetravel.formats.english import duration, tally
from timetravel.formats.rows import Key
from timetravel.formats.story import Line, is_middleware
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

from .logs.links import LineLink, link_lines
from .story import MAX_VALUES, Phrase, html_of, own_nodes, phrase_of, stories_of, values_in
from .tracks import NO_COLUMNS, Track, draw_track, lay_out

WINDOW = 48
_LONG_WAIT = 60
MAX_LINES = 500
_MAX_OFFSHOOTS = 8
_MAX_INDENT = 4
_MAX_LABEL = 70
_EVENTS = {"flaw", "raised", "asked"}
_MAX_PHRASES = 6
_RESULTS = {story.RESULT, story.FAILED, story.DECLINED}
_RAISED = {story.RAISED, story.TOOL_RAISED}
_GRAVE = {*_RAISED, story.FAILED, story.QUESTION, story.APPROVAL, story.ANSWER}
_ORIGINS = {"input": "Input", "update": "Edit", "fork": "Fork"}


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
    is_quiet: bool = False
    turn: int = 0  # the number of the turn that starts here
    story: list[Line] = field(default_factory=list)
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
    # Those, and the lines of the steps that are folded away just before it.
    listed_lines: list[LineLink] = field(default_factory=list)
    # The application's own nodes among those steps.
    idle: str = ""
    offshoots: list[Offshoot] = field(default_factory=list)
    more_offshoots: int = 0
    decisions: list[Decision] = field(default_factory=list)
    outside: list[str] = field(default_factory=list)
    operations: list[Operation] = field(default_factory=list)

    @property
    def must_show(self) -> bool:
        """Whether something is listed under it, for which even a quiet step stays in view."""
        acted = self.offshoots or self.decisions or self.outside or self.operations
        warned = any(link.line.level >= logging.WARNING for link in self.lines)
        return bool(acted or warned or self.is_noted)

    # A template is slow to work these out, and a page has many rows.

    @property
    def id(self) -> str:
        return str(self.point.pk)

    @property
    def css(self) -> str:
        marks = {"aside": self.track.column, "base": self.is_base, "opens-turn": self.turn}
        return " ".join(["step", *(name for name, applies in marks.items() if applies)])

    @property
    def raised(self) -> list[Phrase]:
        return [phrase_of(line) for line in self.story if line.kind in _RAISED]

    @property
    def heading(self) -> str:
        """Its title, for the panel beside the timeline."""
        tools = (story.FAILED, story.TOOL_RAISED)
        failed = tally(line.name or "A tool" for line in self.story if line.kind in tools)
        return f"{failed} failed" if failed else self.title

    @property
    def phrases(self) -> list[Phrase]:
        """What it says under its title. An error or a question is never among what is left out."""
        asked = {(story.CALL, *line[1:]) for line in self.story if line.kind == story.APPROVAL}
        lines = [line for line in self.story if line.kind != story.VALUE and line not in asked]
        shown = [line for at, line in enumerate(lines) if at < _MAX_PHRASES or line.kind in _GRAVE]
        if left_out := len(lines) - len(shown):
            shown.append(Line(story.MORE, "", f"and {left_out} more"))
        phrases = [phrase_of(line, under=self.title) for line in shown]
        if not self._speaks and (values := values_in(self.story)):
            phrases.insert(0, Phrase("values", "", "", values))
        return phrases + self._untold_stops({line.kind for line in lines})

    @property
    def phrases_html(self) -> str:
        return html_of(self.phrases)

    @property
    def _speaks(self) -> bool:
        return any(line.kind in story.SPOKEN for line in self.story)

    def _untold_stops(self, told: set[str]) -> list[Phrase]:
        """Errors and questions by their nodes' names, where their own words cannot be shown."""
        summary, phrases = self.point.summary, []
        if (nodes := summary.get("raised")) and not told & _RAISED:
            phrases.append(Phrase("bad", "✕ then ", ", ".join(nodes), " raised an error"))
        elif self.point.tool_errors and not self.story:
            phrases.append(Phrase("bad", "✕ ", "", "A tool failed"))
        if (nodes := summary.get("asked")) and not told & {story.QUESTION, story.APPROVAL}:
            asker = ", ".join(own_nodes(nodes)) or "the agent"
            phrases.append(Phrase("ask", "◆ then ", asker, " asked a question"))
        return phrases

    @property
    def indent(self) -> str:
        return f"depth-{self.depth}"

    @property
    def label(self) -> str:
        title = visible(self.title)
        return title if len(title) <= _MAX_LABEL else Truncator(title).chars(_MAX_LABEL)

    @property
    def changed(self) -> str:
        """The fields that it changed, but for those that its phrases show."""
        values = [line.name for line in self.story if line.kind == story.VALUE]
        shown = ["messages"] if self._speaks else values[:MAX_VALUES]
        shown.append(channels.EDITED_CALLS)  # the review middleware's own bookkeeping
        changed = self.point.summary.get("changed", ())
        return ", ".join(name for name in changed if name not in shown)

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
        return bool(self.is_head or self.listed_lines or "flaw" in self.point.summary)


class _PlacedStep(NamedTuple):
    point: Step
    depth: int
    track: Track


class Timeline:
    """A thread's steps. `order` has those that playback visits, and `rows` a window of them.

    `lines` are the log lines to list under them, and `noted` the steps that have a note.
    """

    def __init__(
        self,
        thread: Thread,
        steps: Steps,
        selected: Key,
        has: Belongings | None = None,
        *,
        base: Key | None = None,
        noted: Collection[Key] = (),
        lines: QuerySet[LogLine] | None = None,
        everything: bool = False,
    ) -> None:
        self._thread, self._steps = thread, steps
        self._has = belongings_of(thread) if has is None else has
        places = list(_arrange(steps, thread.head_id))
        head = thread.head
        quiet = [place.point.key != head and _is_quiet(place, steps) for place in places]
        self.quiet_count, self._everything = sum(quiet), everything
        self._positions = {place.point.key: at for at, place in enumerate(places)}
        self._here = self._positions.get(selected, 0)
        telling = [at for at in range(len(places)) if everything or not quiet[at]]
        self.rows = [
            Row(*places[at], quiet[at]) for at in self._choose_window(telling, len(places))
        ]
        turns = _turn_numbers(steps)
        for row in self.rows:
            key = row.point.key
            row.is_selected, row.is_base, row.is_noted = key == selected, key == base, key in noted
            row.turn = turns.get(key, 0)
        self.has_branches = any(place.track.forks for place in places)
        if Experiment in self._has:
            self._add_experiments()
        self._add_actions()
        if lines is not None:
            self._add_lines(lines)
        self._fold()
        self.order = [places[at].point.key for at in telling]
        if not (self.earlier or self.later or everything):
            self.order = [row.point.key for row in self.rows if row.must_show or not row.is_quiet]
        self.at = max(0, bisect_right(self.order, self._here, key=self._positions.__getitem__) - 1)
        self._describe()

    def _choose_window(self, telling: list[int], count: int) -> range:
        """The places of the steps around the selection, with the quiet ones among them."""
        # Windows start at fixed places, so that the rows stay put while one steps through them.
        stride, at = WINDOW // 2, bisect_left(telling, self._here)
        self.earlier = max(0, min((at - stride // 2) // stride * stride, len(telling) - WINDOW))
        self.later = max(0, len(telling) - self.earlier - WINDOW)
        first = telling[self.earlier - 1] + 1 if self.earlier else 0
        return range(first, telling[-self.later - 1] + 1 if self.later else count)

    @property
    def selected(self) -> Row | None:
        return next((row for row in self.rows if row.is_selected), None)

    @property
    def moves(self) -> dict[str, Key]:
        """Where the arrows lead, and the links at the window's ends."""
        before = bisect_left(self.order, self._here, key=self._positions.__getitem__)
        after = bisect_right(self.order, self._here, key=self._positions.__getitem__)
        places = {"previous": before - 1, "next": after}
        places |= {"earlier": self.earlier - 1, "later": self.earlier + WINDOW}
        return {name: self.key_at(index) for name, index in places.items()}

    def key_at(self, index: int) -> Key:
        order = self.order or list(self._positions)
        return order[max(0, min(index, len(order) - 1))]

    def _fold(self) -> None:
        """Drop the quiet rows. The row after them takes over their waits and their log lines."""
        shown: list[Row] = []
        folded: list[Row] = []
        for row in self.rows:
            stays = self._everything or row.is_selected or row.is_base or row.must_show
            if row.is_quiet and not stays:
                folded.append(row)
                continue
            group, folded = [*folded, row], []
            row.listed_lines = [link for each in group for link in each.lines]
            idle = [node for each in group[:-1] for node in each.point.summary.get("nodes", ())]
            row.idle = visible(tally(own_nodes(idle)))
            waits = (self._steps.seconds(each.point) or 0 for each in group)
            if waited := sum(seconds for seconds in waits if seconds >= _LONG_WAIT):
                row.waited = duration(waited)
            if not shown and not group[0].track.above and not row.idle:
                row.track = replace(row.track, above=NO_COLUMNS)
            shown.append(row)
        self.rows = shown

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
        stories = stories_of(self._thread, [row.point for row in self.rows])
        begun = self._namespaces_before()
        for row in self.rows:
            point, seconds = row.point, self._steps.seconds(row.point)
            row.story = stories.get(point.key, [])
            row.title = _title_by_story(row) or _title_of(point.origin, point.summary)
            if not (self._everything or row.turn) and _is_middleware(point):
                row.title = _title_for_middleware(row)
            if point.origin == "fork" and point.summary.get("run") in rolled_back:
                row.title = "Rollback"
            if point.key == head:
                row.is_head, row.head_label = True, "last head" if point.gone else "live head"
                if self._thread.source.origin_id:
                    row.head_label = "latest"
            timed = point.origin == "loop" and not row.turn
            if timed and seconds is not None and seconds < _LONG_WAIT:
                row.took = duration(seconds)
            if point.gap or row.waited or row.idle:
                row.wait_drawing = draw_track(Track(row.track.above, row.track.above), columns)
            if point.origin == "update" and point.summary.get("run") in names:
                row.note = f"by {names[point.summary['run']]}"
            elif point.parent_id and point.parent not in self._steps and not point.gap:
                row.note = "the step before it is not stored"
            elif point.ns not in begun and not _subagent_of(row):
                row.note = f"of subgraph {channels.graph_path(point.ns).rpartition('|')[2]}"
            begun.add(point.ns)
            outside = row.turn or point.origin in _ORIGINS
            dot = "head" if row.is_head else "outside" if outside else ""
            dot += " failed" if point.tool_errors else ""
            row.drawing = draw_track(row.track, columns, dot)
            if row.decisions or row.outside or row.operations:
                row.passing_drawing = draw_track(Track(row.track.below, row.track.below), columns)
            for offshoot in row.offshoots:
                offshoot.drawing = draw_track(offshoot.track, columns, "outside")

    def _namespaces_before(self) -> set[str]:
        """The graphs that began before the window."""
        first = self._positions[self.rows[0].point.key] if self.rows and self.earlier else 0
        return {"", *(key.ns for key in islice(self._positions, first))}

    def _add_lines(self, lines: QuerySet[LogLine]) -> None:
        """Put the window's log lines under their steps. If there are too many, the gravest win."""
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


def _is_quiet(place: _PlacedStep, steps: Steps) -> bool:
    """Whether a step tells nothing: a run's raw input, middleware, or a step with no change."""
    point, track = place.point, place.track
    summary = point.summary
    if point.turns is not None or point.gap or not _EVENTS.isdisjoint(summary):
        return False
    if track.forks or (track.column is not None and track.column not in track.below):
        return False  # a branch starts or ends here
    if point.parent_id and point.parent not in steps:
        return False
    if point.origin == "input":  # the next step holds the same, unless the graph is a function
        taken_in = steps[steps.result_of(point.key)].summary.get("nodes") == [channels.START]
        return taken_in and summary.keys().isdisjoint(("dropped", "changed"))
    if point.origin != "loop":
        return False
    return "changed" not in summary or _is_middleware(point)


def _turn_numbers(steps: Steps) -> dict[Key, int]:
    numbers, number = {}, 0
    for key, step in steps.items():
        if step.turns:
            numbers[key] = number = number + step.turns
    return numbers


def _subagent_of(row: Row) -> str:
    return next((line.name for line in row.story if line.kind == story.SUBAGENT), "")


def _title_by_story(row: Row) -> str:
    """A title that says more than the step's nodes do, if there is one."""
    point = row.point
    nodes = own_nodes(point.summary.get("nodes", ()))
    if point.origin != "loop":
        return ""
    if row.turn:
        first = row.turn - (point.turns or 1) + 1
        turns = f"Turn {first}" if first == row.turn else f"Turns {first} to {row.turn}"
        return " · ".join(filter(None, (turns, tally(nodes))))
    if agent := _subagent_of(row):
        return f"Subagent {agent}"
    results = [line for line in row.story if line.kind in _RESULTS]
    if results and nodes and all("tool" in node.lower() for node in nodes):
        return tally(line.name or "A tool" for line in results)
    return ""


def _title_for_middleware(row: Row) -> str:
    """Such a step mostly shows for what came after it, and is named after that."""
    summary = row.point.summary
    for line in row.story:
        if line.kind == story.DECLINED:
            return "Rejected"
        if line.kind == story.TOOL_RAISED:
            return line.name
        if line.kind in (story.QUESTION, story.APPROVAL):
            return line.kind.capitalize()
    if row.point.turns is None and "next" not in summary:
        return "Finished"
    return tally(node.rpartition(".")[0] for node in summary["nodes"])


def _is_middleware(point: Step) -> bool:
    nodes = point.summary.get("nodes", ())
    return bool(nodes) and all(map(is_middleware, nodes))


def _title_of(origin: str, summary: dict[str, Any]) -> str:
    nodes = [node for node in summary.get("nodes", ()) if node != channels.START]
    started = "Start" if summary.get("nodes") else "Checkpoint"
    return tally(nodes) or _ORIGINS.get(origin) or started


def title_in(thread: Thread, step: Step | Checkpoint) -> str:
    """What a step is called. A rollback, which to LangGraph is a fork, is a "Rollback"."""
    run = step.summary.get("run", 0) if step.origin == "fork" else 0
    rollback = Operation.Action.ROLLBACK
    if 0 < run < 2**63 and thread.operations.filter(action=rollback, run=run).exists():
        return "Rollback"
    return _title_of(step.origin, step.summary)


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
        yield _PlacedStep(point, 1, Track(NO_COLUMNS, NO_COLUMNS))
