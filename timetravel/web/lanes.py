"""Laying a thread's branches out in lanes, as a git graph does."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import count, pairwise

from django.utils.safestring import SafeString, mark_safe

MAX_LANES = 8  # further branches share the last lane
_STEP, _MARGIN, _DOT_Y, _BEND_Y = 14, 10, 17, 34


@dataclass(frozen=True, slots=True)
class Track:
    """What to draw beside one row. `lane` is None where lines only pass by."""

    above: frozenset[int]
    below: frozenset[int]
    lane: int | None = None
    forks: frozenset[int] = frozenset()

    @property
    def lanes(self) -> int:
        return min(max([0, self.lane or 0, *self.above, *self.below]) + 1, MAX_LANES)

    def svg(self, lanes: int, dot: str) -> SafeString:
        return _drawing(self, lanes, dot)


_NONE, _FIRST = frozenset[int](), frozenset({0})
_STRAIGHT = Track(_FIRST, _FIRST, 0)


@lru_cache(maxsize=256)
def _drawing(track: Track, lanes: int, dot: str) -> SafeString:
    parts = []
    for lane in track.above | track.below:
        css, x = f"lane-{min(lane, MAX_LANES - 1)}", _x(lane)
        top = 0 if lane in track.above else _BEND_Y if lane in track.forks else _DOT_Y
        bottom = "100%" if lane in track.below else _DOT_Y
        parts.append(f'<line class="{css}" x1="{x}" y1="{top}" x2="{x}" y2="{bottom}"/>')
        if lane in track.forks:
            curve = f"M{_x(track.lane or 0)} {_DOT_Y}Q{x} {_DOT_Y} {x} {_BEND_Y}"
            parts.append(f'<path class="{css}" d="{curve}"/>')
    if track.lane is not None:
        css = f"dot lane-{min(track.lane, MAX_LANES - 1)} {dot}"
        parts.append(f'<circle class="{css}" cx="{_x(track.lane)}" cy="{_DOT_Y}" r="4.5"/>')
    width = _x(lanes - 1) + _MARGIN
    return mark_safe(f'<svg width="{width}" aria-hidden="true">{"".join(parts)}</svg>')


def _x(lane: int) -> int:
    return _MARGIN + _STEP * min(lane, MAX_LANES - 1)


def lay_out(nodes: Sequence[tuple[str, str]], head: str) -> dict[str, Track]:
    """`nodes` is each ID with its parent's, oldest first. Lane 0 leads to the head."""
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
    awaited: dict[str, int] = {}  # the lane that runs down to each child still to come

    def free(*taken: int) -> int:
        return next(lane for lane in count(1) if lane not in {*awaited.values(), *taken})

    for index, (node, _) in enumerate(nodes):
        above = frozenset(awaited.values())
        lane = awaited.pop(node, None)
        if lane is None:
            # A line whose start is not stored may use lane 0 if it is a single, earlier step.
            lane = 0 if node in live or (index < live_from and not children[node]) else free()
        forks = set()
        for rank, child in enumerate(sorted(children[node], key=lambda child: child not in live)):
            goes_on = rank == 0 and (child in live or node not in live)
            awaited[child] = lane if goes_on else free(lane)
            forks |= set() if goes_on else {awaited[child]}
        tracks[node] = Track(above, frozenset(awaited.values()), lane, frozenset(forks))
    return tracks
