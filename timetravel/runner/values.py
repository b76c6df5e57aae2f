"""Turning an edit, which arrives as plain JSON, into the objects to store.

The edit is walked beside the value that it replaces. What was not changed keeps its object, and
what was changed takes the class of what it replaces. The result is what was typed, or is refused.
"""

import ast
import base64
import dataclasses
import datetime as dt
import inspect
import re
import sys
import uuid
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from decimal import Decimal
from enum import Enum
from functools import cache
from types import ModuleType
from typing import Any

import ormsgpack
from langchain_core.messages import BaseMessage, messages_from_dict
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from pydantic import BaseModel, RootModel, TypeAdapter, ValidationError

from timetravel.errors import Invalid
from timetravel.formats.cipher import decrypt
from timetravel.formats.decoder import decode
from timetravel.formats.rows import Encoded
from timetravel.formats.values import MASK, Typed, plain

from .compat import allows_class
from .fields import StateChannel, adapter_for, validate_by_name

_SERDE = JsonPlusSerializer(pickle_fallback=True)  # only ever dumps
_COLLECTIONS = (list, tuple, deque, set, frozenset)
_MISFITS = (ValueError, TypeError, ArithmeticError, StopIteration)
_ROLES = {"user": "human", "assistant": "ai"}


class Misfit(ValueError):
    """The edit cannot be stored as it was typed."""


def coerce(name: str, data: Any, old: Any, field: StateChannel) -> Any:
    """The value to store for a field that held `old` and is edited to `data`. Raises Misfit."""
    if old is not None and equal(data, shown(old)):
        return old
    if _holds_messages(old, field):
        return _messages(name, data, old or [])
    value = merge(data, old, name, certain=old is not None)
    if adapter := adapter_for(field.type):
        try:
            value = validate_by_name(adapter, value)
        except ValidationError as error:
            raise Misfit(f"{name} is not valid: {explain(error)}") from None
    return _exact(name, data, value)


def merge(data: Any, old: Any, path: str, *, certain: bool = True) -> Any:
    """The edit in the classes of `old`.

    Unless `certain`, `old` is only a neighbour: it lends its types, but never a secret.
    """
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
        if parts is not None or not isinstance(old, _COLLECTIONS):
            return _merge_items(data, [], path, certain=False)
        items = _merge_items(data, list(old), path, certain)
        try:
            return type(old)(items)
        except TypeError:
            raise Misfit(f"{path} is a {type(old).__name__}, which cannot hold these") from None
    if data is None or parts is not None or isinstance(old, _COLLECTIONS):
        return data
    return _scalar(data, old, path, certain)


def shown(value: Any) -> Any:
    """The plain form that a reviewer sees once the value is stored."""
    return plain(decode(Encoded(*_SERDE.dumps_typed(value))))


def equal(one: Any, other: Any) -> bool:
    """Whether two plain forms are equal. A browser sends 1.0 back as 1, but True is not 1."""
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
        names = _stored_names(type(value))
        return {names.get(name, name): part for name, part in value}
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return dict(value._asdict())
    if isinstance(value, Mapping):
        return dict(zip(shown(dict.fromkeys(value)), value.values(), strict=True))
    return None


def require_fitted(value: Any) -> None:
    """Raise Misfit if any part of a merged value did not make its class."""
    if isinstance(value, _Unfitted):
        raise Misfit(value.reason)
    if isinstance(value, dict | BaseModel):
        value = list(dict(value).values())
    elif dataclasses.is_dataclass(value):
        value = list((members(value) or {}).values())
    for part in value if isinstance(value, _COLLECTIONS) else ():
        require_fitted(part)


def explain(error: Exception) -> str:
    """An error in one line, without the input that pydantic would quote."""
    if not isinstance(error, ValidationError):
        return str(error).partition("\n")[0]
    first = error.errors()[0]
    place = ".".join(map(str, first["loc"]))
    return f"{place}: {first['msg']}" if place else first["msg"]


def _stored_names(model: type[BaseModel]) -> dict[str, str]:
    """The alias under which each field is stored, and so shown, if the model is saved by alias."""
    if not model.model_config.get("serialize_by_alias"):
        return {}
    aliases = {name: field.serialization_alias for name, field in model.model_fields.items()}
    aliases |= {name: field.alias for name, field in model.model_computed_fields.items()}
    return {name: alias for name, alias in aliases.items() if alias}


def _convert(data: Any, like: Any) -> Any:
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
        return type(like).fromisoformat(re.sub("Z$", "+00:00", data))  # Python 3.10 reads no "Z"
    if isinstance(like, dt.timedelta):
        return TypeAdapter(dt.timedelta).validate_python(data)
    if hasattr(like, "get_secret_value") and isinstance(like.get_secret_value(), bytes):
        return type(like)(data.encode())
    return type(like)(data)


def _difference(data: Any, value: Any, path: str) -> str:
    """How a value fails to be what was typed, or an empty string. It may add defaults."""
    form = shown(value)
    if data == MASK or equal(data, form):
        return ""
    if isinstance(value, RootModel):
        return _difference(data, value.root, path)
    if isinstance(data, dict) and (parts := members(value)) is not None:
        for key, item in data.items():
            if key not in form:
                return f"{path}.{key} would be dropped"
            if found := _difference(item, parts.get(key, form[key]), f"{path}.{key}"):
                return found
        return ""
    if isinstance(data, list) and isinstance(value, _COLLECTIONS):
        if len(data) != len(value):
            return f"{path} would have {len(value)} items, not {len(data)}"
        if isinstance(value, set | frozenset):
            lost = [item for item in data if all(_difference(item, v, path) for v in value)]
            return f"{path} would not hold {lost[0]!r}" if lost else ""
        pairs = enumerate(zip(data, value, strict=True))
        return next(filter(None, (_difference(a, b, f"{path}[{i}]") for i, (a, b) in pairs)), "")
    if type(value) not in (str, int, float, bool, type(None)):
        with suppress(*_MISFITS):
            if _convert(data, value) == value:
                return ""
    return f"{path} would be stored as {form!r}"[:200]


class _Unfitted(dict[str, Any]):
    """Fields that do not make the class they replace. The declared type may know another."""

    reason = ""


def _rewrap(root: Any, old: RootModel[Any], path: str, certain: bool) -> Any:
    try:
        return validate_by_name(type(old), root)
    except ValidationError as error:
        if certain and root is not None:
            raise Misfit(f"{path} is not a valid {type(old).__name__}: {explain(error)}") from None
        return root


def _scalar(data: Any, old: Any, path: str, certain: bool) -> Any:
    if type(old) is float and type(data) is int and float(data) == data:
        return float(data)
    if type(old) in (str, int, float, bool, type(None)):
        return data
    with suppress(*_MISFITS):
        return _convert(data, old)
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
        unfitted = _Unfitted(merged)
        unfitted.reason = f"{path} is not a valid {type(old).__name__}: {explain(error)}"
        return unfitted


def _record(fields: dict[str, Any], old: Any) -> Any:
    cls = type(old)
    if isinstance(old, BaseModel):
        names = {alias: name for name, alias in _stored_names(cls).items()}
        given = {names.get(key, key): value for key, value in fields.items()}
        given = {name: v for name, v in given.items() if name not in cls.model_computed_fields}
        unknown = given.keys() - cls.model_fields.keys()
        if unknown and cls.model_config.get("extra") != "allow":
            raise ValueError(f"it has no field {min(unknown)!r}")
        return validate_by_name(cls, given)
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


def _exact(path: str, data: Any, value: Any) -> Any:
    require_fitted(value)
    if found := _difference(data, value, path):
        raise Misfit(found)
    return value


def _holds_messages(old: Any, field: StateChannel) -> bool:
    if isinstance(old, list) and old:
        return all(isinstance(item, BaseMessage) for item in old)
    return field.messages


def _messages(name: str, data: Any, old: list[BaseMessage]) -> list[BaseMessage]:
    if not isinstance(data, list) or not all(isinstance(item, dict) for item in data):
        raise Misfit(f"{name} must be a list of messages, each with a type and content")
    messages = [_message(f"{name}[{index}]", item, old) for index, item in enumerate(data)]
    ids = [message.id for message in messages if message.id]
    if len(set(ids)) != len(ids):
        raise Misfit(f"{name} has two messages with the same id")
    return messages


def _message(path: str, data: dict[str, Any], old: list[BaseMessage]) -> BaseMessage:
    earlier = next((message for message in old if message.id == data.get("id")), None)
    if not data.get("id"):
        if unchanged := [message for message in old if equal(data, shown(message))]:
            return unchanged[0]
        earlier, data = None, {**data, "id": str(uuid.uuid4())}
    if "type" not in data and isinstance(role := data.get("role"), str):
        data = {key: item for key, item in data.items() if key != "role"}
        data["type"] = _ROLES.get(role, role)
    if earlier and data.get("type", earlier.type) == earlier.type:
        message: BaseMessage = _exact(path, data, merge(data, earlier, path))
        return message
    if data.get("type") in (None, "remove"):
        raise Misfit(f"{path} needs a type: human, ai, system or tool. To delete it, leave it out")
    fields = merge(data, None, path, certain=False)
    try:
        (message,) = messages_from_dict([{"type": data["type"], "data": fields}])
    except (ValueError, KeyError, TypeError) as error:
        raise Misfit(f"{path} is not a valid message: {explain(error)}") from None
    _exact(path, data, message)
    return message


# Stored objects that do not load as their class.
#
# LangGraph stores a class as its module and bare name. A nested, local, generic or generated class
# cannot be found by those, so the application itself reads such a value as plain data, and so may
# we. A class that is missing only here is another matter: its data would be saved bare for good.

_GENERATORS = ("create_model", "make_dataclass")


def require_classes(stored: Encoded, serde: SerializerProtocol) -> None:
    """Raise if a stored object would lose a class that the application does have."""
    for lost in lost_objects(stored, serde):
        if not _lost_to_the_application(lost, serde):
            raise Invalid(
                f"The thread holds a {lost.label}, which does not load with its type here: make "
                "the class importable under that name, and allowed by the serializer."
            )


def lost_objects(stored: Encoded, serde: SerializerProtocol) -> list[Typed]:
    """The objects that would lose their class if the value were loaded and saved again."""
    before = dict(_objects(decode(stored)))
    if not before:
        return []
    after = dict(_objects(decode(Encoded(*serde.dumps_typed(serde.loads_typed(stored))))))
    # Only names are compared, since a class may have moved and left an alias behind.
    return [old for at, old in before.items() if at not in after or after[at].name != old.name]


def verbatim(stored: Encoded) -> Any:
    """A msgpack value with its objects left packed, so that saving it gives the same bytes."""
    clear = decrypt(stored)
    if not isinstance(clear, Encoded) or clear.codec != "msgpack":
        return None
    return _unpack(clear.data)


def verbatim_question(stored: Encoded, position: int) -> Any:
    """The value that one `interrupt()` of a stored write was given, with its objects packed."""
    clear = decrypt(stored)
    assert isinstance(clear, Encoded)
    asked = ormsgpack.unpackb(clear.data, ext_hook=lambda code, data: _unpack(data))
    _, _, fields = asked[position]
    return fields["value"]


def _objects(value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Typed]]:
    if isinstance(value, Typed):
        yield path, value
        yield from _objects(value.value, (*path, ""))
    elif isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _objects(item, (*path, repr(key)))


def _lost_to_the_application(lost: Typed, serde: SerializerProtocol) -> bool:
    """Whether the application cannot load it either. Nothing is imported to find out."""
    module = sys.modules.get(lost.module)
    if module is None:
        return False
    if _is_out_of_reach(module, lost.name):
        return True
    found = getattr(module, lost.name, None)
    # Such as a RootModel of a list, which LangGraph cannot construct from what it stored.
    return (
        found is not None
        and allows_class(serde, lost.module, lost.name)
        and _has_shape(found, lost)
    )


@cache
def _is_out_of_reach(module: ModuleType, name: str) -> bool:
    """Whether the module makes a class of this name that is not one of its attributes."""
    if not hasattr(module, name):
        if module.__name__ == "types":  # where `make_dataclass` puts its classes
            return True
        generic, bracket, _ = name.partition("[")
        if bracket:
            return hasattr(module, generic) or _is_out_of_reach(module, generic)
    try:
        tree = ast.parse(inspect.getsource(module))
    except (OSError, TypeError, SyntaxError):
        return False
    scopes = (ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)
    return any(
        isinstance(inner, ast.ClassDef) and inner.name == name and inner is not scope
        for scope in ast.walk(tree)
        if isinstance(scope, scopes)
        for inner in ast.walk(scope)
    ) or (not hasattr(module, name) and any(_generates(node, name) for node in ast.walk(tree)))


def _generates(node: ast.AST, name: str) -> bool:
    """Whether this is a call such as `Enum("Stage", ...)` or `create_model(title, ...)`."""
    if not (isinstance(node, ast.Call) and node.args):
        return False
    if isinstance(first := node.args[0], ast.Constant):
        return first.value == name and bool(node.args[1:] or node.keywords)
    return ast.unparse(node.func).endswith(_GENERATORS)


def _has_shape(found: Any, lost: Typed) -> bool:
    """Whether the class fits the value. If not, the application may have another version of it."""
    if isinstance(found, type) and issubclass(found, Enum):
        return any(equal(shown(member), plain(lost)) for member in found)
    if dataclasses.is_dataclass(found):
        return {field.name for field in dataclasses.fields(found)} == set(lost.value)
    return not hasattr(found, "_fields") or set(found._fields) == set(lost.value)


def _unpack(data: bytes) -> Any:
    return ormsgpack.unpackb(data, ext_hook=ormsgpack.Ext, option=ormsgpack.OPT_NON_STR_KEYS)
