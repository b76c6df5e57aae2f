"""From a record in anybody's spelling to an entry, with its secrets masked."""

import datetime as dt
import json
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, reduce
from itertools import groupby, islice
from typing import Any

from timetravel.accounts.masking import is_secret_name, mask_labelled, mask_urls
from timetravel.errors import Invalid
from timetravel.formats.values import MASK

from .times import STAMP, Clock, Moment

# MERGED: Levels are numbered as in `logging`, with 0 for a line that did not say.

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


def level_name(number: int) -> str:
    """A level between two standard ones takes the lower one's name."""
    reached = [name for name, least in LEVELS.items() if number >= least]
    return reached[-1] if reached else "TRACE" if number else "UNKNOWN"


def parse_level(text: str) -> int:
    """A name in any usual spelling, or a number. Empty text is 0, which every line reaches."""
    name = text.strip().upper()
    if name in ("", "UNKNOWN", "NOTSET"):
        return 0
    if name.isascii() and name.isdigit() and len(name) <= 2:
        return int(name)
    if name not in SPELLINGS:
        raise Invalid(f"{text[:40]!r} is not a level. Use {', '.join(LEVELS)}.", field="level")
    return SPELLINGS[name]


# MERGED: The usual spellings of a line's parts. Letter case and separators make no difference.

Path = tuple[str, ...]

# The key under which a record has the fields of what wrapped it.
WRAPPER = "wrapper"

# For each part, the best name comes first.
_SPELLINGS = {
    "time": "timestamp time ts datetime asctime timerepr created createdat eventtime logtime "
    "timeunixnano timemillis timestampms timeutc timestamputc timetimestamp timegenerated "
    "realtimetimestamp date t",
    "level": "level levelname severitytext severity loglevel lvl levelno",
    "message": "message msg event body log text logmessage mt m textpayload line content raw",
    "logger": "logger loggername loglogger",
    "traceback": "traceback exceptionstacktrace exception excinfo exctext stacktrace stack "
    "stackinfo errorstacktrace errorstack errstack",
    "thread_id": "threadid langgraphthreadid genaiconversationid",
    "checkpoint_id": "checkpointid langgraphcheckpointid",
    "ns": "checkpointns langgraphcheckpointns",
    "node": "langgraphnode node nodename",
    "task_id": "taskid langgraphtaskid",
    "source_name": "timetravelsource",
    "uid": "logrecorduid",
}
_PARTS = {
    name: (part, rank)
    for part, names in _SPELLINGS.items()
    for rank, name in enumerate(names.split())
}
# An application calls its message something else: these hold a whole line of its output.
_CARRIERS = ("log", "textpayload", "line", "content", "raw")
_ORIGINS = re.compile(
    r"(log)?stream(name)?|(container|pod|host|instance|service|job)(name|id)?|logname"
)
_LAYERS = re.compile(rf"(?:{WRAPPER}\.)*")
_MAX_NAME_DEPTH = 6
_CONTAINERS = re.compile(
    rf"^(?:(?:{WRAPPER}|_source|extra|context|ctx|fields|attributes|meta|metadata|labels|record|data|config"
    r"|configurable|jsonPayload|mdc|properties|langgraph)\.)+(?=.)",
    re.IGNORECASE,
)
# These describe the deployment or the logging call, and so cannot tell whose line it is.
_NOT_KEYS = re.compile(
    r"(ls)?(model|provider)(name|id|type)?|env|environment|stage|region|zone|cluster|version"
    r"|(tenant|org|organi[sz]ation|workspace|project|assistant|graph|service|app|host)(name|id)?"
    r"|name|status|method|type|kind|source|step|locale|lang|language|currency|temperature"
    r"|pid|process|processname|thread|threadname|lineno|module|filename|pathname|funcname"
)


@lru_cache(maxsize=4096)
def _bare(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def unwrapped(path: str) -> str:
    """`extra.order_id` is `order_id`."""
    return _CONTAINERS.sub("", path)


def layer_of(path: str) -> int:
    """How many wrappers out from the line this field is."""
    layers = _LAYERS.match(path)
    return layers[0].count(".") if layers else 0


@lru_cache(maxsize=4096)
def part_of(path: str) -> tuple[str, tuple[int, bool, int]] | None:
    """Which part of a line this field is, and its rank among the fields that could be it."""
    name, layer = unwrapped(path), layer_of(path)
    # For OpenTelemetry, ECS and loguru, this is the operating system's thread.
    if name == "thread.id" or (found := _PARTS.get(_bare(name))) is None:
        return None
    part, rank = found
    if layer and part in ("node", "task_id", "message"):  # a cluster has nodes and tasks too
        return None
    own = path.split(".", layer)[-1]
    return part, (layer, own not in (name, f"record.{name}"), rank)


def is_carrier(name: str) -> bool:
    return _bare(name) in _CARRIERS


@lru_cache(maxsize=4096)
def is_origin(name: str) -> bool:
    """Whether a wrapper's field tells which output the line came from."""
    return bool(_ORIGINS.fullmatch(_bare(name)))


def walk(record: Mapping[str, Any], at: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Each value that is set, as deep as a part's name can be."""
    for name, value in record.items():
        if not isinstance(value, dict):
            if value is not None and value != "":
                yield (*at, name), value
        elif len(at) < _MAX_NAME_DEPTH:
            yield from walk(value, (*at, name))


def parts_in(record: Mapping[str, Any]) -> dict[str, list[tuple[Path, Any]]]:
    """The fields that could be each part, the best first."""
    ranked = [
        (found, path, value) for path, value in walk(record) if (found := part_of(".".join(path)))
    ]
    parts: dict[str, list[tuple[Path, Any]]] = {}
    for (part, _), path, value in sorted(ranked, key=lambda field: field[0]):
        if not is_line_number(path[-1], value):
            parts.setdefault(part, []).append((path, value))
    return parts


def is_line_number(name: str, value: Any) -> bool:
    """`line` is a whole line of output, or where in the code a record was made."""
    return name.endswith(("line", "Line", "LINE")) and (
        isinstance(value, int) or str(value).isdecimal()
    )


@lru_cache(maxsize=4096)
def key_names(path: str) -> tuple[str, ...]:
    """The business keys that a field may be: `order.id` may also be `order_id`."""
    names = {path.rpartition(".")[2], "_".join(path.split(".")[-2:])}
    return () if any(_NOT_KEYS.fullmatch(_bare(name)) for name in names) else tuple(names)


# MERGED: What one line, one request and one file may hold.

MAX_LINE_CHARS = 2**20
MAX_DEPTH = 32
MAX_FIELDS = 1000
MAX_ID_CHARS = 500
MAX_REQUEST_LINES = 10_000
MAX_FILE_BYTES = 256 * 2**20  # after decompression
MAX_FILE_LINES = 2_000_000
# A file that is one JSON document is parsed in memory.
MAX_DOCUMENT_BYTES = 16 * 2**20


# MERGED: `name=value` pairs: all of a logfmt line, or part of a message.

_NAME = r"(?<![\w.@-])[A-Za-z_@][\w.@-]{0,99}"
_DOUBLE, _SINGLE = r'"(?:[^"\\\n]|\\.)*+"', r"'(?:[^'\\\n]|\\.)*+'"


def _bracketed(depth: int) -> str:
    inner = f"|{_bracketed(depth - 1)}" if depth else ""
    return rf"""[(\[{{](?:[^()\[\]{{}}'"]++|{_DOUBLE}|{_SINGLE}{inner})*+[)\]}}]"""


# structlog writes a value as Python's `repr` does: 'stale rate', {'a': 1} or Decimal('1.5').
_REPR = rf"(?:{_SINGLE}|[\w.]*+{_bracketed(4)})(?=\s|$)"
_LOGFMT = re.compile(rf'([^\s="]++)(?:=({_DOUBLE}|{_REPR}|[^\s"]*+))?(?:\s++|$)')
_ESCAPE = re.compile(r"\\(?:[\\'nrt]|x[0-9a-f]{2}|u[0-9a-f]{4}|U000[0-9a-f]{5})")
_UUID = re.compile(r"UUID\('([0-9a-f-]{36})'\)")
_IN_TEXT = re.compile(rf"({_NAME})=({_DOUBLE}|{_SINGLE}|UUID\({_SINGLE}\)|[^\s,;&|)\]}}>]*+)")
_ID_IN_TEXT = re.compile(
    r"\b((?:thread|checkpoint)[_-]?id)[\"']?: ?([^\s,;|)\]}>]++)", re.IGNORECASE | re.ASCII
)


def read_logfmt(line: str) -> dict[str, str] | None:
    """None unless the line starts with a pair, and is pairs and bare words throughout."""
    pairs: dict[str, list[str]] = {}
    line, place, words = line.strip(), 0, list[str]()
    while place < len(line) and len(pairs) <= MAX_FIELDS:  # with more, it is refused anyway
        found = _LOGFMT.match(line, place)
        if not found or (found[2] is None and not pairs):
            return None
        if found[2] is None:  # a value with spaces that its writer did not quote
            words.append(found[1])
        else:
            name = f"{found[1]} {len(pairs) + 1}" if found[1] in pairs else found[1]
            words = pairs[name] = [_unquote(found[2])]
        place = found.end()
    return {name: " ".join(words) for name, words in pairs.items()}


def pairs_in(message: str) -> dict[str, str]:
    """The first value that the message gives for each name."""
    pairs: dict[str, str] = {}
    for name, value in (*_IN_TEXT.findall(message), *_ID_IN_TEXT.findall(message)):
        quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "'\""
        pairs.setdefault(
            name, _unquote(value) if quoted or _UUID.fullmatch(value) else value.rstrip(".:\"'\0")
        )
    return pairs


def mask_text(text: str) -> str:
    """Hides the usual secrets, which are never stored. Configured rules apply when it is read."""
    return mask_urls(text)


def _unquote(value: str) -> str:
    if value.startswith('"'):
        try:
            return str(json.loads(value, strict=False))
        except ValueError:  # such as a Windows path with single backslashes
            return value[1:-1]
    if re.fullmatch(_SINGLE, value):
        return _ESCAPE.sub(lambda found: found[0].encode().decode("unicode_escape"), value[1:-1])
    return found[1] if (found := _UUID.fullmatch(value)) else value


TOO_DEEP = f"it is nested more than {MAX_DEPTH} deep"
TOO_LONG = f"it is longer than {MAX_LINE_CHARS:,} characters"
_IDS = ("thread_id", "checkpoint_id", "ns", "node", "task_id", "source_name", "uid")
_TRACEBACK = re.compile(r"^[ +]*(?:Exception Group )?Traceback \(most", re.MULTILINE)
# What formatters print for a value that was not set.
_UNSET = ("", "-", "None", "null", "NULL", "N/A", "undefined", "<nil>", "\\N")


@dataclass(frozen=True, slots=True)
class LogEntry:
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


def read_entry(record: object, clock: Clock, number: int) -> LogEntry | BadLine:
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
