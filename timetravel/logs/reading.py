"""Telling a file's format from its content, and reading it record by record."""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import IO, Any

from timetravel.errors import Invalid

from .entries import TOO_DEEP, TOO_LONG, BadLine, Entry, read_entry
from .files import Line, lines_in
from .limits import MAX_DOCUMENT_BYTES, MAX_FIELDS, MAX_LINE_CHARS
from .names import part_of
from .pairs import read_logfmt
from .plain import read_plain, without_colour
from .tables import find_header, read_table
from .times import Clock

_TITLE_LINES = 20
_DOCUMENT = re.compile(r"[\s\ufeff]*(?:\[\s*[{\]]|\{[ \t]*\n)")
_BETWEEN = re.compile(r"[\s\ufeff,\[\]]*")
_JSON = json.JSONDecoder(strict=False)


def read_file(text: IO[str], clock: Clock) -> Iterator[Entry | BadLine]:
    is_document = _DOCUMENT.match(text.read(4096))
    text.seek(0)
    if is_document:
        return _read_document(text.read(MAX_DOCUMENT_BYTES + 1), clock)
    lines = lines_in(text)
    head = list(islice(lines, _TITLE_LINES))
    for line in head:
        if header := find_header(line):
            return read_table(chain(head, lines), header, clock)
        record = _structured(line.text) or read_plain(line.text)
        if isinstance(record, dict) and _has_time(record):
            break
    return _read_lines(chain(head, lines), clock)


def _read_document(text: str, clock: Clock) -> Iterator[Entry | BadLine]:
    """A JSON array, or indented objects in a row. Past a syntax error, nothing can be trusted."""
    if len(text) > MAX_DOCUMENT_BYTES:
        raise Invalid(f"A JSON document may have {MAX_DOCUMENT_BYTES >> 20} MiB. Use JSON Lines.")
    if re.search("[\udc80-\udcff]", text):
        raise Invalid("The file is in another encoding. Set one, such as cp1252.")
    start = end = 0
    number = 1
    while (gap := _BETWEEN.match(text, end)) and gap.end() < len(text):
        number, start = number + text.count("\n", start, gap.end()), gap.end()
        try:
            record, end = _JSON.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            yield BadLine(number, f"{_json_problem(error)}, so the rest of the file is not read")
            return
        yield read_entry(record, clock, number)


def _read_lines(lines: Iterable[Line], clock: Clock) -> Iterator[Entry | BadLine]:
    """JSON, logfmt and plain text, which one file may mix."""
    for first, record, following in _group(lines):
        if problem := next((line.problem for line in (first, *following) if line.problem), ""):
            yield BadLine(first.number, problem)
        elif isinstance(record, str):
            yield BadLine(first.number, record)
        else:
            yield read_entry(_continued(record, following), clock, first.number)


def _group(lines: Iterable[Line]) -> Iterator[tuple[Line, dict[str, Any] | str, list[Line]]]:
    """Each record with the lines that continue it: any after plain text, else only a traceback."""
    held: tuple[Line, dict[str, Any] | str, list[Line]] | None = None
    is_plain = in_traceback = False
    size = 0
    for line in lines:
        text = without_colour(line.text)
        line = line._replace(text=text)
        structured = _structured(text) if not (is_plain and text[:1].isspace()) else None
        plain = None if structured else read_plain(text if is_plain else text.lstrip())
        record = plain or structured or "it is not JSON, logfmt or CSV, and starts with no time"
        starts = isinstance(record, dict) and _has_time(record)
        in_traceback = not starts and (in_traceback or _starts_traceback(text))
        if held and not starts and (is_plain or (in_traceback and structured is None)):
            size += len(text) + 1
            if size <= MAX_LINE_CHARS:
                held[2].append(line)
            elif not held[0].problem:
                held = held[0]._replace(problem=TOO_LONG), held[1], []
        elif text.strip():
            if held:
                yield held
            held, is_plain, size = (line, record, []), bool(plain), len(text)
    if held:
        yield held


def _structured(text: str) -> dict[str, Any] | str | None:
    if text.lstrip().startswith("{"):
        try:
            return dict(_JSON.decode(text.strip().removesuffix(","))) or "it is empty"
        except (ValueError, RecursionError) as error:
            return _json_problem(error)
    return read_logfmt(text) if "=" in text else None


def _json_problem(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"it is not valid JSON at column {error.colno}"
    return TOO_DEEP if isinstance(error, RecursionError) else "it has a number that is too long"


def _has_time(record: dict[str, Any]) -> bool:
    parts = {found[0] for name in islice(record, MAX_FIELDS) if (found := part_of(name))}
    return "time" in parts and len(parts) > 1


def _starts_traceback(text: str) -> bool:
    return bool(re.match(r"[ +]*(Exception Group )?Traceback \(|Stack \(most|\s+at \S", text))


def _continued(record: dict[str, Any], following: list[Line]) -> dict[str, Any]:
    texts = [line.text.rstrip() for line in following]
    cut = next((at for at, text in enumerate(texts) if _starts_traceback(text)), len(texts))
    if more := "\n".join(texts[:cut]).rstrip():
        record["message"] += f"\n{more}"
    if traceback := "\n".join(texts[cut:]).rstrip():
        record["traceback"] = f"{record.get('traceback') or ''}\n{traceback}".lstrip("\n")
    return record
