"""Comparing live objects with the plain JSON in which edits arrive."""

import base64
import dataclasses
import datetime as dt
from collections import deque
from collections.abc import Mapping
from decimal import Decimal
from enum import Enum
from typing import Any

from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from pydantic import BaseModel, RootModel, TypeAdapter

from timetravel.formats.decoding import decode
from timetravel.formats.rows import Encoded
from timetravel.formats.values import MASK, plain

_SERDE = JsonPlusSerializer(pickle_fallback=True)  # only ever dumps
COLLECTIONS = (list, tuple, deque, set, frozenset)


def shown(value: Any) -> Any:
    """The plain form that a reviewer sees once the value is stored."""
    return plain(decode(Encoded(*_SERDE.dumps_typed(value))))


def equal(one: Any, other: Any) -> bool:
    """Of plain forms. A browser sends 1.0 back as 1, so those are equal; True is not 1."""
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(equal(one[key], other[key]) for key in one)
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(equal, one, other))
    return isinstance(one, bool) == isinstance(other, bool) and bool(one == other)


def has_mask(data: Any) -> bool:
    if isinstance(data, dict | list):
        return any(map(has_mask, data.values() if isinstance(data, dict) else data))
    return bool(data == MASK)


def members(value: Any) -> dict[str, Any] | None:
    """The parts of a mapping or a record by their plain names, or None for any other value."""
    if isinstance(value, RootModel):
        return members(value.root)
    if isinstance(value, BaseModel):
        names = stored_names(type(value))
        return {names.get(name, name): part for name, part in value}
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return dict(value._asdict())
    if isinstance(value, Mapping):
        return dict(zip(shown(dict.fromkeys(value)), value.values(), strict=True))
    return None


def stored_names(model: type[BaseModel]) -> dict[str, str]:
    """The alias under which each field is stored, and so shown, if the model is saved by alias."""
    if not model.model_config.get("serialize_by_alias"):
        return {}
    aliases = {name: field.serialization_alias for name, field in model.model_fields.items()}
    aliases |= {name: field.alias for name, field in model.model_computed_fields.items()}
    return {name: alias for name, alias in aliases.items() if alias}


def convert(data: Any, like: Any) -> Any:
    """A JSON scalar as an object of the class of `like`. Raises if it does not fit."""
    if isinstance(data, bool) and not isinstance(like, Enum):
        raise ValueError(data)
    if isinstance(like, Decimal):
        if not (number := Decimal(str(data))).is_finite():
            raise ValueError(data)
        return number
    if isinstance(like, Enum):
        return next(member for member in type(like) if equal(shown(member), data))
    if not isinstance(data, str):
        raise ValueError(data)
    if isinstance(like, bytes | bytearray):
        return type(like)(base64.b64decode(data, validate=True))
    if isinstance(like, dt.date | dt.time):
        return type(like).fromisoformat(data)
    if isinstance(like, dt.timedelta):
        return TypeAdapter(dt.timedelta).validate_python(data)
    if hasattr(like, "get_secret_value") and isinstance(like.get_secret_value(), bytes):
        return type(like)(data.encode())
    return type(like)(data)


MISFITS = (ValueError, TypeError, ArithmeticError, StopIteration)


def difference(data: Any, value: Any, path: str) -> str:
    """How a value fails to be what was typed, or an empty string. It may add defaults."""
    form = shown(value)
    if data == MASK or equal(data, form):
        return ""
    if isinstance(value, RootModel):
        return difference(data, value.root, path)
    if isinstance(data, dict) and (parts := members(value)) is not None:
        for key, item in data.items():
            if key not in form:
                return f"{path}.{key} would be dropped"
            if found := difference(item, parts.get(key, form[key]), f"{path}.{key}"):
                return found
        return ""
    if isinstance(data, list) and isinstance(value, COLLECTIONS):
        if len(data) != len(value):
            return f"{path} would have {len(value)} items, not {len(data)}"
        if isinstance(value, set | frozenset):
            lost = [item for item in data if all(difference(item, v, path) for v in value)]
            return f"{path} would not hold {lost[0]!r}" if lost else ""
        pairs = enumerate(zip(data, value, strict=True))
        return next(filter(None, (difference(a, b, f"{path}[{i}]") for i, (a, b) in pairs)), "")
    if type(value) not in (str, int, float, bool, type(None)):
        try:
            if convert(data, value) == value:
                return ""
        except MISFITS:
            pass
    return f"{path} would be stored as {form!r}"[:200]
