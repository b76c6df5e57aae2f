"""From a file's bytes to numbered lines: gzip, limits, encodings and line endings."""

import codecs
import gzip
import io
import re
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from tempfile import TemporaryFile
from typing import IO, NamedTuple

from timetravel.errors import Invalid

from .entries import MAX_FILE_BYTES, MAX_FILE_LINES, MAX_LINE_CHARS, TOO_LONG

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_ARCHIVES = (b"PK\x03\x04", b"BZh9", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"SQLite format 3")
_UNDECODED = re.compile("[\udc80-\udcff]")


class Line(NamedTuple):
    number: int
    text: str
    problem: str = ""


class _Bounded:
    def __init__(self, target: IO[bytes]) -> None:
        self._target, self._bytes, self._lines = target, 0, 0

    def write(self, data: bytes) -> None:
        self._bytes += len(data)
        self._lines += max(data.count(b"\n"), data.count(b"\r"))
        if self._bytes > MAX_FILE_BYTES or self._lines > MAX_FILE_LINES:
            raise Invalid(
                f"The file holds more than {MAX_FILE_BYTES >> 20} MiB or {MAX_FILE_LINES:,} lines. "
                "Split it."
            )
        self._target.write(data)


@contextmanager
def open_text(file: IO[bytes], encoding: str = "") -> Iterator[IO[str]]:
    """The whole file is checked first, so one that is too large or damaged stores nothing."""
    with TemporaryFile() as given, TemporaryFile() as unpacked:
        shutil.copyfileobj(file, _Bounded(given))
        data = given
        if _head(given).startswith(b"\x1f\x8b"):
            try:
                shutil.copyfileobj(gzip.GzipFile(fileobj=given, mode="rb"), _Bounded(unpacked))
            except (EOFError, gzip.BadGzipFile, zlib.error):
                raise Invalid("The gzip file is damaged or cut short.") from None
            data = unpacked
        name = _encoding(_head(data), encoding.strip())
        errors = "replace" if name.startswith(("utf-16", "utf-32")) else "surrogateescape"
        try:
            text = io.TextIOWrapper(data, name, errors)
        except LookupError:
            raise Invalid(f"{encoding[:40]!r} is not an encoding.", field="encoding") from None
        yield text


def _head(file: IO[bytes]) -> bytes:
    file.seek(0)
    head = file.read(512)
    file.seek(0)
    return head


def _encoding(head: bytes, given: str) -> str:
    for mark, name in _MARKS.items():
        if head.startswith(mark):
            return name
    if not head.startswith(_ARCHIVES) and len(head) >= 8:
        for name, zeros, letters in (("le", 1, 0), ("be", 0, 1)):
            if not any(head[zeros:8:2]) and all(head[letters:8:2]):
                return f"utf-16-{name}"
    if head.startswith(_ARCHIVES) or head.count(0) > len(head) / 10:
        raise Invalid("The file is not text. Use JSON Lines, logfmt, CSV or plain text, or gzip.")
    return given or "utf-8"


def lines_in(text: IO[str]) -> Iterator[Line]:
    number = 0
    while line := text.readline(MAX_LINE_CHARS + 1):
        number += 1
        if len(line) > MAX_LINE_CHARS and not line.endswith("\n"):
            while (rest := text.readline(MAX_LINE_CHARS)) and not rest.endswith("\n"):
                pass
            yield Line(number, line[:200], TOO_LONG)
            continue
        # Files that were joined have a byte order mark in the middle.
        line = line.removesuffix("\n").lstrip("\ufeff\x00").rstrip("\x1a\x00")
        undecoded = not line.isascii() and _UNDECODED.search(line)
        problem = "it is in another encoding: set one, such as cp1252" if undecoded else ""
        yield Line(number, line, problem)
