"""Reading TOML tables into dataclasses, with errors that name the setting at fault.

A number must be positive, unless its default is 0, which stands for "off". A dataclass checks
anything more in `__post_init__`, by raising `Invalid` with a message that starts with the setting.
"""

from dataclasses import MISSING, fields, is_dataclass
from difflib import get_close_matches
from typing import Any, TypeVar, get_args, get_origin

from timetravel.errors import Invalid

Section = TypeVar("Section")
_WORDS = {str: "text", bool: "true or false"}


def read_section(kind: type[Section], data: Any, place: str = "") -> Section:
    assert is_dataclass(kind)
    declared, prefix = {item.name: item for item in fields(kind)}, f"{place}." if place else ""
    values = {}
    for name, value in _table(data, place).items():
        if name not in declared:
            close = get_close_matches(name, declared, n=1)
            hint = f"Did you mean {close[0]}?" if close else f"Known: {', '.join(declared)}."
            raise Invalid(f"{prefix}{name} is not a setting. {hint}")
        may_be_off = declared[name].default == 0
        values[name] = _value(declared[name].type, value, prefix + name, may_be_off)
    for name, item in declared.items():
        if name not in values and item.default is MISSING and item.default_factory is MISSING:
            raise Invalid(f"{prefix}{name} is missing.")
    try:
        return kind(**values)
    except Invalid as error:
        raise Invalid(f"{prefix}{error}") from None


def _table(data: Any, place: str) -> dict[str, Any]:
    if not isinstance(data, dict):
        raise Invalid(f"{place} must be a table.")
    return data


def _value(kind: Any, value: Any, place: str, may_be_off: bool = False) -> Any:
    origin, parts = get_origin(kind), get_args(kind)
    if isinstance(kind, type) and is_dataclass(kind):
        return read_section(kind, value, place)
    if origin is dict:
        found = _table(value, place).items()
        return {name: _value(parts[1], item, f"{place}.{name}") for name, item in found}
    if origin is list:
        names = parts[0] is str
        if not isinstance(value, list) or (names and not all(isinstance(i, str) for i in value)):
            raise Invalid(f"{place} must be a list{' of names' * names}.")
        return [_value(parts[0], item, f"{place}[{at}]") for at, item in enumerate(value, 1)]
    if kind in (int, float):
        if type(value) not in (int, kind) or not (0 < value < 10**9 or (may_be_off and not value)):
            whole = " whole" * (kind is int and isinstance(value, float))
            raise Invalid(f"{place} must be a positive{whole} number, without quotes.")
    elif kind in _WORDS and not isinstance(value, kind):
        raise Invalid(f"{place} must be {_WORDS[kind]}.")
    return value
