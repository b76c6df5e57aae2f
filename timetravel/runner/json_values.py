"""Turning a server's JSON back into the values that a graph declares.

The Agent Server gives an object's constructor arguments, such as [2030, 1, 31] for a date, and
Aegra gives pydantic's JSON. What could have been either of two values is refused.
"""

import collections
import collections.abc as abc
import dataclasses
import datetime as dt
import typing
from contextlib import suppress
from enum import Enum
from typing import Annotated, Any, Literal, get_args, get_origin

from langchain_core.messages import BaseMessage
from pydantic import BaseModel, RootModel
from typing_extensions import NotRequired, ReadOnly, Required, is_typeddict

from timetravel.formats.values import MASK

from .fields import adapter_for, type_hints, union_members
from .values import Misfit, explain

_SCALARS: dict[Any, tuple[type, ...]] = {
    str: (str,),
    bool: (bool,),
    int: (int,),
    float: (int, float),
    type(None): (),
}
# A checkpoint keeps a tuple as a list, so a run that resumes gets a list in any case.
_COLLECTIONS: dict[Any, Any] = dict.fromkeys((list, tuple, abc.Sequence, abc.Iterable), list)
_COLLECTIONS |= {abc.MutableSequence: list, abc.Collection: list, abc.Set: set}
_COLLECTIONS |= {kind: kind for kind in (set, frozenset, collections.deque)}
_MAPPINGS = (dict, abc.Mapping, abc.MutableMapping, collections.defaultdict)
_FROM_ARGUMENTS = (dt.date, dt.timedelta)


class Unknowable(Misfit):
    """The JSON fits, but does not tell which value it was made from."""


class Restorer:
    """Restores values, and notes in `untyped` each place that only its JSON speaks for."""

    def __init__(self, strict: bool = False) -> None:
        self.untyped: list[str] = []
        # A state need not keep to its types. Only among a union's members is that a misfit.
        self._strict = strict

    def value(self, declared: Any, data: Any, path: str) -> Any:
        """Raises Misfit, with the path and the reason."""
        declared = _unwrapped(declared)
        kind, members = get_origin(declared) or declared, union_members(declared)
        if data is None:
            if declared is float and not self._strict:
                raise Unknowable(f"{path} is null, which is also how JSON has NaN and infinity")
            return None
        if isinstance(data, BaseMessage):
            return data.model_dump() if kind in _MAPPINGS or is_typeddict(kind) else data
        if len(members) > 1:
            return self._one_of(members, data, path)
        if kind is Literal:
            for option in get_args(declared):
                if (option.value if isinstance(option, Enum) else option) == data:
                    return option
            return self._undeclared(data, path)
        if kind in (Any, object) or not isinstance(kind, type):
            return self._as_it_is(data, path)
        if kind in _SCALARS:
            return data if type(data) in _SCALARS[kind] else self._undeclared(data, path)
        if kind in _COLLECTIONS:
            return self._items(kind, get_args(declared), data, path)
        if kind in _MAPPINGS:
            return self._mapping(get_args(declared) or (Any, Any), data, path)
        if issubclass(kind, BaseMessage):
            return self._undeclared(data, path)  # a message's shorthand, as the input gave it
        if issubclass(kind, RootModel):
            root = self.value(kind.model_fields["root"].annotation, data, path)
            return _validated(kind, root, path)
        if (fields := _fields_of(kind)) is not None:
            return self._record(kind, fields, data, path)
        return self._object(kind, data, path)

    def _as_it_is(self, data: Any, path: str) -> Any:
        if _may_stand_for_more(data):
            self.untyped.append(path)
        return data

    def _undeclared(self, data: Any, path: str) -> Any:
        if self._strict:
            raise Misfit(f"{path} is not of its declared type")
        return self._as_it_is(data, path)

    def _one_of(self, members: list[Any], data: Any, path: str) -> Any:
        fitting = {}
        for member in members:
            trial = Restorer(strict=True)
            try:
                found = trial.value(member, data, path)
            except Unknowable:
                raise
            except Misfit:
                continue
            fitting[repr(found)] = found, trial.untyped
        if len(fitting) > 1:
            kinds = " or ".join(sorted({type(found).__name__ for found, _ in fitting.values()}))
            raise Unknowable(f"{path} may have been any of its types ({kinds})")
        for found, untyped in fitting.values():
            self.untyped += untyped
            return found
        given = [member for member in members if member is not type(None)]
        return self.value(given[0], data, path) if len(given) == 1 else self._undeclared(data, path)

    def _items(self, kind: Any, declared: tuple[Any, ...], data: Any, path: str) -> Any:
        if not isinstance(data, list):
            return self._undeclared(data, path)
        each = kind is tuple and Ellipsis not in declared and len(declared) == len(data)
        types = declared if each else (declared or (Any,))[:1] * len(data)
        pairs = enumerate(zip(types, data, strict=True))
        items = [self.value(one, item, f"{path}[{at}]") for at, (one, item) in pairs]
        try:
            return _COLLECTIONS[kind](items)
        except TypeError:
            raise Unknowable(f"{path} is a set whose members JSON does not keep") from None

    def _mapping(self, declared: tuple[Any, ...], data: Any, path: str) -> Any:
        if not isinstance(data, dict):
            return self._undeclared(data, path)
        keys, values = declared

        def key(name: Any) -> Any:
            as_text = _unwrapped(keys) in (str, Any) or str in union_members(keys)
            return name if as_text else _validated(keys, name, f"a key of {path}")

        return {key(name): self.value(values, v, f"{path}.{name}") for name, v in data.items()}

    def _record(self, kind: Any, fields: dict[str, Any], data: Any, path: str) -> Any:
        if issubclass(kind, tuple) and isinstance(data, list):
            data = dict(zip(fields, data, strict=False))
        if not isinstance(data, dict):
            return self._undeclared(data, path)
        extra = data.keys() - fields.keys() - getattr(kind, "model_computed_fields", {}).keys()
        is_open = is_typeddict(kind) or getattr(kind, "model_config", {}).get("extra") == "allow"
        if extra and (self._strict or not is_open):
            raise Misfit(f"{path} has {min(extra)!r}, which a {kind.__name__} has not")
        kept = {name: item for name, item in data.items() if name in fields or name in extra}
        parts = {k: self.value(fields.get(k, Any), v, f"{path}.{k}") for k, v in kept.items()}
        if is_typeddict(kind):
            return parts
        try:
            return kind(**parts)  # as LangGraph's serializer does
        except (ValueError, TypeError) as error:
            raise Misfit(f"{path} is no valid {kind.__name__}: {explain(error)}") from None

    def _object(self, kind: type, data: Any, path: str) -> Any:
        if issubclass(kind, bytes | bytearray):
            raise Unknowable(
                f"{path} holds bytes, which a server gives either as text or in base64"
            )
        if data == MASK and hasattr(kind, "get_secret_value"):
            raise Unknowable(f"{path} is a secret, which the server does not give")
        if kind in _FROM_ARGUMENTS and isinstance(data, list):
            with suppress(TypeError, ValueError, OverflowError):
                return kind(*data)
        if kind is dt.time and isinstance(data, dict) and not data.get("tzinfo"):
            with suppress(TypeError, ValueError):
                return dt.time(**data)
        if not issubclass(kind, Enum) and (isinstance(data, int | float) or data == ""):
            return self._undeclared(data, path)  # no such object is written as a number
        return _validated(kind, data, path)


def _validated(kind: Any, data: Any, path: str) -> Any:
    with suppress(ValueError, TypeError):
        if adapter := adapter_for(kind):
            return adapter.validate_python(data)
    raise Misfit(f"{path} cannot be made a {getattr(kind, '__name__', kind)} again")


def _unwrapped(declared: Any) -> Any:
    while True:
        if get_origin(declared) in (Annotated, Required, NotRequired, ReadOnly):
            declared = get_args(declared)[0]
        elif isinstance(declared, typing.NewType):
            declared = declared.__supertype__
        elif type(declared).__name__ == "TypeAliasType":
            declared = declared.__value__
        else:
            return declared


def _fields_of(kind: type) -> dict[str, Any] | None:
    """The fields of a model, a dataclass, a named tuple or a TypedDict, with their types."""
    if issubclass(kind, BaseModel):
        return {name: field.annotation for name, field in kind.model_fields.items()}
    if dataclasses.is_dataclass(kind):
        names = [field.name for field in dataclasses.fields(kind)]
    elif is_typeddict(kind) or hasattr(kind, "_fields"):
        names = list(getattr(kind, "_fields", None) or kind.__annotations__)
    else:
        return None
    hints = type_hints(kind)
    return {name: hints.get(name, Any) for name in names}


def _may_stand_for_more(data: Any) -> bool:
    """Whether JSON could have made this of another type: a date, a set or a model, say."""
    if isinstance(data, list) and all(isinstance(item, BaseMessage) for item in data):
        return False
    return isinstance(data, str | list | dict) and bool(data)
