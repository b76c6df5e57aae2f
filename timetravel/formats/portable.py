"""Stored values as JSON that a person can review, and back. No class is imported either way.

What JSON has no word for is an object whose first key starts with "$".
"""

from __future__ import annotations

import base64
import json
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import msgpack

from timetravel.errors import Invalid

from .cipher import decrypt
from .decoder import decode
from .rows import Encoded
from .values import MASK, Typed, Unreadable, plain

if TYPE_CHECKING:  # it needs Python 3.11, and a runner may have 3.10
    from .masks import Masks, Path

# How LangGraph builds an object, in the order of its msgpack extension codes.
_FORMS = ("value", "args", "fields", "method", "pydantic1", "pydantic")
_ARRAY, _SNAPSHOT = 6, 7


def to_tree(stored: Encoded) -> Any:
    """Raises if the value cannot be read without running code."""
    value, clear = decode(stored), decrypt(stored)  # `decode` applies the limits of size and depth
    if isinstance(value, Unreadable):
        raise Invalid(f"A stored value is {value.reason}.")
    assert isinstance(clear, Encoded)
    if clear.codec == "msgpack":
        return _tree(_unpack(clear.data))
    return _tree(json.loads(clear.data) if clear.codec in ("json", "jsonb", "") else value)


class _Pairs(list[tuple[Any, Any]]):
    """A map, whose keys may be lists."""


def _unpack(data: bytes) -> Any:
    options = {"strict_map_key": False, "unicode_errors": "replace"}
    return msgpack.unpackb(data, object_pairs_hook=_Pairs, **options)


def _tree(value: Any) -> Any:
    if isinstance(value, msgpack.ExtType):
        return _object(value.code, _unpack(value.data))
    if isinstance(value, _Pairs | dict):
        items = value.items() if isinstance(value, dict) else value
        return _mapping([(_tree(key), _tree(item)) for key, item in items])
    if isinstance(value, list):
        return list(map(_tree, value))
    if isinstance(value, bytes):
        return {"$bytes": base64.b64encode(value).decode()}
    if isinstance(value, float) and not math.isfinite(value):
        return {"$float": repr(value)}
    return value


def _mapping(pairs: list[tuple[Any, Any]]) -> Any:
    if all(isinstance(key, str) and not key.startswith("$") for key, _ in pairs):
        return dict(pairs)
    return {"$pairs": [list(pair) for pair in pairs]}


def _object(code: int, payload: Any) -> Any:
    if code in (_ARRAY, _SNAPSHOT):
        return {"$array" if code == _ARRAY else "$snapshot": _tree(payload)}
    if not 0 <= code < len(_FORMS):
        raise Invalid("A stored value points to something outside its checkpoint.")
    module, name, value, *method = payload
    found = {"$class": f"{module}:{name}", "as": _FORMS[code], "value": _tree(value)}
    return found | ({"method": method[0]} if method else {})


def marker(tree: Any) -> str:
    """The key that says what an object stands for, or an empty string."""
    keys = tree if isinstance(tree, dict) else ()
    return next((key for key in keys if key.startswith("$")), "")


def from_tree(tree: Any) -> Encoded:
    try:
        return Encoded("msgpack", _pack(tree))
    except (ValueError, TypeError, LookupError, OverflowError, AttributeError) as error:
        raise Invalid(f"A stored value is malformed ({type(error).__name__}: {error}).") from None


def _pack(tree: Any) -> bytes:
    return bytes(msgpack.packb(_value(tree)))


def _value(tree: Any) -> Any:
    if isinstance(tree, list):
        return tuple(map(_value, tree))  # it may be a key
    if not isinstance(tree, dict):
        return tree
    match marker(tree):
        case "":
            return {key: _value(item) for key, item in tree.items()}
        case "$pairs":
            return {_value(key): _value(item) for key, item in tree["$pairs"]}
        case "$bytes":
            return base64.b64decode(tree["$bytes"], validate=True)
        case "$float":
            return float(tree["$float"])
        case "$array" | "$snapshot" as kind:
            return msgpack.ExtType(_ARRAY if kind == "$array" else _SNAPSHOT, _pack(tree[kind]))
        case "$class":
            module, name = tree["$class"].split(":")
            method = [tree["method"]] if "method" in tree else []
            payload = _pack([module, name, tree["value"], *method])
            return msgpack.ExtType(_FORMS.index(tree["as"]), payload)
        case unknown:
            raise ValueError(f"{unknown[:40]} is not known")


def classes_in(tree: Any) -> Iterator[str]:
    """What loading the value would import and call, as "module:Class" or "module:Class.method"."""
    for found in _objects_in(tree):
        if "$class" in found:
            method = f".{found.get('method')}" if found.get("as") == "method" else ""
            yield f"{found['$class']}{method}"


def constructors_in(tree: Any) -> Iterator[str]:
    """As `classes_in`, for the plain objects that LangChain's JSON form takes for constructors."""
    for found in _objects_in(tree):
        if isinstance(pairs := found.get("$pairs"), list):
            found = {str(p[0]): p[1] for p in pairs if isinstance(p, list) and len(p) == 2}
        if "lc" in found and "id" in found:
            path = found["id"] if found["id"] and isinstance(found["id"], list) else [found["id"]]
            *module, name = map(str, path)
            method = f".{found['method']}" if found.get("method") else ""
            yield f"{'.'.join(module)}:{name}{method}"


def _objects_in(tree: Any) -> Iterator[dict[str, Any]]:
    if isinstance(tree, dict):
        yield tree
    if isinstance(tree, dict | list):
        for item in tree.values() if isinstance(tree, dict) else tree:
            yield from _objects_in(item)


def masked_tree(tree: Any, masks: Masks, path: Path = ()) -> Any:
    """Masked as the value would be on a page. A masked value of any type becomes text."""
    kind = marker(tree)
    if kind == "$snapshot":
        return {kind: masked_tree(tree[kind], masks, path)}
    if masks.hides(path):
        value = decode(from_tree(tree))
        if isinstance(value, Typed) and value.shown is not value.value:
            return _masked_secret(tree)
        return MASK if plain(masks.value(value, path)) == MASK else tree
    if isinstance(tree, list):
        labelled = masks.labelled(list(map(_unwrapped_bytes, tree)), path)
        return [masked_tree(item, masks, labelled.get(at, path)) for at, item in enumerate(tree)]
    if not isinstance(tree, dict):
        return masks.value(tree, path)
    if kind == "$class":
        return _masked_object(tree, masks, path)
    if kind == "$bytes":
        return MASK if masks.value(base64.b64decode(tree[kind])) == MASK else tree
    if kind in ("$float", "$array"):
        return tree
    pairs = tree["$pairs"] if kind else list(tree.items())
    keys = [masked_tree(key, masks) for key, _ in pairs]
    labelled = masks.labelled({str(key): _unwrapped_bytes(item) for key, item in pairs}, path)
    items = [
        masked_tree(item, masks, labelled.get(str(key), (*path, str(key)))) for key, item in pairs
    ]
    # Keys that look alike once masked must stay apart.
    keys = [
        f"{k} ({at})" if MASK in str(k) and keys.count(k) > 1 else k for at, k in enumerate(keys)
    ]
    return _mapping(list(zip(keys, items, strict=True)))


def _unwrapped_bytes(tree: Any) -> Any:
    return base64.b64decode(tree["$bytes"]) if marker(tree) == "$bytes" else tree


def _masked_secret(tree: dict[str, Any]) -> Any:
    hidden = _tree(MASK.encode()) if marker(tree["value"]) == "$bytes" else MASK
    return tree | {"value": hidden}


def _masked_object(tree: dict[str, Any], masks: Masks, path: Path) -> Any:
    if Typed("", tree["$class"].partition(":")[2], None).shown == MASK:
        return _masked_secret(tree)
    if tree["as"] == "args" and tree["$class"].startswith("datetime:"):
        value = decode(from_tree(tree))  # a pattern sees a date as text, not as three numbers
        return tree if masks.value(value, path) == value else MASK
    value = masked_tree(tree["value"], masks, path)
    # No Decimal or UUID can be made from a mask.
    return MASK if isinstance(value, str) and value != tree["value"] else tree | {"value": value}
