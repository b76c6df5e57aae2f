"""From a file's bytes to numbered lines of text: gzip, size limits and decoding."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from tempfile import TemporaryFile
from typing import IO, NamedTuple

import webencodings

from timetravel.errors import Invalid

from .entries import MAX_FILE_BYTES, MAX_FILE_LINES, MAX_LINE_CHARS, TOO_LONG

_NOT_TEXT = "not text in this encoding: set another, such as --encoding cp1252 or utf-16le"
_UNDECODED = re.compile("[\udc80-\udcff]")


class Line(NamedTuple):
    number: int
    text: str
    problem: str = ""


@contextmanager
def open_text(file: IO[bytes], encoding: str = "") -> Iterator[IO[str]]:
    """A decoded copy of the file, which can be read twice. A byte order mark overrides `encoding`.

    The whole file is copied first, so one that is too large or damaged stores nothing.
    """
    name = encoding.strip() or "utf-8"
    try:
        "a".encode(name)  # unlike `lookup`, this refuses codecs that are not for text
    except (LookupError, ValueError):
        raise Invalid(f"{encoding[:40]!r} is not an encoding.", field="encoding") from None
    codec = webencodings.Encoding(name, codecs.lookup(name))
    with TemporaryFile() as given, TemporaryFile() as decoded:
        given.writelines(_chunks(file))
        given.seek(0)
        data = gzip.GzipFile(fileobj=given, mode="rb") if given.read(2) == b"\x1f\x8b" else given
        given.seek(0)
        try:
            parts, _ = webencodings.iter_decode(_chunks(data), codec, "surrogateescape")
            decoded.writelines(part.encode(errors="surrogatepass") for part in parts)
        except (EOFError, gzip.BadGzipFile, zlib.error):
            raise Invalid("The gzip file is damaged or cut short.") from None
        except UnicodeError:
            raise Invalid(f"The file is {_NOT_TEXT}.", field="encoding") from None
        text = io.TextIOWrapper(decoded, "utf-8", "surrogatepass")
        text.seek(0)
        if _is_binary(text.read(512)):
            raise Invalid(f"The file is {_NOT_TEXT}.", field="encoding")
        text.seek(0)
        yield text


def lines_in(text: IO[str]) -> Iterator[Line]:
    """Each line without its ending. One that is too long or did not decode has a `problem`."""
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
        undecoded = _is_binary(line) or (not line.isascii() and _UNDECODED.search(line))
        yield Line(number, line, f"it is {_NOT_TEXT}" if undecoded else "")


def require_decoded(text: str) -> None:
    if _UNDECODED.search(text):
        raise Invalid(f"The file is {_NOT_TEXT}.", field="encoding")


def _is_binary(text: str) -> bool:
    """Whether it is full of NUL, as UTF-16 is when it is decoded as anything else."""
    return text.count("\x00") > len(text) / 10


def _chunks(file: IO[bytes] | gzip.GzipFile) -> Iterator[bytes]:
    """The file's bytes. Raises `Invalid` once they pass the limits."""
    size = lines = 0
    while chunk := file.read(2**16):
        size += len(chunk)
        lines += max(chunk.count(b"\n"), chunk.count(b"\r"))
        if size > MAX_FILE_BYTES or lines > MAX_FILE_LINES:
            raise Invalid(
                f"The file holds more than {MAX_FILE_BYTES >> 20} MiB or {MAX_FILE_LINES:,} lines. "
                "Split it."
            )
        yield chunk
