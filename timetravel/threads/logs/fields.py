"""Finding the fields of a log record: its parts by their usual names, and `name=value` pairs.

A part is the time, the level, the message and so on. Letter case and separators make no difference
to its name.
"""

import json
import re
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any

MAX_FIELDS = 1000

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


def walk(record: Mapping[str, Any], at: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Each value that is set, as deep as a part's name can be."""
    for name, value in record.items():
        if not isinstance(value, dict):
            if value is not None and value != "":
                yield (*at, name), value
        elif len(at) < _MAX_NAME_DEPTH:
            yield from walk(value, (*at, name))


def unwrapped(path: str) -> str:
    """A field's name without its containers: `extra.order_id` is `order_id`."""
    return _CONTAINERS.sub("", path)


def layer_of(path: str) -> int:
    """How many wrappers out from the line this field is."""
    layers = _LAYERS.match(path)
    return layers[0].count(".") if layers else 0


def is_carrier(name: str) -> bool:
    """Whether a field of this name holds a whole line of an application's output."""
    return _bare(name) in _CARRIERS


@lru_cache(maxsize=4096)
def is_origin(name: str) -> bool:
    """Whether a wrapper's field tells which output the line came from."""
    return bool(_ORIGINS.fullmatch(_bare(name)))


def is_line_number(name: str, value: Any) -> bool:
    """Whether a field called `line` is a place in the code, and not a line of output."""
    return name.endswith(("line", "Line", "LINE")) and (
        isinstance(value, int) or str(value).isdecimal()
    )


@lru_cache(maxsize=4096)
def key_names(path: str) -> tuple[str, ...]:
    """The business keys that a field may be: `order.id` may also be `order_id`."""
    names = {path.rpartition(".")[2], "_".join(path.split(".")[-2:])}
    return () if any(_NOT_KEYS.fullmatch(_bare(name)) for name in names) else tuple(names)


def read_logfmt(line: str) -> dict[str, str] | None:
    """A logfmt line's pairs. None unless it starts with one, and has only pairs and words."""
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


@lru_cache(maxsize=4096)
def _bare(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def _unquote(value: str) -> str:
    if value.startswith('"'):
        try:
            return str(json.loads(value, strict=False))
        except ValueError:  # such as a Windows path with single backslashes
            return value[1:-1]
    if re.fullmatch(_SINGLE, value):
        return _ESCAPE.sub(lambda found: found[0].encode().decode("unicode_escape"), value[1:-1])
    return found[1] if (found := _UUID.fullmatch(value)) else value
