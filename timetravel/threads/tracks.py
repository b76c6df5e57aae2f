"""A thread's branches in columns, as in a git graph, and their drawing beside each row."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import count, pairwise

from django.utils.safestring import SafeString, mark_safe

_MAX_COLUMNS = 8  # further branches share the last column
_STEP, _MARGIN, _DOT_Y, _BEND_Y = 14, 10, 17, 34
NO_COLUMNS, _FIRST = frozenset[int](), frozenset({0})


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


def lay_out(nodes: Sequence[tuple[str, str]], head: str) -> dict[str, Track]:
    """The track of each of `nodes`: IDs with their parents', oldest first.

    Column 0 leads to the head.
    """
    if len(nodes) > 1 and nodes[-1][0] == head and all(a[0] == b[1] for a, b in pairwise(nodes)):
        ends = {nodes[0][0]: Track(NO_COLUMNS, _FIRST, 0), head: Track(_FIRST, NO_COLUMNS, 0)}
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


@lru_cache(maxsize=256)
def draw_track(track: Track, columns: int, dot: str = "") -> SafeString:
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
