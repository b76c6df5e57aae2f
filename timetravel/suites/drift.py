"""How a run differs from its baseline, leaving out what differs every time."""

import datetime as dt
import json
import re
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from timetravel.formats.diffing import Change, diff_fields
from timetravel.formats.gist import said
from timetravel.formats.messages import as_message, is_conversation
from timetravel.formats.values import MASK

from .definitions import field_path
from .tracing import ENDINGS, Trace

_UUID = r"[0-9a-f]{8}-?[0-9a-f]{4}-?[1467][0-9a-f]{3}-?[89ab][0-9a-f]{3}-?[0-9a-f]{12}"
_TIME = r"\d{4}-\d\d-\d\d(?:[T ]\d\d:\d\d(?::\d\d(?:\.\d{1,9})?)?(?:Z|[+-]\d\d:\d\d)?)?"
_VARYING = re.compile(f"({_UUID}|{_TIME})")
_SLACK = 60  # seconds, since a time may be cut to the minute


@dataclass(frozen=True, slots=True)
class Drift:
    """`pause` holds the differences in what was asked or raised."""

    path: bool
    ending: str
    pause: list[Change]
    state: list[Change]
    conversation: list[Change]

    @property
    def parts(self) -> list[str]:
        names = ["the path"] * self.path + ["how it ends"] * bool(self.ending or self.pause)
        names += [change.name for change in self.state]
        return names + ["the conversation"] * bool(self.conversation)

    @property
    def summary(self) -> str:
        parts = self.parts
        more = f" and {len(parts) - 5} more" * (len(parts) > 5)
        return f"Drift in {', '.join(parts[:5])}{more}." if parts else ""


def drift_between(baseline: Trace, run: Trace, ignore: list[str], known: list[str]) -> Drift:
    """`known` lists the UUIDs that the run started with, which it cannot have made up."""
    judge = _Leniency(baseline, run, known)
    ignored = [field_path(name.strip()) for name in ignore]

    def differences(old: dict[str, Any], new: dict[str, Any]) -> list[Change]:
        old, new = _essence(old, (), ignored), _essence(new, (), ignored)
        return diff_fields(old, judge.reconcile(old, new))

    changes = differences(baseline.values, run.values)
    talk = [c for c in changes if is_conversation(c.before) or is_conversation(c.after)]
    ending, pause = "", []
    if baseline.ending != run.ending:
        ending = f"It {ENDINGS[run.ending]}, where its baseline {ENDINGS[baseline.ending]}."
    else:
        compared = ["questions", "errors"][None in baseline.questions :]
        pause = differences(*({k: getattr(side, k) for k in compared} for side in (baseline, run)))
    path = None not in (baseline.path, run.path) and baseline.path != run.path
    return Drift(path, ending, pause, [c for c in changes if c not in talk], talk)


def uuids_in(value: Any) -> list[str]:
    return sorted(set(re.findall(_UUID, json.dumps(value))))


def _essence(value: Any, path: tuple[str, ...], ignored: list[tuple[str, ...]]) -> Any:
    if isinstance(value, list):
        return [_essence(item, path, ignored) for item in value]
    if not isinstance(value, dict):
        return value
    if path and as_message(value):
        value = said(value)
    elif path:  # a question about a call, or a call that is kept outside its message
        noise = "id" if value.get("type") == "tool_call" else "tool_call_id"
        value = {name: item for name, item in value.items() if name != noise}
    return {
        name: _essence(item, (*path, name), ignored)
        for name, item in value.items()
        if not any(
            len(pattern) == len(path) + 1 and all(map(fnmatchcase, (*path, name), pattern))
            for pattern in ignored
        )
    }


class _Leniency:
    """A time is harmless if it moved along with the clock. One that moved otherwise is drift."""

    def __init__(self, baseline: Trace, run: Trace, known: list[str]) -> None:
        self.known = set(known)
        self.seconds = self.days = (1.0, 0.0)
        with suppress(ValueError, TypeError):
            times = baseline.began, baseline.ended, run.began, run.ended
            then, then_end, now, now_end = map(dt.datetime.fromisoformat, times)
            least, most = (now - then_end).total_seconds(), (now_end - then).total_seconds()
            self.seconds = least - _SLACK, most + _SLACK
            self.days = (now.date() - then_end.date()).days, (now_end.date() - then.date()).days

    def reconcile(self, old: Any, new: Any) -> Any:
        """The new value, with the old one's parts wherever they differ harmlessly."""
        if isinstance(old, dict) and isinstance(new, dict):
            return {k: self.reconcile(old[k], v) if k in old else v for k, v in new.items()}
        if isinstance(old, list) and isinstance(new, list):
            return [*map(self.reconcile, old, new), *new[len(old) :]]
        return old if self._alike(old, new) else new

    def _alike(self, old: Any, new: Any) -> bool:
        if old == MASK:
            return True
        if type(old) in (int, float) and type(new) in (int, float):
            return bool(old == new) or self._same_epoch(old, new)
        if not (isinstance(old, str) and isinstance(new, str)) or old == new:
            return False
        if MASK in old:
            return _fits_masked(old, new)
        was, now = _VARYING.split(old), _VARYING.split(new)
        return was[::2] == now[::2] and all(map(self._varies, was[1::2], now[1::2]))

    def _same_epoch(self, old: float, new: float) -> bool:
        """Only a number of seconds or milliseconds that tells the time of the run."""
        now, (least, most) = dt.datetime.now(dt.UTC).timestamp(), self.seconds
        return any(
            0.9 * now * unit < new < 1.1 * now * unit and least * unit <= new - old <= most * unit
            for unit in (1, 1000)
        )

    def _varies(self, old: str, new: str) -> bool:
        if old == new:
            return True
        if re.fullmatch(_UUID, old) and re.fullmatch(_UUID, new):
            return not {old, new} & self.known
        try:
            moved = dt.datetime.fromisoformat(new) - dt.datetime.fromisoformat(old)
        except (ValueError, TypeError):
            return False
        if len(old) == len(new) == len("2000-01-01"):
            return self.days[0] <= moved.days <= self.days[1]
        return self.seconds[0] <= moved.total_seconds() <= self.seconds[1]


def _fits_masked(masked: str, text: str) -> bool:
    first, *middle, last = masked.split(MASK)
    place = len(first)
    for part in middle:
        if (found := text.find(part, place)) < 0:
            return False
        place = found + len(part)
    return text.startswith(first) and text[place:].endswith(last)
