"""Turning a stored constructor call into a readable `Typed`, without making the call."""

import datetime as dt
import math
import operator
import struct
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import accumulate, islice
from typing import Any

from .limits import MAX_ELEMENTS
from .values import Typed, one_line

_MESSAGE_TYPES = {
    "HumanMessage": "human",
    "AIMessage": "ai",
    "SystemMessage": "system",
    "ToolMessage": "tool",
    "FunctionMessage": "function",
    "ChatMessage": "chat",
    "RemoveMessage": "remove",
}
_STRUCT_CODES = {"b1": "?", "f2": "e", "f4": "f", "f8": "d"}
_STRUCT_CODES |= {"i1": "b", "i2": "h", "i4": "i", "i8": "q"}
_STRUCT_CODES |= {"u1": "B", "u2": "H", "u4": "I", "u8": "Q"}
_TIME_FIELDS = ("hour", "minute", "second", "microsecond", "tzinfo")
_MAX_DIMENSIONS = 32
# Sets can hold sets, so comparing whole members would read the innermost once for each level.
_COMPARED_PARTS = 64


def _time(value: dict[str, Any] | list[Any]) -> str:
    fields = value if isinstance(value, dict) else dict(zip(_TIME_FIELDS, value, strict=False))
    clock = dt.time(fields["hour"], *(fields.get(part, 0) for part in _TIME_FIELDS[1:4]))
    zone = fields.get("tzinfo")
    return clock.isoformat() + (f" {one_line(zone)}" if zone else "")


def _timedelta(value: list[int]) -> str:
    length = dt.timedelta(*value)
    # Python would print five minutes ago as "-1 day, 23:55:00".
    return f"-{-length}" if length.days < 0 else str(length)


def _timezone(value: list[Typed] | Typed) -> str:
    """The offset has been made readable already, as in "-3:30:00"."""
    offset = (value[0] if isinstance(value, list) else value).shown
    hours, minutes, seconds = map(float, offset.lstrip("-").split(":"))
    length = dt.timedelta(hours=hours, minutes=minutes, seconds=seconds)
    return str(dt.timezone(-length if offset.startswith("-") else length))


def _path(value: list[str]) -> str:
    return "/".join(part.rstrip("/") for part in value) or ("/" if value else ".")


def _set(value: list[Any]) -> list[Any]:
    """Sorted, because a set is stored in an order that differs between processes."""
    if all(type(item) in (int, float) for item in value):
        return sorted(value)
    return sorted(value, key=lambda item: list(islice(_parts(item), _COMPARED_PARTS)))


def _parts(value: Any) -> Iterator[tuple[str, str | bytes]]:
    """A value's containers and scalars from left to right, in a form that can be ordered."""
    kind = type(value).__name__
    if isinstance(value, Typed):
        yield kind, value.name
        yield from _parts(value.value)
    elif isinstance(value, list | dict):
        yield kind, str(len(value))
        for item in value.values() if isinstance(value, dict) else value:
            yield from _parts(item)
    else:
        yield kind, value if isinstance(value, str | bytes) else repr(value)


_READABLE: dict[str, Callable[[Any], Any]] = {
    "datetime.date": lambda value: dt.date(*value).isoformat(),
    "datetime.time": _time,
    "datetime.timedelta": _timedelta,
    "datetime.timezone": _timezone,
    "uuid.UUID": lambda value: str(uuid.UUID(value)),
    "pathlib.PosixPath": _path,
    "pathlib.Path": _path,
    "pathlib._local.PosixPath": _path,
    "builtins.set": _set,
    "builtins.frozenset": _set,
}


def construct(module: Any, name: Any, value: Any) -> Typed:
    """`value` is the constructor's single argument, its list of arguments or its fields."""
    if not (isinstance(module, str) and isinstance(name, str) and name):
        raise ValueError("a class is named by text")
    message_type = _MESSAGE_TYPES.get(name.removesuffix("Chunk"))
    if message_type and module.startswith("langchain") and isinstance(value, dict):
        return Typed(module, name, {"type": message_type, "content": "", **value})
    if (readable := _READABLE.get(f"{module}.{name}")) and not isinstance(value, bytes):
        try:
            if name == "UUID" or not isinstance(value, str):
                return Typed(module, name, readable(value))
        except (ValueError, TypeError, AttributeError, LookupError, OverflowError):
            pass  # not the arguments that this class takes, so they are shown as stored
    return Typed(module, name, value)


def from_json(value: dict[str, Any]) -> Any:
    """Read the envelopes that old LangGraph and LangGraph.js put around objects."""
    if value.get("lc") not in (1, 2):
        return value
    if value.get("type") == "undefined":
        return None
    path = value.get("id")
    if value.get("type") != "constructor" or not isinstance(path, list) or not path:
        return value
    if not all(isinstance(part, str) and part for part in path):
        return value
    arguments = _arguments(path, value.get("args"), value.get("kwargs"))
    if path in (["builtins", "bytes"], ["builtins", "bytearray"]):
        with suppress(ValueError, TypeError):
            return bytes.fromhex(arguments)
    return construct(".".join(path[:-1]), path[-1], arguments)


def _arguments(path: list[str], args: Any, kwargs: Any) -> Any:
    if not args:
        return kwargs or {}
    if kwargs and path != ["datetime", "time"]:  # a time's only keyword is `fold`
        return {"args": args, "kwargs": kwargs}
    return args[0] if isinstance(args, list) and len(args) == 1 else args


def numpy_array(
    dtype: str, shape: list[int], order: str, data: bytes, spend: Callable[[int], None]
) -> Typed:
    """Numbers in nested lists; arrays of any other kind keep their bytes.

    `spend` is told how many elements the lists will hold, and may raise to refuse them.
    """
    if not (isinstance(dtype, str) and all(type(size) is int and size >= 0 for size in shape)):
        raise ValueError("an array has a type and a shape")
    name = f"ndarray[{dtype}, {'×'.join(map(str, shape)) or 'scalar'}]"
    code = _STRUCT_CODES.get(dtype[1:])
    if code is None or len(shape) > _MAX_DIMENSIONS:
        return Typed("numpy", name, data)
    count, elements = math.prod(shape), sum(accumulate(shape, operator.mul))
    if elements > MAX_ELEMENTS or count * struct.calcsize(f"<{code}") != len(data):
        return Typed("numpy", name, data)
    spend(elements)
    flat = struct.unpack(f"{'>' if dtype[0] == '>' else '<'}{count}{code}", data)
    strides = [
        math.prod(shape[:axis] if order == "F" else shape[axis + 1 :]) for axis in range(len(shape))
    ]

    def nest(axis: int, offset: int) -> Any:
        if axis == len(shape):
            return flat[offset]
        return [nest(axis + 1, offset + index * strides[axis]) for index in range(shape[axis])]

    return Typed("numpy", name, nest(0, 0))
