"""A figure beside its threshold."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum

from timetravel.formats.wording import duration, size

Show = Callable[[float], str]


class State(StrEnum):
    MET = "met"
    CROSSED = "crossed"
    FEW = "too_few_samples"
    UNMEASURED = "not_measured"
    UNJUDGED = "no_threshold"

    @property
    def words(self) -> str:
        return self.replace("_", " ")


@dataclass(frozen=True, slots=True)
class Verdict:
    """`name` is the threshold's setting, and `value` is in that setting's unit."""

    name: str
    title: str
    state: State
    value: float | None
    shown: str
    target: str
    detail: str


def seconds(value: float) -> str:
    """Exact to a histogram's edges, which `duration` would round."""
    if value < 1:
        return f"{value * 1000:.3g} ms"
    return f"{value:.3g} s" if value < 60 else duration(value)


def volume(value: float) -> str:
    return f"{value / 10**9:,.1f} GB" if value >= 10**9 else size(round(value))


def number(value: float) -> str:
    return f"{value:,.0f}"


def percent(part: int, whole: int) -> str:
    """With as many places as tell it from none and from all."""
    places = max(1, math.ceil(math.log10(whole)) - 1)
    return f"{part / whole * 100:.{places}f}".rstrip("0").rstrip(".") + "%"
