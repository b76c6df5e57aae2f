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

from timetravel.accounts.masking import mask_labelled, mask_urls
from timetravel.errors import Invalid
from timetravel.formats.secrets import is_secret_name
from timetravel.formats.values import MASK

from .fields import MAX_FIELDS, WRAPPER, is_line_number, layer_of, pairs_in, part_of, unwrapped
from .times import STAMP, Clock, Moment

# Levels are numbered as in `logging`, with 0 for a line that did not say.
LEVELS = {"DEBUG": 10, "INFO": 20, "WARNING": 30, "ERROR": 40, "CRITICAL": 50}
TRACE = 5
SPELLINGS = {
    name: number
    for number, names in {
        TRACE: "TRACE TRC",
        10: "DEBUG DBG VERBOSE",
        20: "INFO INF INFORMATION INFORMATIONAL NOTICE SUCCESS",
        30: "WARNING WARN WRN",
        40: "ERROR ERR EXCEPTION SEVERE",
        50: "CRITICAL CRIT FATAL FTL PANIC ALERT EMERG EMERGENCY",
    }.items()
    for name in names.split()
}

# What one line, one request and one file may hold.
MAX_LINE_CHARS = 2**20
MAX_DEPTH = 32
MAX_ID_CHARS = 500
MAX_REQUEST_LINES = 10_000
MAX_FILE_BYTES = 256 * 2**20  # after decompression
MAX_FILE_LINES = 2_000_000
# A file that is one JSON document is parsed in memory.
MAX_DOCUMENT_BYTES = 16 * 2**20

TOO_DEEP = f"it is nested more than {MAX_DEPTH} deep"
TOO_LONG = f"it is longer than {MAX_LINE_CHARS:,} characters"
_IDS = ("thread_id", "checkpoint_id", "ns", "node", "task_id", "source_name", "uid")
_TRACEBACK = re.compile(r"^[ +]*(?:Exception Group )?Traceback \(most", re.MULTILINE)
# What formatters print for a value that was not set.
_UNSET = ("", "-", "None", "null", "NULL", "N/A", "undefined", "<nil>", "\\N")


@dataclass(frozen=True, slots=True)
class LogEntry:
    """A log line that has been read, and is ready to be stored."""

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


def read_entry(record: Mapping[str, Any], clock: Clock, number: int) -> LogEntry | BadLine:
    try:
        return _Record(record).entry(clock)
    except Invalid as error:
        return BadLine(number, str(error))


def level_name(number: int) -> str:
    """A level's name. One between two standard levels takes the lower one's."""
    reached = [name for name, least in LEVELS.items() if number >= least]
    return reached[-1] if reached else "TRACE" if number else "UNKNOWN"


def parse_level(text: str) -> int:
    """The level of a name in any usual spelling, or of a number. Empty text is 0."""
    name = text.strip().upper()
    if name in ("", "UNKNOWN", "NOTSET"):
        return 0
    if name.isascii() and name.isdigit() and len(name) <= 2:
        return int(name)
    if name not in SPELLINGS:
        raise Invalid(f"{text[:40]!r} is not a level. Use {', '.join(LEVELS)}.", field="level")
    return SPELLINGS[name]


class _Record:
    """Makes an entry of a record. Each part is taken out, and what is left stays as fields."""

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

    def entry(self, clock: Clock) -> LogEntry:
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
        return LogEntry(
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
            return mask_urls(value)  # configured rules apply when the line is read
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
        return reduce(Moment.in_zone_of, moments)

    def _take_time(self, best: str, *others: str) -> Any:
        value = self._fields.pop(best)
        for path in others:  # a date in one column and the time of day in another
            if STAMP.fullmatch(joined := f"{self._fields[path]} {value}"):
                del self._fields[path]
                return joined
        return value

    def _is_from_pino(self) -> bool:
        """Whether pino or bunyan wrote it. They count 30 as INFO, and `logging` as WARNING."""
        own = {unwrapped(path): value for path, value in reversed(self._fields.items())}
        if own.keys() & {"levelno", "levelname", "asctime"}:
            return False
        time = str(own.get("time"))
        in_milliseconds = len(time) == 13 and time.isdecimal()
        as_number = "msg" in own and isinstance(own.get("level"), int)
        return in_milliseconds or as_number or {"pid", "hostname", "msg"} <= own.keys()

    def _level(self, from_pino: bool) -> int:
        """Take the level. One that is not understood stays among the fields."""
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
        """Take `name` as the logger, if the record has `logging`'s own field names."""
        if {"levelname", "asctime"} & {*self._paths["level"], *self._paths["time"]}:
            return str(self._fields.pop("name", ""))
        return str(self._fields.pop("record.name", ""))


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _traceback_text(value: Any) -> str:
    """A traceback as text. structlog's list of exceptions loses its frames' variables."""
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
