"""A layered drawing of a directed graph, from top to bottom.

Cycles are broken by turning their closing edges round. Nodes go into rows, an edge that spans
rows gets a slot in each, rows are ordered to cross less, and slots drift towards their neighbours.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import combinations, pairwise
from statistics import fmean

Link = tuple[str, str]
HEIGHT = 34
_PITCH, _GAP, _MARGIN, _LOOP, _ARROW = 68, 22, 14, 26, 7
_SWEEPS = 8


@dataclass(eq=False, slots=True)
class Slot:
    """A node, or with no width the place where an edge passes a row. `x` is its centre."""

    row: int
    width: int = 0
    spare: int = 0
    x: float = 0
    above: list["Slot"] = field(default_factory=list)
    below: list["Slot"] = field(default_factory=list)

    @property
    def top(self) -> int:
        return _MARGIN + self.row * _PITCH


@dataclass(frozen=True, slots=True)
class Drawing:
    width: int
    height: int
    slots: dict[str, Slot]
    paths: dict[Link, str]


def draw(widths: dict[str, int], links: list[Link], last: str = "") -> Drawing:
    """The first node is at the top and `last` at the bottom. `paths` are SVG path data."""
    ranks = _rank(list(widths), links, last)
    slots = {
        name: Slot(ranks[name], width, _LOOP * ((name, name) in links))
        for name, width in widths.items()
    }
    rows: list[list[Slot]] = [[] for _ in range(max(ranks.values()) + 1)]
    for slot in slots.values():
        rows[slot.row].append(slot)
    chains = {link: _chain(slots[link[0]], slots[link[1]], rows) for link in links}
    _order(rows)
    width = _place(rows)
    paths = {link: _path(slots[link[0]], chain) for link, chain in chains.items()}
    return Drawing(width, (len(rows) - 1) * _PITCH + HEIGHT + 2 * _MARGIN, slots, paths)


def _rank(names: list[str], links: list[Link], last: str) -> dict[str, int]:
    targets = defaultdict(list)
    for source, target in links:
        targets[source].append(target)
    finished: list[str] = []
    entered = set()

    def visit(name: str) -> None:
        if name not in entered:
            entered.add(name)
            for target in sorted(targets[name], key=names.index):
                visit(target)
            finished.append(name)

    for name in names:
        visit(name)
    # In reverse order of finishing, only the edges that close a cycle point backwards.
    order = {name: index for index, name in enumerate(reversed(finished))}
    ranks = dict.fromkeys(names, 1) | {names[0]: 0}
    forward = [sorted(link, key=order.__getitem__) for link in links if link[0] != link[1]]
    for upper, lower in sorted(forward, key=lambda pair: order[pair[0]]):
        ranks[lower] = max(ranks[lower], ranks[upper] + 1)
    if last in ranks and not targets[last]:
        ranks[last] = 1 + max(rank for name, rank in ranks.items() if name != last)
    return ranks


def _chain(source: Slot, target: Slot, rows: list[list[Slot]]) -> list[Slot]:
    """An edge's slots from top to bottom."""
    if source is target:
        return [source]
    upper, lower = sorted((source, target), key=lambda slot: slot.row)
    passing = [Slot(row) for row in range(upper.row + 1, lower.row)]
    for slot in passing:
        rows[slot.row].append(slot)
    for one, other in pairwise(chain := [upper, *passing, lower]):
        one.below.append(other)
        other.above.append(one)
    return chain


def _order(rows: list[list[Slot]]) -> None:
    def number(row: list[Slot]) -> None:
        for index, slot in enumerate(row):
            slot.x = index - len(row) / 2

    def crossings(row: list[Slot]) -> int:
        lines = [(slot.x, other.x) for slot in row for other in slot.below]
        return sum((a - c) * (b - d) < 0 for (a, b), (c, d) in combinations(lines, 2))

    for row in rows:
        number(row)
    tried = []
    for sweep in range(_SWEEPS):
        for row in reversed(rows) if sweep % 2 else rows:
            pull = {slot: _mean(slot, slot.below if sweep % 2 else slot.above) for slot in row}
            row.sort(key=pull.__getitem__)
            number(row)
        tried.append((sum(map(crossings, rows)), [list(row) for row in rows]))
    rows[:] = min(tried, key=lambda attempt: attempt[0])[1]


def _mean(slot: Slot, neighbours: list[Slot]) -> float:
    return fmean(other.x for other in neighbours) if neighbours else slot.x


def _place(rows: list[list[Slot]]) -> int:
    """Sets each slot's `x`, and returns the width of the whole."""
    for sweep in range(_SWEEPS * 5):
        for row in reversed(rows) if sweep % 2 else rows:
            _spread(row, [_wish(slot) for slot in row])
    slots = [slot for row in rows for slot in row]
    left = min(slot.x - slot.width / 2 for slot in slots) - _MARGIN
    for slot in slots:
        slot.x = round(slot.x - left)
    return round(max(slot.x + slot.width / 2 + slot.spare for slot in slots)) + _MARGIN


def _wish(slot: Slot) -> float:
    """Nodes line up with nodes and passing edges with themselves, which keeps both straight."""
    near = slot.above + slot.below
    return _mean(slot, [other for other in near if bool(other.width) == bool(slot.width)] or near)


def _spread(row: list[Slot], wishes: list[float]) -> None:
    """As near to the wishes as order and spacing allow: neighbours that collide move as one."""
    offsets = [0.0]
    for one, other in pairwise(row):
        offsets.append(offsets[-1] + (one.width + other.width) / 2 + one.spare + _GAP)
    groups: list[list[float]] = []
    for wish, offset in zip(wishes, offsets, strict=False):
        groups.append([wish - offset])
        while len(groups) > 1 and fmean(groups[-2]) > fmean(groups[-1]):
            groups[-2:] = [groups[-2] + groups[-1]]
    shifts = [shift for group in groups for shift in [fmean(group)] * len(group)]
    for slot, shift, offset in zip(row, shifts, offsets, strict=False):
        slot.x = shift + offset


def _port(slot: Slot, side: list[Slot], other: Slot, upward: bool) -> int:
    """Edges meet a node side by side, in the order of where they come from."""
    index = sorted(side, key=lambda near: near.x).index(other) + (upward and side.count(other) > 1)
    step = min(18, slot.width * 0.7 / len(side))
    return round(slot.x + (index - (len(side) - 1) / 2) * step)


def _path(source: Slot, chain: list[Slot]) -> str:
    if len(chain) == 1:
        x, y = round(source.x + source.width / 2), source.top + HEIGHT // 2
        return f"M{x} {y - 7}C{x + 32} {y - 18} {x + 32} {y + 18} {x + _ARROW} {y + 9}"
    upward, points = source is not chain[0], []
    for upper, lower in pairwise(chain):
        points.append((_port(upper, upper.below, lower, upward), upper.top + HEIGHT))
        points.append((_port(lower, lower.above, upper, upward), lower.top))
    if upward:
        points.reverse()
    points[-1] = (points[-1][0], points[-1][1] + (_ARROW if upward else -_ARROW))
    curves = (
        f"C{x} {(y + to_y) // 2} {to_x} {(y + to_y) // 2} {to_x} {to_y}"
        for (x, y), (to_x, to_y) in pairwise(points)
    )
    return f"M{points[0][0]} {points[0][1]}{''.join(curves)}"
