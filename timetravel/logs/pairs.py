"""`name=value` pairs: all of a logfmt line, or part of a message."""

import json
import re

from timetravel.access.masking import mask_urls

from .limits import MAX_FIELDS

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


def read_logfmt(line: str) -> dict[str, str] | None:
    """None unless the line starts with a pair, and is pairs and bare words throughout."""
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


def mask_text(text: str) -> str:
    """Hides the usual secrets, which are never stored. Configured rules apply when it is read."""
    return mask_urls(text)


def _unquote(value: str) -> str:
    if value.startswith('"'):
        try:
            return str(json.loads(value, strict=False))
        except ValueError:  # such as a Windows path with single backslashes
            return value[1:-1]
    if re.fullmatch(_SINGLE, value):
        return _ESCAPE.sub(lambda found: found[0].encode().decode("unicode_escape"), value[1:-1])
    return found[1] if (found := _UUID.fullmatch(value)) else value
