"""Bar charts for inline SVG. Places are percentages, so text and hatching never stretch."""

import datetime as dt
from dataclasses import dataclass

from django.utils import timezone

from timetravel.health.series import Series

_GAP = 0.2
# So that a single failure among a million still shows.
_LEAST, _LEAST_PART = 2, 8
# A threshold further above the highest bar would flatten them all.
_REACH = 10


@dataclass(frozen=True, slots=True)
class Bar:
    x: float
    height: float
    part_height: float
    marked: bool
    time: str
    value: str
    part: str

    @property
    def box(self) -> dict[str, str]:
        sizes = {"x": self.x, "y": 100 - self.height, "height": self.height}
        sizes |= {"part_y": 100 - self.part_height, "part_height": self.part_height}
        return {name: f"{size:.2f}%" for name, size in sizes.items()}


@dataclass(frozen=True, slots=True)
class Chart:
    series: Series
    bars: list[Bar]
    width: str
    top: str
    since: str
    line: str  # where the threshold is, if within reach
    description: str


def draw(series: Series, starts: range, threshold: float) -> Chart:
    show, slot, limit = series.show, 100 / len(starts), threshold * series.scale
    highest = max(filter(None, series.points), default=0)
    limit = limit if limit <= highest * _REACH else 0
    top, bars = max(highest, limit), []
    for at, point in enumerate(series.points):
        if point is None:
            continue
        part = (series.part[at] or 0) if series.part else 0
        height = max(point / top * 100 if top else 0, _LEAST)
        part_height = max(part / top * 100, _LEAST_PART) if part else 0
        when, over = _time(starts[at], starts.step), 0 < limit < point
        bars.append(
            Bar((at + _GAP / 2) * slot, height, part_height, over, when, show(point), show(part))
        )
    description = "Nothing was recorded."
    if bars:
        description = f"Latest {bars[-1].value}, at {bars[-1].time}. Highest {show(highest)}."
    line = f"{100 - limit / top * 100:.2f}%" if limit else ""
    width, since = f"{slot * (1 - _GAP):.2f}%", _time(starts[0], starts.step)
    return Chart(series, bars, width, show(top), since, line, description)


def _time(start: int, span: int) -> str:
    time = dt.datetime.fromtimestamp(start, dt.UTC)
    if span >= 86400:  # these buckets are days in UTC
        return f"{time.day} {time:%b}"
    time = timezone.localtime(time)
    return f"{time.day} {time:%b %H:%M}"
