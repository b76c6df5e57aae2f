"""CSV, with commas, semicolons, tabs or bars, under a header that names a time and a message."""

import csv
import re
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from timetravel.errors import Invalid

from .files import Line
from .names import part_of
from .times import STAMP
from .wrappers import Piece, piece_of

_MAX_ROW_LINES = 5000
_QUOTED = re.compile(r'"([^"]*)"')


@dataclass(frozen=True, slots=True)
class Header:
    number: int
    delimiter: str
    names: list[str]


def find_header(line: Line) -> Header | None:
    return next((header for header, parts in _headers(line) if {"time", "message"} <= parts), None)


def refuse_without_message(line: Line, below: Line) -> None:
    """Raises `Invalid` if this is a header that names a time but no message, above a row."""
    rows = {row.delimiter: row.names for row, _ in _headers(below)}
    for header, parts in _headers(line):
        is_table = 1 < len(header.names) == len(rows.get(header.delimiter, ()))
        if is_table and "time" in parts and not STAMP.search(line.text):
            raise Invalid(
                f"The header in line {header.number} has no column for the message. "
                'Name that column "message".'
            )


def _headers(line: Line) -> Iterator[tuple[Header, set[str]]]:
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
        yield Header(line.number, delimiter, names), parts


def read_table(lines: Iterable[Line], header: Header) -> Iterator[Piece]:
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
    """Datadog puts an attribute's text in quotes of its own, inside those of the CSV."""
    quoted = name.startswith("@") and not _is_message(name) and _QUOTED.fullmatch(cell)
    return quoted[1] if quoted else cell


def _is_message(name: str) -> bool:
    return (found := part_of(name)) is not None and found[0] == "message"


def _rows(lines: Iterator[Line], header: Header) -> Iterator[tuple[int, list[str] | str]]:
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
