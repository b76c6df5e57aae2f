"""The rows of a thread's timeline. It reads derived columns only, never a stored value."""

import datetime as dt
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from timetravel.formats import channels
from timetravel.formats.rows import Key
from timetravel.formats.wording import tally
from timetravel.models import Checkpoint, Decision, Thread

from .lanes import Track, lay_out
from .times import duration

WINDOW = 120
LONG_WAIT = 60
_MAX_INDENT = 4
_ORIGINS = {"input": "Input", "update": "Edit", "fork": "Fork"}


class _Point(NamedTuple):
    pk: int
    ns: str
    checkpoint_id: str
    parent_id: str
    enclosing_ns: str
    enclosing_id: str
    origin: str
    time: dt.datetime | None
    step: int | None

    @property
    def key(self) -> Key:
        return Key(self.ns, self.checkpoint_id)


@dataclass(slots=True)
class Row:
    point: _Point
    depth: int
    track: Track
    summary: dict[str, Any] = field(default_factory=dict)
    title: str = ""
    took: str = ""
    waited: str = ""
    note: str = ""
    gone: bool = False
    is_head: bool = False
    url: str = ""
    drawing: str = ""
    wait_drawing: str = ""


@dataclass(frozen=True, slots=True)
class Timeline:
    """`earlier` and `later` are the checkpoints just outside the window, each with a count."""

    rows: list[Row]
    earlier: tuple[Key, int] | None
    later: tuple[Key, int] | None


def title_of(origin: str, summary: dict[str, Any]) -> str:
    nodes = [node for node in summary.get("nodes", ()) if node != channels.START]
    started = "Start" if summary.get("nodes") else "Checkpoint"
    return tally(nodes) or _ORIGINS.get(origin) or started


def build_timeline(thread: Thread, selected: Key) -> Timeline:
    stored = thread.checkpoint_set.order_by("checkpoint_id", "ns").values_list(*_Point._fields)
    points = {point.key: point for point in map(_Point._make, stored)}
    rows = list(_arrange(points, thread.head_id))
    at = next((index for index, row in enumerate(rows) if row.point.key == selected), 0)
    # Windows start at fixed places, so that the rows stay put while one steps through them.
    start = max(0, min((at - WINDOW // 4) // (WINDOW // 2) * (WINDOW // 2), len(rows) - WINDOW))
    end = start + WINDOW
    window = rows[start:end]
    _fill(thread, window, points)
    return Timeline(
        window,
        (rows[start - 1].point.key, start) if start else None,
        (rows[end].point.key, len(rows) - end) if end < len(rows) else None,
    )


def _arrange(points: dict[Key, _Point], head: str) -> Iterator[Row]:
    """Root checkpoints in order, each followed by those of the subgraphs that led to it."""
    results: dict[Key, Key] = {}
    for point in points.values():
        if point.origin == "loop":
            results.setdefault(Key(point.ns, point.parent_id), point.key)
    nested, strays = defaultdict(list), []
    for point in points.values():
        caller = Key(point.enclosing_ns, point.enclosing_id)
        if (
            point.ns
            and caller in points
            and caller.ns.count("|") <= point.ns.count("|")
            and caller.ns != point.ns
        ):
            nested[results.get(caller, caller)].append(point)
        elif point.ns:
            strays.append(point)

    def inside(key: Key, depth: int, track: Track) -> Iterator[Row]:
        # Parallel subgraphs interleave in time, but each is easier to follow in one piece.
        group = nested.pop(key, [])
        first = {point.ns: index for index, point in reversed(list(enumerate(group)))}
        for point in sorted(group, key=lambda point: first[point.ns]):
            yield Row(point, min(depth, _MAX_INDENT), track)
            yield from inside(point.key, depth + 1, track)

    roots = [point for point in points.values() if not point.ns]
    tracks = lay_out([(point.checkpoint_id, point.parent_id) for point in roots], head)
    for point in roots:
        track = tracks[point.checkpoint_id]
        yield Row(point, 0, track)
        if point.key in nested:
            yield from inside(point.key, 1, Track(track.below, track.below))
    # Subgraph checkpoints whose caller is not stored still have to show.
    for point in [*strays, *(point for group in nested.values() for point in group)]:
        yield Row(point, 1, Track(frozenset(), frozenset()))


def _fill(thread: Thread, rows: list[Row], points: dict[Key, _Point]) -> None:
    found = Checkpoint.objects.filter(pk__in=[row.point.pk for row in rows])
    details = {
        pk: (summary, gone) for pk, summary, gone in found.values_list("pk", "summary", "gone")
    }
    tags = {summary.get("run") for summary, _ in details.values()} - {None}
    decided = Decision.objects.filter(
        review__thread=thread, run__in=[t for t in tags if 0 < t < 2**63]
    )
    names = dict(decided.values_list("run", "actor_name"))
    lanes = max((row.track.lanes for row in rows), default=1)
    for row in rows:
        point = row.point
        row.summary, row.gone = details.get(point.pk, ({}, True))
        row.title, row.is_head = title_of(point.origin, row.summary), point.key == thread.head
        parent = points.get(Key(point.ns, point.parent_id))
        if parent and parent.time and point.time:
            seconds = (point.time - parent.time).total_seconds()
            if seconds >= LONG_WAIT:
                row.waited = duration(seconds)
                row.wait_drawing = Track(row.track.above, row.track.above).svg(lanes, "")
            elif point.origin == "loop":
                row.took = duration(seconds)
        if point.origin == "update" and row.summary.get("run") in names:
            row.note = f"by {names[row.summary['run']]}"
        elif point.parent_id and not parent:
            row.note = "the step before it is not stored"
        elif point.ns and not parent:
            row.note = f"of subgraph {channels.graph_path(point.ns).rpartition('|')[2]}"
        dot = "head" if row.is_head else "outside" if point.origin in _ORIGINS else ""
        row.drawing = row.track.svg(lanes, dot)
