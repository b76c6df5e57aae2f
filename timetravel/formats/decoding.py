"""Stored bytes to values. Nothing is imported, unpickled or called, and nothing raises."""

import json
from typing import Any

import msgpack

from . import objects
from .cipher import decrypt
from .limits import MAX_DEPTH, MAX_ELEMENTS, MAX_OBJECT_DEPTH, MAX_VALUE_BYTES
from .rows import OVERSIZE, Encoded
from .spans import DELTA_SNAPSHOT
from .values import Typed, Unreadable, one_line

SNAPSHOT = "DeltaSnapshot"
_NUMPY, _TRANSCRIPT = 6, 8
_TOO_DEEP = f"nested more than {MAX_DEPTH} levels deep"
_TOO_MANY = f"made of more than {MAX_ELEMENTS:,} elements"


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
    if codec == "null":
        return None
    if codec in ("bytes", "bytearray"):
        return data
    if codec == "pickle" or (not codec and data.startswith(b"\x80")):
        return Unreadable("pickled; timetravel never unpickles, since that would run code")
    if codec not in ("msgpack", "json", "jsonb", ""):
        return Unreadable(f"stored in the unknown encoding {codec[:40]!r}")
    try:
        decoded = _MsgpackReader().read(data) if codec == "msgpack" else _read_json(data)
        _check_depth(decoded)
    except _OverLimit as error:
        return Unreadable(str(error))
    except (RecursionError, msgpack.StackError):
        return Unreadable(_TOO_DEEP)
    except (ValueError, TypeError, LookupError, OverflowError, msgpack.UnpackException) as error:
        if "exceeds max_" in str(error) and len(data) > MAX_ELEMENTS:
            return Unreadable(_TOO_MANY)
        return Unreadable(f"corrupt: not valid {codec or 'json'}")
    return decoded


def _read_json(data: bytes) -> Any:
    if len(data) > MAX_ELEMENTS and sum(map(data.count, (b",", b"[", b"{"))) > MAX_ELEMENTS:
        raise _OverLimit(_TOO_MANY)
    return json.loads(data, object_hook=objects.from_json)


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

    def __init__(self) -> None:
        self.elements = 0
        self.depth = 0

    def read(self, data: bytes) -> Any:
        longest = min(len(data), MAX_ELEMENTS)
        return msgpack.unpackb(
            data,
            ext_hook=self._object,
            list_hook=self._counted,
            object_pairs_hook=self._map,
            strict_map_key=False,
            unicode_errors="replace",
            timestamp=1,
            max_array_len=longest,
            max_map_len=longest,
        )

    def _counted(self, items: list[Any]) -> list[Any]:
        self.elements += len(items) + 1
        if self.elements > MAX_ELEMENTS:
            raise _OverLimit(_TOO_MANY)
        return items

    def _map(self, pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
        try:
            return dict(self._counted(pairs))
        except TypeError:  # a tuple key comes back as a list
            return {_hashable(key): value for key, value in pairs}

    def _object(self, code: int, data: bytes) -> Any:
        if code == _TRANSCRIPT:
            return Unreadable("a pointer to a transcript that is kept outside the checkpoint")
        if not 0 <= code <= DELTA_SNAPSHOT:
            return Unreadable(f"an object of the unknown kind {code}")
        self.depth += 1
        if self.depth > MAX_OBJECT_DEPTH:
            raise _OverLimit(f"objects nested more than {MAX_OBJECT_DEPTH} deep")
        payload = self.read(data)
        self.depth -= 1
        if code == DELTA_SNAPSHOT:
            return Typed("", SNAPSHOT, payload)
        if not isinstance(payload, list):
            raise ValueError("an object's payload is a list")
        if code == _NUMPY:
            return objects.numpy_array(*payload)
        return objects.construct(*payload[:3])


def _hashable(key: Any) -> Any:
    if isinstance(key, list | dict | Typed):
        return Typed("builtins", "tuple", one_line(key, width=10_000))
    return key
