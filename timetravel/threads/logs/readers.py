"""Reading a log file record by record.

Its content tells its format: a JSON document, a CSV table, or lines. A record is then put together
from its first line, the rest of its message, and its traceback.
"""

import csv
import datetime as dt
import logging
import re
from collections import deque
from collections.abc import Iterable, Iterator
from enum import Enum, auto
from itertools import chain, islice, pairwise, zip_longest
from typing import IO, NamedTuple

from timetravel.errors import Invalid

from . import entries
from .entries import MAX_DOCUMENT_BYTES, MAX_LINE_CHARS, BadLine, LogEntry
from .fields import part_of
from .files import Line, lines_in, require_decoded
from .times import STAMP, Clock
from .wrappers import BLANK, JSON, Piece, json_problem, piece_of, pieces_of_lines, records_in

_MAX_ROW_LINES = 5000
_QUOTED = re.compile(r'"([^"]*)"')

_PYTHON_TRACEBACK = re.compile(r"[ +╭─]*(?:Exception Group )?Traceback \(|Stack \(most")
_OTHER_TRACEBACK = re.compile(r"\s+at \S")
_RAISED = re.compile(r"(?:[\w<>]+\.)*_?[A-Z]\w*(?::|$)|[a-z]\w*(?:\.\w+)+:")
_CHAINED = ("During handling of the above exception", "The above exception was", "Caused by: ")
# What the interpreter and web servers print by themselves, about anybody's request.
_FOREIGN = re.compile(
    r"Exception (?:in thread|in callback|ignored) |(?:Task|Future) exception was never retrieved"
    r"|\S+\.py:\d+: \w*Warning: |[\da-f.:]+ - \S+ \[\d\d/"
)
# The lines of one traceback are collected within moments of each other.
_ONE_WRITE = dt.timedelta(seconds=2)
_MAX_OPEN = 200
_CHUNK = 10_000

_TITLE_LINES = 20
_DOCUMENT = re.compile(r"[\s\ufeff]*(?:\[\s*[{\]]|\{[ \t]*\n)")
_BETWEEN = re.compile(r"[\s\ufeff,\[\]]*")


def read_file(text: IO[str], clock: Clock) -> Iterator[LogEntry | BadLine]:
    """Each record of the file, from its start, so that it can be read twice.

    Each origin has its own open record, as exports interleave them.
    """
    groups: dict[tuple[str, ...], _Group] = {}
    origin: tuple[str, ...] = ()
    for piece in _oldest_first(_pieces(text), clock):
        if piece.wrapper or piece.begins:
            origin = piece.origin
        if (group := groups.get(origin)) and group.takes(piece):
            group.add(piece)
        elif piece.record != BLANK or piece.problem:
            if group:
                yield groups.pop(origin).read()
            elif len(groups) == _MAX_OPEN:
                yield groups.pop(next(iter(groups))).read()
            groups[origin] = _Group(piece, clock)
    for group in groups.values():
        yield group.read()


def read_record(record: object, clock: Clock, number: int) -> LogEntry | BadLine:
    """One record of a request, which may be a wrapper too."""
    return _Group(piece_of(number, record), clock).read()


def _pieces(text: IO[str]) -> Iterator[Piece]:
    if _is_document(text):
        return _read_document(text.read(MAX_DOCUMENT_BYTES + 1))
    lines = lines_in(text)
    head = list(islice(lines, _TITLE_LINES))
    for line, below in zip_longest(head, head[1:]):
        if header := _find_header(line):
            return _read_table(chain(head, lines), header)
        if any(piece.begins or piece.is_plain for piece in pieces_of_lines([line])):
            break
        if below:
            _refuse_without_message(line, below)
    return pieces_of_lines(chain(head, lines))


def _is_document(text: IO[str]) -> bool:
    """An array, indented objects, or one object that is too long to be a line."""
    text.seek(0)
    start = text.read(MAX_LINE_CHARS + 1)
    is_one_line = start.startswith("{") and "\n" not in start
    is_document = bool(_DOCUMENT.match(start)) or (
        is_one_line
        and len(start) > MAX_LINE_CHARS
        and "\n" not in text.read(MAX_DOCUMENT_BYTES).rstrip()
    )
    text.seek(0)
    return is_document


def _read_document(text: str) -> Iterator[Piece]:
    """A JSON array, or objects in a row. Past a syntax error, nothing can be trusted."""
    if len(text) > MAX_DOCUMENT_BYTES:
        raise Invalid(f"A JSON document may have {MAX_DOCUMENT_BYTES >> 20} MiB. Use JSON Lines.")
    require_decoded(text)
    start = end = 0
    number = 1
    while (gap := _BETWEEN.match(text, end)) and gap.end() < len(text):
        number, start = number + text.count("\n", start, gap.end()), gap.end()
        try:
            value, end = JSON.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            yield Piece(number, f"{json_problem(error)}, so the rest of the file is not read")
            return
        for record in records_in(value):
            yield piece_of(number, record)


class _Header(NamedTuple):
    """The first row of a CSV table, with commas, semicolons, tabs or bars."""

    number: int
    delimiter: str
    names: list[str]


def _find_header(line: Line) -> _Header | None:
    return next((header for header, parts in _headers(line) if {"time", "message"} <= parts), None)


def _refuse_without_message(line: Line, below: Line) -> None:
    """Raises `Invalid` if this is a header that names a time but no message, above a row."""
    rows = {row.delimiter: row.names for row, _ in _headers(below)}
    for header, parts in _headers(line):
        is_table = 1 < len(header.names) == len(rows.get(header.delimiter, ()))
        if is_table and "time" in parts and not STAMP.search(line.text):
            raise Invalid(
                f"The header in line {header.number} has no column for the message. "
                'Name that column "message".'
            )


def _headers(line: Line) -> Iterator[tuple[_Header, set[str]]]:
    """The line as a header with each delimiter, and the parts that it then names."""
    if line.text.lstrip().startswith(("{", "[")):
        return
    for delimiter in ",;\t|":
        try:
            cells = next(csv.reader([line.text], delimiter=delimiter, skipinitialspace=True))
        except csv.Error:
            continue
        names = [cell.strip() for cell in cells]
        parts = {found[0] for name in names if (found := part_of(name))}
        yield _Header(line.number, delimiter, names), parts


def _read_table(lines: Iterable[Line], header: _Header) -> Iterator[Piece]:
    names: list[str] = []
    for place, name in enumerate(header.names, 1):
        names.append(name if name and name not in names else f"{name or 'column'} {place}")
    needed = 1 + next(at for at, name in enumerate(names) if _is_message(name))
    for number, cells in _rows((line for line in lines if line.number > header.number), header):
        if isinstance(cells, str):
            yield Piece(number, cells)
        elif not any(cells) or cells == header.names:
            continue
        elif any(cells[len(names) :]) or len(cells) < needed:
            yield Piece(number, f"it has {len(cells)} cells, and the header has {len(names)}")
        else:
            row = zip(names, cells, strict=False)
            yield piece_of(number, {name: _value_of(name, cell) for name, cell in row})


def _value_of(name: str, cell: str) -> str:
    """A cell's text, without the quotes that Datadog puts around an attribute."""
    quoted = name.startswith("@") and not _is_message(name) and _QUOTED.fullmatch(cell)
    return quoted[1] if quoted else cell


def _is_message(name: str) -> bool:
    return (found := part_of(name)) is not None and found[0] == "message"


def _rows(lines: Iterator[Line], header: _Header) -> Iterator[tuple[int, list[str] | str]]:
    """Cells, or what is wrong. A quote that is never closed costs only its own line."""
    again: deque[Line] = deque()
    taken: list[Line] = []

    def feed() -> Iterator[str]:
        while len(taken) < _MAX_ROW_LINES and (
            line := again.popleft() if again else next(lines, None)
        ):
            taken.append(line)
            yield line.text.rstrip(" ") + "\n"

    while True:
        taken.clear()
        reader = csv.reader(feed(), delimiter=header.delimiter, skipinitialspace=True, strict=True)
        try:
            cells = [cell.strip() for cell in next(reader)]
        except StopIteration:
            return
        except csv.Error as error:
            again.extendleft(reversed(taken[1:]))
            too_long = f"a cell is longer than {csv.field_size_limit():,} characters"
            yield taken[0].number, too_long if "limit" in str(error) else "its quotes do not match"
        else:
            yield taken[0].number, next((line.problem for line in taken if line.problem), cells)


class _Stage(Enum):
    MESSAGE = auto()
    TRACEBACK = auto()
    RAISED = auto()  # past the exception's own line
    CHAINED = auto()  # another traceback was announced


class _Group:
    """A record's first line, and those that have continued it so far."""

    def __init__(self, first: Piece, clock: Clock) -> None:
        self._first, self._last, self._clock = first, first, clock
        self._message: list[str] = []
        self._traceback: list[str] = []
        self._size, self._problem = len(first.text), first.problem
        self._stage = _Stage.TRACEBACK if _PYTHON_TRACEBACK.match(first.text) else _Stage.MESSAGE
        self._is_foreign = isinstance(first.record, str) and bool(_FOREIGN.match(first.text))
        for text in first.more:
            self._append(text)

    def takes(self, piece: Piece) -> bool:
        text, is_timed = piece.text, piece.collected is not None
        is_open = self._first.is_plain or self._is_foreign or self._stage is not _Stage.MESSAGE
        if is_timed and (piece.begins or not self._is_right_before(piece)):
            return False
        is_bare_text = self._first.is_plain and not (self._first.wrapper and self._first.begins)
        if text.startswith("{") and not (piece.wrapper or is_bare_text):
            return False  # among JSON lines, it is one that is damaged
        if piece.begins:
            return is_open and text[:1].isspace() and (self._first.is_plain or piece.is_plain)
        if _PYTHON_TRACEBACK.match(text):
            return self._may_have_raised(text)
        if _OTHER_TRACEBACK.match(text) or self._stage is _Stage.TRACEBACK:
            return True
        if not is_open or _FOREIGN.match(text):
            return False
        # A wrapped line can stand alone, so it is taken only if its shape says so.
        if is_timed and self._stage is _Stage.MESSAGE and not self._first.wrapper:
            return False
        return not is_timed or not text[:1].strip() or text.startswith(_CHAINED)

    def add(self, piece: Piece) -> None:
        self._last = piece if piece.wrapper else self._last
        self._problem = self._problem or piece.problem
        for text in (piece.text, *piece.more):
            self._append(text)

    def read(self) -> LogEntry | BadLine:
        record, number = self._first.record, self._first.number
        if self._problem:
            return BadLine(number, self._problem)
        if isinstance(record, str):
            return BadLine(number, self._why_not(record))
        if more := "\n".join(self._message).rstrip():
            record = record | {"message": f"{record.get('message', self._first.text)}\n{more}"}
        if traceback := "\n".join(self._traceback).rstrip():
            given = record.get("traceback") or ""
            record = record | {"traceback": f"{given}\n{traceback}".lstrip("\n")}
        return entries.read_entry(record, self._clock, number)

    def _why_not(self, reason: str) -> str:
        if _PYTHON_TRACEBACK.match(self._first.text):
            return "it begins a traceback that belongs to no line with a time"
        return "it has no time" if self._is_foreign else reason

    def _append(self, text: str) -> None:
        self._size += len(text) + 1
        if self._size > MAX_LINE_CHARS:
            self._problem = self._problem or entries.TOO_LONG
            return
        if _PYTHON_TRACEBACK.match(text):
            self._stage = _Stage.TRACEBACK
        elif self._stage is _Stage.TRACEBACK:
            if _RAISED.match(text) or text.lstrip().startswith("+------"):
                self._stage = _Stage.RAISED
        elif _OTHER_TRACEBACK.match(text):
            self._stage = _Stage.RAISED
        elif self._stage is _Stage.RAISED and text.startswith(_CHAINED):
            self._stage = _Stage.CHAINED
        (self._message if self._stage is _Stage.MESSAGE else self._traceback).append(text.rstrip())

    def _may_have_raised(self, text: str) -> bool:
        """Whether a traceback is this record's, and not that of a crash that nobody logged."""
        if self._stage is _Stage.RAISED:
            return text.startswith(("Stack (", " "))
        if self._stage is not _Stage.MESSAGE or not any(line[:1].strip() for line in self._message):
            return True
        level = self._first.record.get("level") if isinstance(self._first.record, dict) else ""
        return entries.SPELLINGS.get(str(level).upper(), logging.WARNING) >= logging.WARNING

    def _is_right_before(self, piece: Piece) -> bool:
        before, after = _collected(self._last, self._clock), _collected(piece, self._clock)
        if before and after:
            return abs(after - before) <= _ONE_WRITE
        return self._last.collected is not None  # such as syslog's, which has no year


def _oldest_first(pieces: Iterable[Piece], clock: Clock) -> Iterator[Piece]:
    """Reverse an export that has its newest line first, and so its tracebacks upside down."""
    remaining = iter(pieces)
    while chunk := list(islice(remaining, _CHUNK)):
        if any(_PYTHON_TRACEBACK.match(piece.text) and piece.collected for piece in chunk):
            times = [time for piece in chunk if (time := _collected(piece, clock))]
            falls = sum(1 for before, after in pairwise(times) if after < before)
            if falls > sum(1 for before, after in pairwise(times) if after > before):
                chunk.reverse()
        yield from chunk


def _collected(piece: Piece, clock: Clock) -> dt.datetime | None:
    """The time of its wrapper. That of a plain line may be a collector's too."""
    time = piece.collected
    if time is None and piece.is_plain and isinstance(piece.record, dict):
        time = piece.record.get("time")
    try:
        return None if time is None else clock.read(time)
    except Invalid:
        return None
