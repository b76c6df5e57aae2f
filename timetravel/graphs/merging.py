"""Turning an edit back into objects, by walking it beside the value that it replaces.

What was not changed keeps its object. What was changed takes the class of what it replaces.
"""

import dataclasses
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from pydantic import BaseModel, RootModel, ValidationError

from timetravel.formats.values import MASK

from .forms import COLLECTIONS, MISFITS, convert, equal, has_mask, members, shown, stored_names


class Misfit(ValueError):
    """The edit cannot be stored as it was typed."""


class Unfitted(dict[str, Any]):
    """Fields that do not make the class they replace. The declared type may know another."""

    reason = ""


def merge(data: Any, old: Any, path: str, *, certain: bool = True) -> Any:
    """Unless `certain`, `old` is only a neighbour: it lends its types, but never a secret."""
    if data == MASK:
        if not certain:
            raise Misfit(f"{path} is masked, and its real value cannot be told: type it in full")
        return old
    if certain and equal(data, shown(old)):
        return old
    if isinstance(old, RootModel):
        return _rewrap(merge(data, old.root, path, certain=certain), old, path, certain)
    parts = members(old)
    if isinstance(data, dict):
        known = parts or {}
        merged = {
            key: merge(item, known.get(key), f"{path}.{key}", certain=certain and key in known)
            for key, item in data.items()
        }
        return merged if parts is None else _rebuild(merged, old, parts, path, certain)
    if isinstance(data, list):
        if parts is not None or not isinstance(old, COLLECTIONS):
            return _merge_items(data, [], path, certain=False)
        items = _merge_items(data, list(old), path, certain)
        try:
            return type(old)(items)
        except TypeError:
            raise Misfit(f"{path} is a {type(old).__name__}, which cannot hold these") from None
    if data is None or parts is not None or isinstance(old, COLLECTIONS):
        return data
    return _scalar(data, old, path, certain)


def _rewrap(root: Any, old: RootModel[Any], path: str, certain: bool) -> Any:
    try:
        return type(old).model_validate(root, by_name=True)
    except ValidationError as error:
        if certain and root is not None:
            raise Misfit(f"{path} is not a valid {type(old).__name__}: {explain(error)}") from None
        return root


def _scalar(data: Any, old: Any, path: str, certain: bool) -> Any:
    if type(old) is float and type(data) is int and float(data) == data:
        return float(data)
    if type(old) in (str, int, float, bool, type(None)):
        return data
    with suppress(*MISFITS):
        return convert(data, old)
    if certain:
        raise Misfit(f"{path} is a {type(old).__name__}, and the new value is not a valid one")
    return data


def _rebuild(
    merged: dict[str, Any], old: Any, parts: dict[str, Any], path: str, certain: bool
) -> Any:
    if isinstance(old, Mapping):
        keys = dict(zip(parts, old, strict=True))
        numbered = bool(old) and all(type(key) is int for key in old)
        return {
            keys.get(name, _number(name) if numbered else name): item
            for name, item in merged.items()
        }
    try:
        return _record(merged, old)
    except (ValueError, TypeError) as error:
        if not certain:
            return merged
        unfitted = Unfitted(merged)
        unfitted.reason = f"{path} is not a valid {type(old).__name__}: {explain(error)}"
        return unfitted


def _record(fields: dict[str, Any], old: Any) -> Any:
    cls = type(old)
    if isinstance(old, BaseModel):
        names = {alias: name for name, alias in stored_names(cls).items()}
        given = {names.get(key, key): value for key, value in fields.items()}
        given = {name: v for name, v in given.items() if name not in cls.model_computed_fields}
        unknown = given.keys() - cls.model_fields.keys()
        if unknown and cls.model_config.get("extra") != "allow":
            raise ValueError(f"it has no field {min(unknown)!r}")
        return cls.model_validate(given, by_name=True)
    if dataclasses.is_dataclass(old):
        derived = {field.name for field in dataclasses.fields(old) if not field.init}
        return cls(**{name: value for name, value in fields.items() if name not in derived})
    return cls(**fields)


def _number(name: str) -> int | str:
    return int(name) if name.removeprefix("-").isdecimal() and str(int(name)) == name else name


def _merge_items(data: list[Any], old: list[Any], path: str, certain: bool) -> list[Any]:
    forms = [shown(item) for item in old]
    origins = _origins(data, forms) if certain else {}
    items = []
    for index, item in enumerate(data):
        if index in origins:
            items.append(merge(item, old[origins[index]], f"{path}[{index}]"))
        else:
            neighbour = old[min(index, len(old) - 1)] if old else None
            items.append(merge(item, neighbour, f"{path}[{index}]", certain=False))
    return items


def _origins(data: list[Any], forms: list[Any]) -> dict[int, int]:
    """The old position of each new item, where that is beyond doubt."""
    origins: dict[int, int] = {}
    free = dict(enumerate(forms))
    for matches in (equal, _same_id):
        for index, item in enumerate(data):
            if index in origins:
                continue
            nearest = [index] if index in free else []
            found = next((at for at in (*nearest, *free) if matches(item, free[at])), None)
            if found is not None:
                origins[index] = found
                del free[found]
    if len(data) == len(forms) and all(new == old for new, old in origins.items()):
        return {index: index for index in range(len(data))}
    # Masked items look alike, so which of them was removed cannot be told.
    removed = [form for form in free.values() if has_mask(form)]
    return {new: old for new, old in origins.items() if forms[old] not in removed}


def _same_id(one: Any, other: Any) -> bool:
    both = isinstance(one, dict) and isinstance(other, dict)
    return both and one.get("id") not in (None, MASK) and one["id"] == other.get("id")


def require_fitted(value: Any) -> None:
    if isinstance(value, Unfitted):
        raise Misfit(value.reason)
    if isinstance(value, dict | BaseModel):
        value = list(dict(value).values())
    elif dataclasses.is_dataclass(value):
        value = list((members(value) or {}).values())
    for part in value if isinstance(value, COLLECTIONS) else ():
        require_fitted(part)


def explain(error: Exception) -> str:
    """One line, without the input that pydantic would quote."""
    if not isinstance(error, ValidationError):
        return str(error).partition("\n")[0]
    first = error.errors()[0]
    place = ".".join(map(str, first["loc"]))
    return f"{place}: {first['msg']}" if place else first["msg"]
