"""Stored bytes to values. Nothing is imported, unpickled or called, and nothing raises."""

import datetime as dt
import json
import math
import operator
import re
import struct
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import accumulate, islice
from typing import Any

import msgpack

from . import spans
from .cipher import decrypt
from .rows import LEAVES, OVERSIZE, Encoded
from .spans import DELTA_SNAPSHOT, MAX_DEPTH, MAX_ELEMENTS, MAX_OBJECT_DEPTH, MAX_VALUE_BYTES
from .values import Typed, Unreadable, one_line, plain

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
SNAPSHOT = "DeltaSnapshot"
_NUMPY, _TRANSCRIPT = 6, 8
# Stands for a value that exists, in a row that was made from a server's JSON.
UNTOLD = msgpack.ExtType(100, b"\xc0")
_TOO_DEEP = f"nested more than {MAX_DEPTH} levels deep"
_TOO_MANY = f"made of more than {MAX_ELEMENTS:,} elements"
_TOO_NESTED = f"objects nested more than {MAX_OBJECT_DEPTH} deep"
# Opening an object copies its bytes, and the copy is held while the objects inside are read.
_MAX_OPEN_BYTES = 3 * MAX_VALUE_BYTES
# False lengths in a document shorter than this cannot reserve enough memory to matter.
_HARMLESS_BYTES = 4096
_MAX_KEY_LENGTH = 10_000
_CHUNK_BYTES = 2**18
_SURROGATE = re.compile(r"\\ud[89a-f]", re.I)
_ESCAPE = re.compile(r"\\\\|\\ud[89ab]\w\w\\ud[c-f]\w\w|(\\ud[89a-f]\w\w)", re.I)
# The bytes that open no list, map or object. A value with few others cannot be too deep, even
# with an array's dimensions at the bottom and a `Typed` around each level.
_FLAT = bytes(set(range(256)) - {*range(0x80, 0xA0), 0xC7, 0xC8, 0xC9, *range(0xD4, 0xE0)})
_SHALLOW = MAX_DEPTH // 3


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
    """A stored constructor call as a readable value, without making the call.

    `value` is the constructor's single argument, its list of arguments or its fields.
    """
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


_PLAIN, _OBJECTS = json.JSONDecoder(), json.JSONDecoder(object_hook=from_json)


class _OverLimit(Exception):
    pass


def decode(stored: Encoded) -> Any:
    """The value, or `Unreadable` with the reason."""
    value = decrypt(stored)
    if isinstance(value, Unreadable):
        return value
    codec, data = value
    if codec == OVERSIZE or len(data) > MAX_VALUE_BYTES:
        return Unreadable(f"larger than the limit of {MAX_VALUE_BYTES >> 20} MiB")
    if codec == "null" or (data == b"\xc0" and codec == "msgpack"):
        return None
    if codec in ("bytes", "bytearray"):
        return bytes(data)
    if codec == "pickle" or (not codec and data.startswith(b"\x80")):
        return Unreadable("pickled; timetravel never unpickles, since that would run code")
    if codec == LEAVES:
        return _decode_leaves(decode(Encoded("msgpack", data)))
    if codec not in ("msgpack", "json", "jsonb", ""):
        return Unreadable(f"stored in the unknown encoding {codec[:40]!r}")
    try:
        if codec == "msgpack":
            decoded = _read_msgpack(data)
            shallow = len(data) < _HARMLESS_BYTES and len(data.translate(None, _FLAT)) < _SHALLOW
        else:
            decoded = _read_json(data)
            shallow = data.count(b"{") + data.count(b"[") < _SHALLOW
        if not shallow:
            _check_depth(decoded)
    except _OverLimit as error:
        return Unreadable(str(error))
    except (RecursionError, msgpack.StackError):
        return Unreadable(_TOO_DEEP)
    except (ValueError, TypeError, LookupError, OverflowError, msgpack.UnpackException):
        return Unreadable(f"corrupt: not valid {codec or 'json'}")
    return decoded


def _decode_leaves(tree: Any) -> Any:
    """Without its key, all of it is unreadable. Any other fault hides only its own value."""
    match tree:
        case dict():
            found = {name: _decode_leaves(branch) for name, branch in tree.items()}
            sealed = (v for v in found.values() if isinstance(v, Unreadable) and v.sealed)
            return next(sealed, found)
        case [str(codec), bytes(data)] if not codec.startswith(LEAVES):
            return decode(Encoded(codec, data))
        case bytes():
            return decode(Encoded("json", tree))
    return tree


def _read_msgpack(data: bytes) -> Any:
    if len(data) < MAX_ELEMENTS // 4:  # too short to hold too many elements
        try:
            return _MsgpackReader(careful=False).read(data)
        except TypeError:  # perhaps a key that cannot be hashed
            pass
    return _MsgpackReader().read(data)


def _read_json(data: bytes) -> Any:
    if len(data) > MAX_ELEMENTS and _punctuation(data) > MAX_ELEMENTS:
        _check_json_elements(data)
    text = data.decode("utf-8", "replace").removeprefix("\ufeff")
    if _SURROGATE.search(text):
        # JavaScript stores half of a pair when it cuts an emoji, and UTF-8 cannot hold that.
        text = _ESCAPE.sub(lambda escape: "\ufffd" if escape[1] else escape[0], text)
    value = (_OBJECTS if '"lc"' in text or "\\u006" in text else _PLAIN).decode(text)
    if text.count('"constructor"') > MAX_OBJECT_DEPTH:
        _check_object_depth(value, 0)
    return value


def _punctuation(data: bytes) -> int:
    return sum(map(data.count, (b",", b"[", b"{")))


def _check_json_elements(data: bytes) -> None:
    """Count only the punctuation that lies between strings."""
    data = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    count = quotes = 0
    for at in range(0, len(data), _CHUNK_BYTES):
        pieces = data[at : at + _CHUNK_BYTES].split(b'"')
        count += _punctuation(b"".join(pieces[quotes % 2 :: 2]))
        quotes += len(pieces) - 1
        if count > MAX_ELEMENTS:
            raise _OverLimit(_TOO_MANY)


def _check_object_depth(value: Any, depth: int) -> None:
    kind = type(value)
    if kind is Typed:
        if depth == MAX_OBJECT_DEPTH:
            raise _OverLimit(_TOO_NESTED)
        _check_object_depth(value.value, depth + 1)
    elif kind is dict or kind is list:
        for item in value.values() if kind is dict else value:
            _check_object_depth(item, depth)


def _check_depth(value: Any) -> None:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        below: list[Any] = []
        for item in level:
            kind = type(item)
            if kind is dict:
                below += item.values()
            elif kind is list:
                below += item
            elif kind is Typed:
                below.append(item.value)
        if not below:
            return
        level = below
    raise _OverLimit(_TOO_DEEP)


class _MsgpackReader:
    """Reads one value, counting its elements and nested objects against the limits."""

    def __init__(self, careful: bool = True) -> None:
        self.careful = careful
        self.elements = 0
        self.announced = 0
        self.depth = 0
        self.open_bytes = 0

    def read(self, data: bytes) -> Any:
        # The hooks see a list only once it is built, which is too late to refuse its memory.
        if len(data) > MAX_ELEMENTS:
            self.announced += spans.count_elements(data, MAX_ELEMENTS - self.announced)
            if self.announced > MAX_ELEMENTS:
                raise _OverLimit(_TOO_MANY)
        elif len(data) > _HARMLESS_BYTES:
            spans.element_ends(data, 0, len(data), 1)  # msgpack 1.1 believes a false length
        return msgpack.unpackb(
            data,
            ext_hook=self._object,
            list_hook=self._counted if self.careful else None,
            object_pairs_hook=self._map if self.careful else None,
            strict_map_key=False,
            unicode_errors="replace",
            timestamp=1,
        )

    def _spend(self, elements: int) -> None:
        self.elements += elements
        if self.elements > MAX_ELEMENTS:
            raise _OverLimit(_TOO_MANY)

    def _counted(self, items: list[Any]) -> list[Any]:
        self._spend(len(items) + 1)
        return items

    def _map(self, pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
        try:
            return dict(self._counted(pairs))
        except TypeError:  # a tuple key comes back as a list
            return {_hashable(key): value for key, value in pairs}

    def _object(self, code: int, data: bytes) -> Any:
        if code == UNTOLD.code:
            return Unreadable("not given by the server's API")
        if code == _TRANSCRIPT:
            return Unreadable("a pointer to a transcript that is kept outside the checkpoint")
        if not 0 <= code <= DELTA_SNAPSHOT:
            return Unreadable(f"an object of the unknown kind {code}")
        self.depth += 1
        self.open_bytes += len(data)
        if self.depth > MAX_OBJECT_DEPTH:
            raise _OverLimit(_TOO_NESTED)
        if self.open_bytes > _MAX_OPEN_BYTES:
            raise _OverLimit("objects nested too deep for their size")
        payload = self.read(data)
        self.depth -= 1
        self.open_bytes -= len(data)
        if code == DELTA_SNAPSHOT:
            return Typed("", SNAPSHOT, payload)
        if not isinstance(payload, list):
            raise ValueError("an object's payload is a list")
        if code == _NUMPY:
            dtype, shape, order, numbers = payload
            return numpy_array(dtype, shape, order, numbers, self._spend)
        return construct(*payload[:3])


def _hashable(key: Any) -> Any:
    try:
        hash(key)
    except TypeError:
        text = json.dumps(plain(key), ensure_ascii=False)[:_MAX_KEY_LENGTH]
        if isinstance(key, Typed):
            return Typed(key.module, key.name, text)
        return Typed("builtins", "tuple", text)
    return key
