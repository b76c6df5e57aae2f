"""Decoded values, and their form as plain JSON.

A decoded value is made of None, booleans, numbers, text, bytes, lists, dicts and the two classes
here. Nothing in it is an instance of the application's classes.
"""

import base64
import json
import math
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

MASK = "**********"
_SECRET_TYPES = frozenset({"SecretStr", "SecretBytes", "Secret"})
# JavaScript rounds integers beyond this.
_MAX_SAFE_INTEGER = 2**53 - 1
_WORD = re.compile(r"\S+")

_Path = tuple[str | int, ...]


@dataclass(frozen=True, slots=True)
class Typed:
    """An object of a class that is named but never imported: a date, a message, a model."""

    module: str
    name: str
    value: Any

    @property
    def label(self) -> str:
        return f"{self.module}.{self.name}" if self.module else self.name

    @property
    def shown(self) -> Any:
        """The value, unless its type says that it is a secret."""
        return MASK if self.name in _SECRET_TYPES else self.value


@dataclass(frozen=True, slots=True)
class Unreadable:
    """Stands where a value could not be decoded. `sealed` means that a key would open it."""

    reason: str
    sealed: bool = False


def unwrap(value: Any) -> Any:
    return value.value if isinstance(value, Typed) else value


def plain(value: Any) -> Any:
    """The value as strict JSON data. `types_in` lists what this form leaves out."""
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, dict):
        return dict(zip(plain_keys(value), map(plain, value.values()), strict=True))
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    if isinstance(value, Typed):
        return plain(value.shown)
    if isinstance(value, float):
        return value if math.isfinite(value) else json.dumps(value)
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, Unreadable):
        return {"unreadable": value.reason}
    return str(value)


def plain_keys(mapping: dict[Any, Any]) -> list[str]:
    """The keys as distinct strings, in order: 1 and "1" do not collapse into one."""
    names = []
    taken = {key for key in mapping if isinstance(key, str)}
    clashes: Counter[str] = Counter()
    for key in mapping:
        name = key
        if not isinstance(key, str):
            name = plain(key)
            name = name if isinstance(name, str) else json.dumps(name)
            marked = f"{name} ({_key_type(key)})"
            while name in taken:
                clashes[marked] += 1
                name = marked if clashes[marked] == 1 else f"{marked} {clashes[marked]}"
            taken.add(name)
        names.append(name)
    return names


def _key_type(key: Any) -> str:
    return type_name(key) or type(key).__name__


def _has_text_keys(mapping: dict[Any, Any]) -> bool:
    return set(map(type, mapping)) <= {str}


def type_name(value: Any) -> str:
    """The type of a value that JSON has no word for, or an empty string."""
    if isinstance(value, Typed):
        return value.label
    if isinstance(value, bytes):
        return "bytes"
    if isinstance(value, Unreadable):
        return "unreadable"
    return "float" if isinstance(value, float) and not math.isfinite(value) else ""


def types_in(value: Any) -> Iterator[tuple[str, str]]:
    """The JSON Pointer and type of each part of a value that JSON does not carry faithfully."""
    for path, name in _types_in(value, ()):
        steps = (str(step).replace("~", "~0").replace("/", "~1") for step in path)
        yield "/".join(["", *steps]), name


def _types_in(value: Any, path: _Path) -> Iterator[tuple[_Path, str]]:
    if name := type_name(value):
        yield path, name
    elif isinstance(value, int) and abs(value) > _MAX_SAFE_INTEGER:
        yield path, "int"
    elif isinstance(value, dict) and not _has_text_keys(value):
        yield path, f"dict[{' | '.join(sorted(set(map(_key_type, value))))}]"
    while isinstance(value, Typed):
        value = value.shown
    if isinstance(value, dict):
        for key, item in zip(plain_keys(value), value.values(), strict=True):
            yield from _types_in(item, (*path, key))
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from _types_in(item, (*path, index))


def same(one: Any, other: Any) -> bool:
    """Equality that tells 1 from 1.0 and True, and holds NaN equal to itself."""
    if one is other:
        return True
    if type(one) is not type(other):
        return False
    if isinstance(one, dict):
        if not (_has_text_keys(one) and _has_text_keys(other)):
            one, other = ({ascii(key): item for key, item in m.items()} for m in (one, other))
        return one.keys() == other.keys() and all(map(same, one.values(), map(other.get, one)))
    if isinstance(one, list):
        return len(one) == len(other) and all(map(same, one, other))
    if isinstance(one, Typed):
        return one.label == other.label and same(one.value, other.value)
    return bool(one == other or (one != one and other != other))


def one_line(value: Any, width: int = 160) -> str:
    """A short rendering for lists and titles."""
    data = plain(value)
    text = data if isinstance(data, str) else json.dumps(data, ensure_ascii=False)
    text = " ".join(word[0] for word in islice(_WORD.finditer(text), width))
    return text if len(text) <= width else text[: width - 1] + "…"


def brings_nul(value: Any, known: Any) -> bool:
    """Whether a value has text with a NUL character that `known` does not have already."""
    return bool(set(_texts_with_nul(value)) - set(_texts_with_nul(known)))


def _texts_with_nul(value: Any) -> Iterator[str]:
    if isinstance(value, str) and "\0" in value:
        yield value
    elif isinstance(value, dict | list):
        for part in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from _texts_with_nul(part)
