"""Counts and durations in a form that adds up across processes and over time."""

import math
from bisect import bisect_right
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from timetravel.errors import Invalid

# Upper edges in seconds, from 0.1 ms to 93 days. Stored rows and clients name bins by position.
_STEPS = (1, 1.25, 1.5, 2, 2.5, 3, 4, 5, 6, 8)
EDGES = tuple(float(f"{step}e{power}") for power in range(-4, 7) for step in _STEPS)

SAVE, SAVE_FAILED, RESTORE, RESTORE_FAILED = "save", "save_failed", "restore", "restore_failed"
SAVER_MEASURES = (SAVE, SAVE_FAILED, RESTORE, RESTORE_FAILED)
MOST = 10**12


@dataclass(slots=True)
class Tally:
    """How often something happened and, if it was timed, how long it took."""

    count: int = 0
    total: float = 0.0
    bins: Counter[int] = field(default_factory=Counter)

    def time(self, seconds: float) -> None:
        self.count += 1
        self.total += seconds
        self.bins[min(bisect_right(EDGES, seconds), len(EDGES) - 1)] += 1

    def add(self, other: "Tally") -> None:
        self.count += other.count
        self.total += other.total
        self.bins.update(other.bins)

    def quantile(self, percent: int) -> float | None:
        """The edge that at least this share stayed under, so it never flatters."""
        left = math.ceil(self.bins.total() * percent / 100)
        for position in sorted(self.bins):
            if (left := left - self.bins[position]) <= 0:
                return EDGES[position]
        return None

    def under(self, seconds: float) -> int:
        """How many are known to have taken less."""
        return sum(count for position, count in self.bins.items() if EDGES[position] <= seconds)


Readings = dict[str, Tally]


def dump(readings: Readings) -> dict[str, Any]:
    return {
        name: {"seconds": round(tally.total, 6), "bins": sorted(map(list, tally.bins.items()))}
        for name, tally in readings.items()
    }


def load(found: Any) -> Readings:
    if not isinstance(found, dict) or not found.keys() <= set(SAVER_MEASURES):
        raise Invalid(f"measures may hold {', '.join(SAVER_MEASURES)}.", field="measures")
    return {name: _tally(name, entry) for name, entry in found.items()}


def _tally(name: str, entry: Any) -> Tally:
    match entry:
        case {"seconds": int() | float() as seconds, "bins": list() as pairs} if (
            0 <= seconds <= MOST and len(pairs) <= len(EDGES) and all(map(_is_bin, pairs))
        ):
            bins = Counter(dict(pairs))
            return Tally(bins.total(), seconds, bins)
    raise Invalid(
        f"measures.{name} needs `seconds`, and `bins` as pairs of a position below {len(EDGES)} "
        "and a positive count.",
        field="measures",
    )


def _is_bin(pair: Any) -> bool:
    whole = isinstance(pair, list) and list(map(type, pair)) == [int, int]
    return whole and 0 <= pair[0] < len(EDGES) and 0 < pair[1] <= MOST
