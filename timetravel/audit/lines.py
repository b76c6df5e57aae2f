"""Reading JSON Lines that somebody may have saved again, or altered."""

import codecs
import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from timetravel.errors import Invalid
from timetravel.formats.json_keys import unique_keys

Line = dict[str, Any]
MAX_LINE_CHARS = 256 * 2**20
_MAX_BLANK_LINES = 1000


def canonical(value: Any) -> bytes:
    """The one spelling of a value that is hashed or signed."""
    return json.dumps(value, sort_keys=True, separators=(",", ":")).encode()


def dump_line(line: Line) -> bytes:
    return json.dumps(line).encode() + b"\n"


def parse(text: str | bytes, where: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=unique_keys)
    except (ValueError, RecursionError):
        raise Invalid(f"{where} is not JSON.") from None


def lines_in(file: Any, name: str) -> Iterator[tuple[str, Any]]:
    """Each line's value in a binary file, after the words that name its place."""
    buffer, last = io.BufferedReader(file), 0
    wide = buffer.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    with io.TextIOWrapper(buffer, "utf-16" if wide else "utf-8-sig", "replace") as reader:
        for number, text in enumerate(iter(lambda: reader.readline(MAX_LINE_CHARS + 1), ""), 1):
            where = f"Line {number} of {name}"
            if len(text) > MAX_LINE_CHARS:
                raise Invalid(f"{where} is longer than the limit of {MAX_LINE_CHARS >> 20} MiB.")
            if number - last > _MAX_BLANK_LINES:
                raise Invalid(f"{where} follows {_MAX_BLANK_LINES:,} empty lines.")
            if text.strip():
                last = number
                yield where, parse(text, where)


def lines_at(path: Path) -> Iterator[tuple[str, Any]]:
    try:
        with path.open("rb") as file:
            yield from lines_in(file, str(path))
    except OSError as error:
        raise Invalid(f"{path} cannot be read: {error.strerror or error}.") from None
