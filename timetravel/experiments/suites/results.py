"""Whether a case passed: by its expectations if it has any, and otherwise by drift."""

import datetime as dt
import json
import re
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from decimal import Decimal
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any, Self

from timetravel.formats.diffs import Change, diff_fields, said
from timetravel.formats.masks import Masks
from timetravel.formats.messages import as_message, is_conversation
from timetravel.formats.trace import ENDINGS, Trace
from timetravel.formats.values import MASK
from timetravel.runner.protocol import cases
from timetravel.runner.protocol.forks import names_node

_UUID = r"[0-9a-f]{8}-?[0-9a-f]{4}-?[1467][0-9a-f]{3}-?[89ab][0-9a-f]{3}-?[0-9a-f]{12}"
_TIME = r"\d{4}-\d\d-\d\d(?:[T ]\d\d:\d\d(?::\d\d(?:\.\d{1,9})?)?(?:Z|[+-]\d\d:\d\d)?)?"
_VARYING = re.compile(f"({_UUID}|{_TIME})")
_SLACK = 60  # seconds, since a time may be cut to the minute
_UNSET: Any = object()


@dataclass(frozen=True, slots=True)
class Drift:
    """How a run differs from its baseline. `pause` is about what was asked or raised."""

    path: bool
    ending: str
    pause: list[Change]
    state: list[Change]
    conversation: list[Change]

    @property
    def parts(self) -> list[str]:
        names = ["the path"] if self.path else []
        if self.ending or self.pause:
            names.append("how it ends")
        names += [change.name for change in self.state]
        return [*names, "the conversation"] if self.conversation else names

    @property
    def summary(self) -> str:
        parts = self.parts
        more = f" and {len(parts) - 5} more" if len(parts) > 5 else ""
        return f"Drift in {', '.join(parts[:5])}{more}." if parts else ""


def drift_between(baseline: Trace, run: Trace, ignore: list[str], known: list[str]) -> Drift:
    """Compare two runs, leaving out what differs every time.

    `known` lists the UUIDs that the run started with, which it cannot have made up.
    """
    judge = _Leniency(baseline, run, known)
    ignored = [cases.field_path(name.strip()) for name in ignore]

    def differences(old: dict[str, Any], new: dict[str, Any]) -> list[Change]:
        old, new = _essence(old, (), ignored), _essence(new, (), ignored)
        return diff_fields(old, judge.reconcile(old, new))

    changes = differences(baseline.values, run.values)
    talk = [c for c in changes if is_conversation(c.before) or is_conversation(c.after)]
    ending, pause = "", []
    if baseline.ending != run.ending:
        ending = f"It {ENDINGS[run.ending]}, where its baseline {ENDINGS[baseline.ending]}."
    else:
        compared = ["errors"] if None in baseline.questions else ["questions", "errors"]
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
    """Tells harmless differences from drift: new UUIDs, and times that moved with the clock."""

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
        """Whether both are the time of their run, in seconds or milliseconds since 1970."""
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


@dataclass
class Report:
    """A case's result, unmasked. A check has an `expectation`, `met`, and perhaps `found`."""

    problem: str = ""
    error: str = ""
    traceback: str = ""
    baseline: Trace | None = None
    trace: Trace | None = None
    faults: list[cases.Entry] = field(default_factory=list)
    checks: list[dict[str, Any]] = field(default_factory=list)
    ignore: list[str] = field(default_factory=list)
    known: list[str] = field(default_factory=list)
    effects: list[dict[str, str]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    code: dict[str, Any] = field(default_factory=dict)
    seconds: float = 0
    needs_setup: bool = False  # it could not run until its graph is set up

    def dump(self) -> dict[str, Any]:
        """As JSON data, without the two states if they do not differ."""
        data = asdict(self)
        if self.drift and not self.drift.parts:
            data["baseline"]["values"] = data["trace"]["values"] = {}
        return data

    @classmethod
    def load(cls, data: dict[str, Any]) -> Self:
        data = data | {k: data[k] and Trace(**data[k]) for k in ("baseline", "trace")}
        return cls(**data)

    @cached_property
    def drift(self) -> Drift | None:
        if self.problem or not (self.baseline and self.trace):
            return None
        return drift_between(self.baseline, self.trace, self.ignore, self.known)

    @property
    def drifted(self) -> bool:
        return bool(self.drift and self.drift.parts)

    @property
    def crashed(self) -> bool:
        """Whether it raised and its baseline did not. That would meet "avoids" and "unchanged"."""
        return bool(self.error and self.baseline and self.baseline.ending != "error")

    @property
    def status(self) -> str:
        if self.problem:
            return "error"
        if not all(check["met"] for check in self.checks) or (self.crashed and not self.faults):
            return "failed"
        return "drifted" if self.drifted and not self.checks else "passed"

    def headline(self, masks: Masks) -> str:
        unmet = [check for check in self.checks if not check["met"]]
        parts = [self.problem, *(f"Not met: {check_text(c, masks)}." for c in unmet[:3])]
        if self.status == "passed" and self.drifted:
            parts.append("Its expectations are met.")
        if self.error and (self.crashed or not unmet):
            parts.append(f"It raised {self.error.rstrip('.')}.")
        parts.append(self.drift.summary if self.drift else "")
        return " ".join(masks.text(part) for part in parts if part)


def masked_entry(entry: cases.Entry, masks: Masks) -> cases.Entry:
    shown = {key: masks.value(item) for key, item in entry.items() if key == "error"}
    if "value" in entry:
        path = cases.field_path(entry["field"]) if "field" in entry else ()
        shown["value"] = masks.value(entry["value"], path)
    return entry | shown


def check_text(check: dict[str, Any], masks: Masks) -> str:
    entry = check["expectation"]
    text = cases.describe(masked_entry(entry, masks))
    if check["met"] or "field" not in entry:
        return text
    if "found" not in check:
        return f"{text}, but it is not set"
    found = masks.value(check["found"], cases.field_path(entry["field"]))
    return f"{text}, but it is {cases.quoted(found)}"


def judge(
    definition: cases.Definition, baseline: Trace, seen: cases.Observation, seconds: float
) -> Report:
    if seen.trace and seen.not_entered:
        baseline = _without_steps(baseline, seen.trace, seen.not_entered)
    report = Report(
        **{k: getattr(seen, k) for k in ("problem", "error", "traceback", "effects", "notes")},
        baseline=baseline,
        trace=seen.trace,
        faults=definition.faults,
        ignore=definition.ignore,
        known=uuids_in(seen.first_values),
        code=seen.code,
        seconds=seconds,
    )
    if report.problem:
        return report
    if idle := [f["node"] for f in definition.faults_of("raises") if not _visits(f["node"], seen)]:
        report.problem = f"The fault was never injected, since {idle[0]} did not run."
        return report
    report.checks = [_check(entry, seen, report) for entry in definition.expectations]
    if baseline.path is None:
        report.notes.append("Not every step of the original was stored, so paths are not compared.")
    return report


def _without_steps(baseline: Trace, run: Trace, nodes: list[str]) -> Trace:
    """The baseline, less the steps inside these nodes that the run did not take."""
    if baseline.path is None:
        return baseline
    inside, taken = tuple(f"{node}|" for node in nodes), set(run.path or ())
    path = [step for step in baseline.path if step in taken or not step.startswith(inside)]
    return replace(baseline, path=path)


def _visits(node: str, seen: cases.Observation) -> bool:
    return any(names_node([node], path) for path in seen.visited)


def _check(entry: cases.Entry, seen: cases.Observation, report: Report) -> dict[str, Any]:
    kind, found = entry["kind"], _UNSET
    if kind in ("visits", "avoids"):
        met = _visits(entry["node"], seen) == (kind == "visits")
    elif kind in ("no_error", "no_drift"):
        met = not (seen.error if kind == "no_error" else report.drifted)
    else:
        found = value_at(seen.values, entry["field"])
        if kind == "unchanged":
            met = found == value_at(seen.first_values, entry["field"])
        else:
            test = _equals if kind == "equals" else _contains
            # What a SecretStr holds is not in view, so nothing can be said of it.
            met = found is not _UNSET and found != MASK and test(found, entry["value"])
    return {"expectation": entry, "met": met} | ({} if met or found is _UNSET else {"found": found})


def value_at(value: Any, path: str) -> Any:
    """The value at a path such as "order.total" or "messages.-1.content"."""
    if isinstance(value, dict) and path in value:
        return value[path]
    name, _, rest = path.partition(".")
    try:
        inner = value[int(name)] if isinstance(value, list) else value[name]
    except (LookupError, TypeError, ValueError):
        return _UNSET
    return value_at(inner, rest) if rest else inner


def _equals(found: Any, wanted: Any) -> bool:
    """Whether plain values are equal. A Decimal is text there, so 20 equals "20.00"."""
    if isinstance(found, dict) and isinstance(wanted, dict):
        return found.keys() == wanted.keys() and all(_equals(found[k], wanted[k]) for k in found)
    if isinstance(found, list) and isinstance(wanted, list):
        return len(found) == len(wanted) and all(map(_equals, found, wanted))
    if isinstance(found, str) and type(wanted) in (int, float):
        with suppress(ArithmeticError):
            return Decimal(found) == Decimal(str(wanted))
    return isinstance(found, bool) == isinstance(wanted, bool) and bool(found == wanted)


def _contains(found: Any, wanted: Any) -> bool:
    """Text within text, an item, or some keys with their values, at any depth."""
    if _equals(found, wanted):
        return True
    if isinstance(found, str):
        return type(wanted) in (str, int, float) and str(wanted) in found
    records = isinstance(found, dict) and isinstance(wanted, dict) and wanted
    if records and all(key in found and _equals(found[key], v) for key, v in wanted.items()):
        return True
    inner = found.values() if isinstance(found, dict) else found if isinstance(found, list) else ()
    return any(_contains(item, wanted) for item in inner)
