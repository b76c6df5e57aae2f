"""From a record in anybody's spelling to an entry, with its secrets masked."""

import datetime as dt
import json
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
from itertools import groupby, islice
from typing import Any

from timetravel.access.masking import is_secret_name, mask_labelled
from timetravel.errors import Invalid
from timetravel.formats.values import MASK

from .levels import SPELLINGS, TRACE
from .limits import MAX_DEPTH, MAX_FIELDS, MAX_ID_CHARS, MAX_LINE_CHARS
from .names import WRAPPER, is_line_number, layer_of, part_of, unwrapped
from .pairs import mask_text, pairs_in
from .times import STAMP, Clock, Moment

TOO_DEEP = f"it is nested more than {MAX_DEPTH} deep"
TOO_LONG = f"it is longer than {MAX_LINE_CHARS:,} characters"
_IDS = ("thread_id", "checkpoint_id", "ns", "node", "task_id", "source_name", "uid")
_TRACEBACK = re.compile(r"^[ +]*(?:Exception Group )?Traceback \(most", re.MULTILINE)
# What formatters print for a value that was not set.
_UNSET = ("", "-", "None", "null", "NULL", "N/A", "undefined", "<nil>", "\\N")


@dataclass(frozen=True, slots=True)
class Entry:
    time: dt.datetime
    level: int
    logger: str
    message: str
    traceback: str
    fields: dict[str, Any]
    thread_id: str
    checkpoint_id: str
    ns: str
    node: str
    task_id: str
    source_name: str
    uid: str  # the sender's own ID for the line, which tells identical lines apart
    # What its clock showed, as if in UTC. Set only where its zone had to be given or assumed.
    shown_time: dt.datetime | None = None


@dataclass(frozen=True, slots=True)
class BadLine:
    number: int
    reason: str


def read_entry(record: object, clock: Clock, number: int) -> Entry | BadLine:
    try:
        if not isinstance(record, dict):
            raise Invalid("it is not an object")
        return _Record(record).entry(clock)
    except Invalid as error:
        return BadLine(number, str(error))


class _Record:
    """Each part is taken out of the fields, and what is left stays as fields."""

    def __init__(self, record: Mapping[str, Any]) -> None:
        self._room = MAX_LINE_CHARS
        self._fields = dict(islice(self._flatten(record, "", 1), MAX_FIELDS + 1))
        if max(len(self._fields), len(record)) > MAX_FIELDS:
            raise Invalid(f"it has more than {MAX_FIELDS:,} fields")
        self._paths: dict[str, list[str]] = defaultdict(list)
        parts = [(found, path) for path in self._fields if (found := part_of(path))]
        for (part, _), path in sorted(parts):
            if not is_line_number(path, self._fields[path]):
                self._paths[part].append(path)

    def entry(self, clock: Clock) -> Entry:
        from_pino = self._is_from_pino()
        moment, level = self._time(clock), self._level(from_pino)
        message, traceback = self._message(), self._traceback()
        logger = self._take("logger") or self._python_logger()
        ids = {part: self._take(part) for part in _IDS}
        fields: dict[str, Any] = {}
        for path, value in self._fields.items():
            name = unwrapped(path)
            fields[path if name in self._fields or name in fields else name] = value
        for name, value in pairs_in(message).items():
            if value in _UNSET or len(fields) >= MAX_FIELDS:
                continue
            if (found := part_of(name)) and found[0] in ids:
                ids[found[0]] = ids[found[0]] or value[:MAX_ID_CHARS]
            else:
                fields.setdefault(name, value)
        if len(ids["checkpoint_id"]) > MAX_ID_CHARS:
            raise Invalid(f"its checkpoint ID is longer than {MAX_ID_CHARS} characters")
        ids["checkpoint_id"] = ids["checkpoint_id"].strip()
        return Entry(
            moment.time, level, logger, message, traceback, fields, **ids, shown_time=moment.shown
        )

    def _flatten(self, record: Mapping[str, Any], at: str, depth: int) -> Iterator[tuple[str, Any]]:
        for name, value in mask_labelled(record).items():
            self._spend(len(at) + len(name), depth)
            if isinstance(value, dict) and not is_secret_name(name):
                yield from self._flatten(value, f"{at}{name}.", depth + 1)
            elif value is not None and value != "":
                yield at + name, self._clean(name, value, depth)

    def _clean(self, name: str, value: Any, depth: int) -> Any:
        self._spend(len(value) if isinstance(value, str) else 1, depth)
        if is_secret_name(name) and not isinstance(value, bool | None):
            return MASK
        value = mask_labelled(value)
        if isinstance(value, dict):
            self._spend(sum(map(len, value)), depth)
            return {key: self._clean(key, item, depth + 1) for key, item in value.items()}
        if isinstance(value, list):
            return [self._clean("", item, depth + 1) for item in value]
        if isinstance(value, float) and not math.isfinite(value):
            return str(value)
        if isinstance(value, str) and not ((found := part_of(name)) and found[0] in _IDS):
            return mask_text(value)
        return value

    def _spend(self, chars: int, depth: int) -> None:
        self._room -= chars
        if self._room < 0 or depth > MAX_DEPTH:
            raise Invalid(TOO_LONG if self._room < 0 else TOO_DEEP)

    def _take(self, part: str) -> str:
        for path in self._paths[part]:
            if isinstance(self._fields[path], str | int):
                text = str(self._fields.pop(path))
                if text not in _UNSET:
                    return text
        return ""

    def _time(self, clock: Clock) -> Moment:
        """The line's own time if it can be read, and otherwise that of its wrapper."""
        moments, problems = [], []
        for _, paths in groupby(self._paths["time"], key=layer_of):
            try:
                moments.append(clock.moment(self._take_time(*paths)))
            except Invalid as error:
                problems.append(error)
        if not moments:
            raise problems[0] if problems else Invalid("it has no time")
        return reduce(Moment.settled_by, moments)

    def _take_time(self, best: str, *others: str) -> Any:
        value = self._fields.pop(best)
        for path in others:  # a date in one column and the time of day in another
            if STAMP.fullmatch(joined := f"{self._fields[path]} {value}"):
                del self._fields[path]
                return joined
        return value

    def _is_from_pino(self) -> bool:
        """pino and bunyan count 30 as INFO, where `logging` counts it as WARNING."""
        own = {unwrapped(path): value for path, value in reversed(self._fields.items())}
        if own.keys() & {"levelno", "levelname", "asctime"}:
            return False
        time = str(own.get("time"))
        in_milliseconds = len(time) == 13 and time.isdecimal()
        as_number = "msg" in own and isinstance(own.get("level"), int)
        return in_milliseconds or as_number or {"pid", "hostname", "msg"} <= own.keys()

    def _level(self, from_pino: bool) -> int:
        """A level that is not understood stays among the fields."""
        for path in self._paths["level"]:
            text = str(self._fields[path]).strip().upper()
            level = SPELLINGS.get(text.rstrip("234"), 0)  # OpenTelemetry has WARN2 to WARN4
            if len(text) == 2 and text.isdecimal() and int(text) >= 10:
                level = max(int(text) - 10, TRACE) if from_pino else int(text)
            if level:
                del self._fields[path]
                return level
        statuses = filter(self._is_collectors_status, self._fields)
        return next((SPELLINGS.get(str(self._fields[path]).upper(), 0) for path in statuses), 0)

    def _is_collectors_status(self, path: str) -> bool:
        """Of a collector, though not of an application, `status` is the level.

        Datadog's API has it under `attributes`, along with the time and the rest of the record.
        """
        if path.removeprefix(f"{WRAPPER}.") == "attributes.status":
            return path.replace("status", "timestamp") in self._paths["time"]
        return path.lower() == f"{WRAPPER}.status"

    def _message(self) -> str:
        if paths := self._paths["message"]:
            return _text(self._fields.pop(paths[0]))
        if not self._fields:
            raise Invalid("it has nothing but a time and a level")
        return ""

    def _traceback(self) -> str:
        paths = [p for p in self._paths["traceback"] if not isinstance(self._fields[p], bool)]
        texts = [_traceback_text(self._fields.pop(path)) for path in paths]
        # loguru has it only at the end of the formatted line, which it keeps beside the message.
        for path in self._paths["message"][1:]:
            if not texts and (found := _TRACEBACK.search(str(self._fields[path]))):
                texts.append(str(self._fields.pop(path))[found.start() :].rstrip())
        return "\n".join(dict.fromkeys(text for text in texts if text not in _UNSET))

    def _python_logger(self) -> str:
        """`name` is the logger only in a record that has `logging`'s own field names."""
        if {"levelname", "asctime"} & {*self._paths["level"], *self._paths["time"]}:
            return str(self._fields.pop("name", ""))
        return str(self._fields.pop("record.name", ""))


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _traceback_text(value: Any) -> str:
    """structlog's list of exceptions reads as Python prints it, without the frames' variables."""
    if isinstance(value, list) and value:
        with suppress(KeyError, TypeError):
            return "\n\n".join(map(_stack_text, reversed(value)))
    return _text(value)


def _stack_text(stack: dict[str, Any]) -> str:
    frames = (
        f'  File "{f["filename"]}", line {f["lineno"]}, in {f["name"]}' for f in stack["frames"]
    )
    raised = f"{stack['exc_type']}: {stack['exc_value']}"
    return "\n".join(["Traceback (most recent call last):", *frames, raised])
