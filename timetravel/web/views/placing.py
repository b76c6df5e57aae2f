"""Where along its row each node of a layered drawing goes."""

from dataclasses import dataclass, field
from graphlib import TopologicalSorter
from itertools import pairwise
from statistics import fmean

HEIGHT, PITCH, MARGIN = 34, 66, 14
_GAP = 22
_SWEEPS, _ROUNDS = 8, 120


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
        return MARGIN + self.row * PITCH


Gaps = dict[Slot, dict[Slot, float]]


def _columns(rows: list[list[Slot]]) -> dict[Slot, Slot]:
    """For each slot, the top of the straight run that it is in. Runs never cross."""
    tops = {slot: slot for row in rows for slot in row}
    positions = {slot: index for row in rows for index, slot in enumerate(row)}
    for row in rows:
        reached = -1
        for slot in row:
            below = _peers(slot, slot.below)
            if (
                len(below) == 1
                and _peers(below[0], below[0].above) == [slot]
                and positions[below[0]] > reached
            ):
                tops[below[0]], reached = tops[slot], positions[below[0]]
    return tops


def _peers(slot: Slot, side: list[Slot]) -> list[Slot]:
    """Nodes line up with nodes, and a passing edge with itself."""
    return list(dict.fromkeys(other for other in side if bool(other.width) == bool(slot.width)))


def place(rows: list[list[Slot]]) -> int:
    """Sets each slot's `x`, and returns the width of the whole."""
    tops = _columns(rows)
    x = dict.fromkeys(tops.values(), 0.0)
    lefts: Gaps = {top: {} for top in x}
    rights: Gaps = {top: {} for top in x}
    for one, other in (pair for row in rows for pair in pairwise(row)):
        left, right = tops[one], tops[other]
        gap = max(lefts[right].get(left, 0), (one.width + other.width) / 2 + one.spare + _GAP)
        lefts[right][left] = rights[left][right] = gap
    near: dict[Slot, list[Slot]] = {top: [] for top in x}
    for slot, top in tops.items():
        near[top] += [tops[other] for other in slot.above + slot.below if tops[other] is not top]
    pulls = {top: [other for other in near[top] if top.width and other.width] for top in x}
    order = list(TopologicalSorter(lefts).static_order())

    # Linked nodes pull on each other. Pushing overlaps apart both ways keeps the result centred.
    rate = 1 / (1 + max(map(len, pulls.values())))
    for _ in range(_ROUNDS):
        low = {top: x[top] + rate * sum(x[other] - x[top] for other in pulls[top]) for top in x}
        high = dict(low)
        for top in order:
            high[top] = max([high[top], *(high[other] + gap for other, gap in lefts[top].items())])
        for top in reversed(order):
            low[top] = min([low[top], *(low[other] - gap for other, gap in rights[top].items())])
        x = {top: (low[top] + high[top]) / 2 for top in x}
    # Then each run takes up what slack it has, without pushing.
    for top in [*x] * _SWEEPS:
        wish = fmean(x[other] for other in pulls[top] or near[top] or [top])
        wish = max([wish, *(x[other] + gap for other, gap in lefts[top].items())])
        x[top] = min([wish, *(x[other] - gap for other, gap in rights[top].items())])

    edge = min(x[top] - slot.width / 2 for slot, top in tops.items()) - MARGIN
    for slot, top in tops.items():
        slot.x = round(x[top] - edge)
    return round(max(slot.x + slot.width / 2 + slot.spare for slot in tops)) + MARGIN
