"""Putting a record together from its lines: the first, the rest of its message, and a traceback."""

import datetime as dt
import logging
import re
from collections.abc import Iterable, Iterator
from enum import Enum, auto
from itertools import islice, pairwise

from timetravel.errors import Invalid

from .entries import TOO_LONG, BadLine, Entry, read_entry
from .levels import SPELLINGS
from .limits import MAX_LINE_CHARS
from .times import Clock
from .wrappers import BLANK, Piece

_PYTHON_TRACEBACK = re.compile(r"[ +╭─]*(?:Exception Group )?Traceback \(|Stack \(most")
_OTHER_TRACEBACK = re.compile(r"\s+at \S")
_RAISED = re.compile(r"(?:[\w<>]+\.)*_?[A-Z]\w*(?::|$)|[a-z]\w*(?:\.\w+)+:")
_CHAINED = ("During handling of the above exception", "The above exception was", "Caused by: ")
# What the interpreter and web servers print by themselves, about anybody's request.
_FOREIGN = re.compile(
    r"Exception (?:in thread|in callback|ignored) |(?:Task|Future) exception was never retrieved"
    r"|\S+\.py:\d+: \w*Warning: |[\da-f.:]+ - \S+ \[\d\d/"
)
_UNTIMED = "it has no time"
# The lines of one traceback are collected within moments of each other.
_ONE_WRITE = dt.timedelta(seconds=2)
_MAX_OPEN = 200
_CHUNK = 10_000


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

    def read(self) -> Entry | BadLine:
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
        return read_entry(record, self._clock, number)

    def _why_not(self, reason: str) -> str:
        if _PYTHON_TRACEBACK.match(self._first.text):
            return "it begins a traceback that belongs to no line with a time"
        return _UNTIMED if self._is_foreign else reason

    def _append(self, text: str) -> None:
        self._size += len(text) + 1
        if self._size > MAX_LINE_CHARS:
            self._problem = self._problem or TOO_LONG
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
        return SPELLINGS.get(str(level).upper(), logging.WARNING) >= logging.WARNING

    def _is_right_before(self, piece: Piece) -> bool:
        before, after = _collected(self._last, self._clock), _collected(piece, self._clock)
        if before and after:
            return abs(after - before) <= _ONE_WRITE
        return self._last.collected is not None  # such as syslog's, which has no year


def read_pieces(pieces: Iterable[Piece], clock: Clock) -> Iterator[Entry | BadLine]:
    """Each origin has its own open record, since an export interleaves them."""
    groups: dict[tuple[str, ...], _Group] = {}
    origin: tuple[str, ...] = ()
    for piece in _oldest_first(pieces, clock):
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


def read_alone(piece: Piece, clock: Clock) -> Entry | BadLine:
    return _Group(piece, clock).read()


def _oldest_first(pieces: Iterable[Piece], clock: Clock) -> Iterator[Piece]:
    """Many exports put the newest line first, which turns their tracebacks upside down."""
    remaining = iter(pieces)
    while chunk := list(islice(remaining, _CHUNK)):
        if any(_PYTHON_TRACEBACK.match(piece.text) and piece.collected for piece in chunk):
            times = [time for piece in chunk if (time := _collected(piece, clock))]
            falls = sum(after < before for before, after in pairwise(times))
            if falls > sum(after > before for before, after in pairwise(times)):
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
