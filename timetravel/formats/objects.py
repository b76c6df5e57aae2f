"""Turning a stored constructor call into a readable `Typed`, without making the call."""

import datetime as dt
import math
import struct
import uuid
from collections.abc import Callable
from typing import Any

from .limits import MAX_ELEMENTS
from .values import Typed, one_line, unwrap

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


def _time(value: dict[str, Any]) -> str:
    clock = dt.time(*(value.get(part, 0) for part in ("hour", "minute", "second", "microsecond")))
    zone = unwrap(value.get("tzinfo"))
    return clock.isoformat() + (f" {zone}" if zone else "")


def _path(value: list[str]) -> str:
    return "/".join(part.rstrip("/") for part in value) or "/"


def _set(value: list[Any]) -> list[Any]:
    """Sorted, because a set is stored in an order that differs between processes."""
    if all(type(item) in (int, float) for item in value):
        return sorted(value)
    return sorted(value, key=one_line)


_READABLE: dict[str, Callable[[Any], Any]] = {
    "datetime.date": lambda value: dt.date(*value).isoformat(),
    "datetime.time": _time,
    "datetime.timedelta": lambda value: str(dt.timedelta(*value)),
    "uuid.UUID": lambda value: str(uuid.UUID(value)),
    "pathlib.PosixPath": _path,
    "pathlib.Path": _path,
    "builtins.set": _set,
    "builtins.frozenset": _set,
}


def construct(module: Any, name: Any, value: Any) -> Typed:
    """`value` is the constructor's single argument, its list of arguments or its fields."""
    module, name = str(module), str(name)
    message_type = _MESSAGE_TYPES.get(name.removesuffix("Chunk"))
    if message_type and module.startswith("langchain") and isinstance(value, dict):
        return Typed(module, name, {"type": message_type, "content": "", **value})
    if (readable := _READABLE.get(f"{module}.{name}")) and not isinstance(value, bytes):
        try:
            if name == "UUID" or not isinstance(value, str):
                return Typed(module, name, readable(value))
        except (ValueError, TypeError, AttributeError, OverflowError):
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
    arguments = value.get("kwargs") or value.get("args") or {}
    if isinstance(arguments, list) and len(arguments) == 1:
        arguments = arguments[0]
    return construct(".".join(map(str, path[:-1])), path[-1], arguments)


def numpy_array(dtype: str, shape: list[int], order: str, data: bytes) -> Typed:
    """Numbers in nested lists; arrays of any other kind keep their bytes."""
    name = f"ndarray[{dtype}, {'×'.join(map(str, shape)) or 'scalar'}]"
    code, count = _STRUCT_CODES.get(dtype[1:]), math.prod(map(int, shape[:32]))
    fits = len(shape) <= 32 and min(shape, default=1) > 0 and count * len(shape) <= MAX_ELEMENTS
    if code is None or not fits or count * struct.calcsize(f"<{code}") != len(data):
        return Typed("numpy", name, data)
    flat = struct.unpack(f"{'>' if dtype[0] == '>' else '<'}{count}{code}", data)
    strides = [
        math.prod(shape[:axis] if order == "F" else shape[axis + 1 :]) for axis in range(len(shape))
    ]

    def nest(axis: int, offset: int) -> Any:
        if axis == len(shape):
            return flat[offset]
        return [nest(axis + 1, offset + index * strides[axis]) for index in range(shape[axis])]

    return Typed("numpy", name, nest(0, 0))
