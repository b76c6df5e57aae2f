"""Telling a file's format from its content, and reading it record by record."""

import re
from collections.abc import Iterator
from itertools import chain, islice, zip_longest
from typing import IO

from timetravel.errors import Invalid

from .entries import BadLine, Entry
from .files import lines_in
from .limits import MAX_DOCUMENT_BYTES, MAX_LINE_CHARS
from .multiline import read_alone, read_pieces
from .tables import find_header, read_table, refuse_without_message
from .times import Clock
from .wrappers import JSON, Piece, json_problem, piece_of, pieces_of_lines, records_in

_TITLE_LINES = 20
_DOCUMENT = re.compile(r"[\s\ufeff]*(?:\[\s*[{\]]|\{[ \t]*\n)")
_BETWEEN = re.compile(r"[\s\ufeff,\[\]]*")


def read_file(text: IO[str], clock: Clock) -> Iterator[Entry | BadLine]:
    """From its start, so that it can be read twice."""
    return read_pieces(_pieces(text), clock)


def read_record(record: object, clock: Clock, number: int) -> Entry | BadLine:
    """One record of a request, which may be a wrapper too."""
    return read_alone(piece_of(number, record), clock)


def _pieces(text: IO[str]) -> Iterator[Piece]:
    if _is_document(text):
        return _read_document(text.read(MAX_DOCUMENT_BYTES + 1))
    lines = lines_in(text)
    head = list(islice(lines, _TITLE_LINES))
    for line, below in zip_longest(head, head[1:]):
        if header := find_header(line):
            return read_table(chain(head, lines), header)
        if any(piece.begins or piece.is_plain for piece in pieces_of_lines([line])):
            break
        if below:
            refuse_without_message(line, below)
    return pieces_of_lines(chain(head, lines))


def _is_document(text: IO[str]) -> bool:
    """An array, indented objects, or one object that is too long to be a line."""
    text.seek(0)
    start = text.read(MAX_LINE_CHARS + 1)
    is_one_line = start.lstrip("\ufeff").startswith("{") and "\n" not in start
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
    if re.search("[\udc80-\udcff]", text):
        raise Invalid("The file is in another encoding. Set one, such as cp1252.")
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
