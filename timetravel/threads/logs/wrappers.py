"""Reading one line of JSON, logfmt or plain text, inside its wrappers.

Whatever collects an application's output wraps each line of it: in a JSON object, in a CSV row, or
behind a prefix. A wrapper is taken off, and what it held is read like any other line. The wrapper's
own fields are kept under `fields.WRAPPER`, and count only for what the line does not say itself.
"""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from .entries import MAX_LINE_CHARS, SPELLINGS, TOO_DEEP
from .fields import WRAPPER, Path, is_carrier, is_origin, part_of, parts_in, read_logfmt, walk
from .files import Line
from .times import EPOCH, STAMP

Record = dict[str, Any]

JSON = json.JSONDecoder(strict=False)
BLANK = "it is blank"
_NO_RECORD = "it is not JSON, logfmt or CSV, and starts with no time"
_MAX_LAYERS = 4
_MAX_ENVELOPES = 4
_LINE_BREAK = re.compile(r"\r\n|\r|\n")
# As in "agent-1  | " from Compose, and "[pod/agent-7d9/app] " from kubectl.
_PREFIX = re.compile(r"([A-Za-z][\w.-]{0,199}) +\|(?: |$)|\[(pod/\S{1,400})\](?: |$)")
# After a collector's time: a container's stream, "host unit[12]:", or the name of a log stream.
_TAG = re.compile(r"(std(?:out|err)) [FP](?: |$)|((?:[\w.-]+ )?[\w./-]+\[[\w.]+\]):(?: |$)")
# Loki's `logcli` prints a stream's labels there.
_LABELS = re.compile(r'(\{(?:[\w.]++="(?:[^"\\]|\\.)*+"(?:, )?)*+\}) ')
_STREAM = re.compile(
    r"((?=[^\s/]{1,200}/|[a-z][^\s\d]{0,200}\d|[0-9a-f]{12})[\w./$\[\]-]{10,512}+)(?: |$)"
)
_BARE_LEVEL = re.compile(r"[A-Z]+:")
_FIRST_WORD = re.compile(r"[\W_]*+([A-Za-z]++)(?!=)")
# Container runtimes cut a long line into parts: each pattern has a part's text, and its stream.
_DOCKER_PART = re.compile(r'\{"log":"(?P<text>.*)","stream":"(?P<stream>\w+)",.*')
_CRI_PART = re.compile(r"\S+ (?P<stream>std(?:out|err)) (?P<flag>[FP]) (?P<text>.*)")
_DOCKER_PART_CHARS = 16384 // 4  # it cuts at 16 KiB, and a character may have four bytes

# The first line of a plain-text record: a time, perhaps a level and a logger, and the message.
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_LEVELS = "|".join(sorted(SPELLINGS, key=len, reverse=True))
# A lower-case level counts only in brackets or before a colon: "error rate is low" has none.
_LEVEL = (
    rf"(?:[\[<(] *(?P<a>(?i:{_LEVELS})) *[\]>)]|(?P<b>{_LEVELS})\b(?:/[\w-]+)?\]?"
    rf"|(?P<c>(?i:{_LEVELS}))(?=:|\t| +[-|] ))"
)
_GAP = r"(?:[\s:|\],;]|-+(?=\s))*+"
_LOGGER = r"[A-Za-z_][\w.]{0,99}(?::[\w<>]+)?(?::\d+)?"
_BEFORE = re.compile(rf"(?:{_LEVEL}[\s:|-]*+)?\[?")
# At most three columns, such as a logger and a process, may stand before the level.
_AFTER = re.compile(
    rf"(?P<columns>(?:(?:\[[^\]]{{1,200}}\]|[^\s\[]\S{{0,199}}+){_GAP}){{0,3}}?){_LEVEL}"
)
_NAMED = re.compile(
    rf"\[(?P<a>{_LOGGER})\]|(?P<b>{_LOGGER})(?=\s+[-|]\s|\t)"
    rf"|(?![A-Z]\w*:)(?P<c>{_LOGGER})(?<!_id)(?<!Id):(?= )"
)
_DOTTED = re.compile(
    r"(?P<a>[a-z_]\w*+(?:\.\w++)+)(?=[ :])"
    r"(?<!\.json|\.yaml|\.toml)(?<!\.csv|\.txt|\.com)"  # a file or a host is no logger
)
_SKIP = re.compile(_GAP)
# A logger's name before the time, with the level on either side of it.
_NAME_FIRST = re.compile(
    rf"(?:{_LEVEL}[\s:|-]*+)?\[?(?P<name>[A-Za-z_][\w.-]{{0,99}}+)\]?[\s:|-]++(?=.)"
)
# As uvicorn and `logging.basicConfig` write it, perhaps after a time of day or a logger.
_UNTIMED = re.compile(
    rf"(?:\[?\d\d:\d\d:\d\d[\d.,]*\]?[ |-]+|(?P<name>{_LOGGER}) [-|] )?"
    rf"(?:\[(?P<a>(?i:{_LEVELS})) *\]|(?P<b>{_LEVELS})(?::(?P<after>[\w.]+):|(?=[:\s])))"
)


@dataclass(frozen=True, slots=True)
class Piece:
    """One line as the application wrote it, which begins a record or continues one."""

    number: int
    record: Record | str  # what it is if it stands alone, or why it cannot
    text: str = ""  # without its wrappers
    begins: bool = True  # it has a time, a level or a shape of its own
    is_plain: bool = False  # text with a message at its end, which further lines may continue
    wrapper: Record | None = None
    more: tuple[str, ...] = ()  # further lines in the same wrapper
    problem: str = ""

    @property
    def collected(self) -> Any:
        """The time that a wrapper gave it, if any."""
        times = parts_in(self.wrapper).get("time") if self.wrapper else None
        return times[0][1] if times else None

    @property
    def own_parts(self) -> set[str]:
        """The parts that it has without the help of a wrapper."""
        if not (self.begins and isinstance(self.record, dict)):
            return set()
        return set(parts_in(self.record | {WRAPPER: None}))

    @property
    def origin(self) -> tuple[str, ...]:
        """The container or stream that it came from, since an export interleaves them."""
        return tuple(str(value) for path, value in walk(self.wrapper or {}) if is_origin(path[-1]))


def pieces_of_lines(lines: Iterable[Line]) -> Iterator[Piece]:
    """A piece for each line of JSON, logfmt or plain text, which one file may mix."""
    prefixed = in_plain = False
    for line in _joined(lines):
        text = _without_colour(line.text)
        prefix = _PREFIX.match(text.replace("\xa0", " "))  # as pasted from a web page
        if prefix and not _has_level(prefix[0]):
            piece = _read(line.number, text[prefix.end() :], {"service": prefix[1] or prefix[2]})
            # In a file without prefixes, "name | value" is a row of a table in somebody's message.
            prefixed = prefixed or piece.begins or not in_plain
            if prefixed:
                yield replace(piece, problem=line.problem) if line.problem else piece
                continue
        if isinstance(found := _json(text), dict) and (inner := records_in(found)) != [found]:
            pieces = [piece_of(line.number, record) for record in inner]
        else:
            pieces = [_read(line.number, text, None, parsed=found)]
        for piece in pieces:
            in_plain = piece.is_plain or (in_plain and not piece.begins)
            yield replace(piece, problem=line.problem) if line.problem else piece


def piece_of(number: int, record: object, wrapper: Record | None = None, layer: int = 0) -> Piece:
    """A JSON object or a row, which is a record or the wrapper of one."""
    if not isinstance(record, dict):
        return Piece(number, "it is not an object")
    whole = Piece(number, _within(record, wrapper), wrapper=wrapper)
    parts = parts_in(record)
    path, message = parts.get("message", [_empty_message(record)])[0]
    if not isinstance(message, str) or layer >= _MAX_LAYERS:
        return whole
    carries = is_carrier(path[-1])
    names_place = parts.keys() & {"thread_id", "checkpoint_id", "uid"}
    if not carries and (names_place or "node" in parts or {"level", "logger"} <= parts.keys()):
        return whole  # the application's own record, whatever its message quotes
    text, *more = _LINE_BREAK.split(_without_colour(message).rstrip().lstrip("\r\n"))
    if more and isinstance(_json(message), dict):
        text, more = message, []
    around = _within(_without(record, path), wrapper)
    inner = _read(number, text, around, layer + 1)
    if names_place and not inner.begins:
        return whole
    is_wrapped_twice = inner.wrapper is not around and not inner.is_plain and "level" not in parts
    if carries or is_wrapped_twice or _is_line(inner, in_record_with_level="level" in parts):
        return replace(inner, more=(*inner.more, *more)) if more else inner
    if "level" in parts or more or inner.begins:
        return whole
    return replace(whole, text=text, begins=False, wrapper=around)  # perhaps part of a traceback


def _is_line(inner: Piece, in_record_with_level: bool = False) -> bool:
    """Whether a message is a whole line: "2026-05-01 10:00 is booked" has a time, but is none."""
    said = inner.own_parts
    if in_record_with_level:
        return {"time", "level", "message"} <= said
    enough = {"level"} if inner.is_plain else {"level", "time", "thread_id"}
    return "message" in said and bool(said & enough)


def _empty_message(record: Record) -> tuple[Path, str | None]:
    fields: list[tuple[Path, Any]] = [((name,), value) for name, value in record.items()]
    if isinstance(attributes := record.get("attributes"), dict):  # as from Datadog's API
        fields += [(("attributes", name), value) for name, value in attributes.items()]
    for path, value in fields:
        if value == "" and (found := part_of(path[-1])) and found[0] == "message":
            return path, ""
    return (), None


def records_in(value: Any, depth: int = 0) -> list[Any]:
    """The records in an envelope, such as `{"events": [...]}`. Anything else is its only record."""
    if isinstance(value, list):
        if value and all(isinstance(c, dict) and c.keys() == {"field", "value"} for c in value):
            return [{str(cell["field"]): cell["value"] for cell in value}]
        if len(value) in (2, 3) and isinstance(value[1], str) and EPOCH.fullmatch(str(value[0])):
            return [{"time": value[0], "line": value[1]}]
    if not isinstance(value, dict | list) or depth > _MAX_ENVELOPES or _is_timed(value):
        return [value]
    if isinstance(value, list):
        return [record for item in value for record in records_in(item, depth + 1)]
    if "message" in parts_in(value):
        return [value]
    labels = {"labels": value["stream"]} if isinstance(value.get("stream"), dict) else {}
    for child in value.values():
        if any(map(_is_timed, found := records_in(child, depth + 1))) and found != [child]:
            return [labels | record if isinstance(record, dict) else record for record in found]
    return [value]


def json_problem(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"it is not valid JSON at column {error.colno}"
    return TOO_DEEP if isinstance(error, RecursionError) else "it has a number that is too long"


def _read(
    number: int,
    text: str,
    wrapper: Record | None,
    layer: int = 0,
    parsed: Record | str | None = None,
) -> Piece:
    if not text.strip():
        return Piece(number, BLANK, begins=False, wrapper=wrapper)
    is_json = text.lstrip().startswith("{")
    shaped = (parsed or _json(text)) if is_json else _logfmt(text)
    if isinstance(shaped, dict):
        parts = parts_in(shaped).keys()
        begins = ("time" in parts and len(parts) > 1) or {"level", "message"} <= parts
        if begins or (is_json and wrapper):
            piece = piece_of(number, shaped, wrapper, layer)
            return piece if piece.wrapper is not wrapper else replace(piece, text=text)
    if layer < _MAX_LAYERS and (piece_behind := _behind_time(number, text, wrapper, layer)):
        return piece_behind
    if plain := _read_plain(text.lstrip()) or _read_untimed(text):
        return Piece(number, _within(plain, wrapper), text, is_plain=True, wrapper=wrapper)
    if wrapper and "time" in parts_in(wrapper):
        return Piece(number, _within({"message": text}, wrapper), text, False, wrapper=wrapper)
    return Piece(number, shaped or _NO_RECORD, text, False, wrapper=wrapper)


def _behind_time(number: int, text: str, wrapper: Record | None, layer: int) -> Piece | None:
    """A line with a collector's time before it, as `docker logs -t` and `journalctl` print it."""
    stamp = STAMP.match(text)
    if not stamp or text[stamp.end() : stamp.end() + 1] not in (" ", "\t", ""):
        return None
    rest = text[stamp.end() + 1 :]

    def around(stream: str) -> Record:
        return _within({"time": stamp[0], "stream": stream}, wrapper)

    if labels := _LABELS.match(rest):
        return _read(number, rest[labels.end() :], around(labels[1]), layer + 1)
    if (tag := _TAG.match(rest)) and not _has_level(tag[0]):
        return _read(number, rest[tag.end() :], around(tag[1] or tag[2]), layer + 1)
    named = _STREAM.match(rest)
    stream, inner = (named[1], rest[named.end() :]) if named else ("", rest)
    # "INFO 2026-05-01 10:00 is booked" after a time is the rest of an ordinary line.
    if not _has_level(inner) or ("/" in stream and _BARE_LEVEL.match(inner)):
        piece = _read(number, inner, around(stream), layer + 1)
        if _is_line(piece) and (named or not piece.is_plain or "time" in piece.own_parts):
            return piece
    if not (plain := _read_plain(text)) or plain["level"]:
        return None
    # With no level, it may be a line of the traceback that the line before it began.
    return Piece(number, _within(plain, wrapper), inner, False, True, around(stream))


def _joined(lines: Iterable[Line]) -> Iterator[Line]:
    """The lines, with those that a container runtime cut into parts put together again."""
    begun: dict[str, tuple[Line, str]] = {}
    for line in lines:
        part = _DOCKER_PART.fullmatch(line.text) or _CRI_PART.fullmatch(line.text)
        if not part or line.problem:
            yield line
            continue
        first, text = begun.pop(part["stream"], (line, ""))
        text += part["text"]
        whole = line.text[: part.start("text")] + text + line.text[part.end("text") :]
        line = Line(first.number, whole)
        if part.re is _CRI_PART:
            is_cut = part["flag"] == "P"
        else:
            is_cut = len(part["text"]) >= _DOCKER_PART_CHARS and not text.endswith("\\n")
        if is_cut and len(text) <= MAX_LINE_CHARS:
            begun[part["stream"]] = line, text
        else:
            yield line
    yield from (line for line, _ in begun.values())


def _json(text: str) -> Record | str | None:
    if not text.lstrip().startswith("{"):
        return None
    try:
        return dict(JSON.decode(text.strip().removesuffix(","))) or "it is empty"
    except (ValueError, RecursionError) as error:
        return json_problem(error)


def _logfmt(text: str) -> Record | None:
    return read_logfmt(text) if "=" in text else None


def _has_level(text: str) -> bool:
    """Whether its first word is a level."""
    return bool((word := _FIRST_WORD.match(text)) and word[1].upper() in SPELLINGS)


def _is_timed(value: Any) -> bool:
    return isinstance(value, dict) and "time" in parts_in(value)


def _within(record: Record, wrapper: Record | None) -> Record:
    return record | {WRAPPER: wrapper} if wrapper else record


def _without(record: Record, path: Path) -> Record:
    name, *rest = path
    if rest:
        return record | {name: _without(record[name], tuple(rest))}
    return {key: value for key, value in record.items() if key != name}


def _without_colour(text: str) -> str:
    return _COLOUR.sub("", text) if "\x1b" in text else text


def _read_plain(line: str) -> dict[str, str] | None:
    """The parts of a line that starts with a time, or None."""
    line = line.replace("\xa0", " ")  # as pasted from a web page
    if record := _read_timed(line):
        return record
    if (first := _NAME_FIRST.match(line)) and (record := _read_timed(line[first.end() :])):
        record["level"] = record["level"] or _chosen(first)
        # Without a level, "expires 2026-05-01 10:00" is a sentence.
        if record["level"]:
            return record | {"service" if record.get("logger") else "logger": first["name"]}
    return None


def _read_untimed(line: str) -> dict[str, str] | None:
    """A line that starts with a level, and so is a record of its own, though it has no date."""
    if not (found := _UNTIMED.match(line)):
        return None
    logger, message = found["name"] or found["after"] or "", _after(line, found.end())
    if not logger and (named := _NAMED.match(message)):
        logger, message = _chosen(named), _after(message, named.end())
    return {"level": _chosen(found), "logger": logger, "message": message.strip()}


def _read_timed(line: str) -> dict[str, str] | None:
    before = _BEFORE.match(line)
    assert before is not None
    stamp = STAMP.match(line, before.end()) or EPOCH.match(line, before.end())
    if not stamp or line[stamp.end() : stamp.end() + 1].isalnum():
        return None
    record = {"time": stamp[0], "level": _chosen(before)}
    rest, columns = _after(line, stamp.end()), ""
    if not record["level"] and (after := _AFTER.match(rest)) and _are_columns(after["columns"]):
        record["level"], columns = _chosen(after), after["columns"].strip(" \t-|:")
        # "got ERROR from the bank" could be a sentence, so it stays whole.
        whole = re.fullmatch(r"[^\W\d_]+ ", after["columns"]) and after["b"] and after[0][-1] != "]"
        rest, columns = (rest, "") if whole else (_after(rest, after.end()), columns)
    if re.fullmatch(rf"\[?{_LOGGER}\]?", columns):
        record["logger"], columns = columns.strip("[]"), ""
    elif record["level"] and (named := _NAMED.match(rest) or _DOTTED.match(rest)):
        message = _after(rest, named.end())
        record["logger"], rest = (_chosen(named), message) if message else ("", rest)
    record["level"] = record["level"] or (read_logfmt(rest) or {}).get("level", "")
    return record | {"message": f"{columns} {rest}".strip()}


def _are_columns(text: str) -> bool:
    """Whether the text before a level is columns, unlike "payment failed with ERROR 12"."""
    return not re.search(r"(?:^|\s)[^\W\d]+ +[^\W\d]+ +$", text)


def _chosen(found: re.Match[str]) -> str:
    return next((text for name in "abc" if (text := found.groupdict().get(name))), "")


def _after(text: str, place: int) -> str:
    gap = _SKIP.match(text, place)
    return text[gap.end() if gap else place :]
