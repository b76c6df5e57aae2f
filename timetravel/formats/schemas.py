"""Finding one's way in a stored JSON Schema, which may be malformed. Nothing is fetched."""

from typing import Any
from urllib.parse import unquote

_MAX_HOPS = 20
_MAX_BRANCHES = 50


def resolve(schema: Any, root: Any) -> dict[str, Any]:
    """The schema with its local `$ref`, and an `allOf` of objects, merged in."""
    found = dict(schema) if isinstance(schema, dict) else {}
    for _ in range(_MAX_HOPS):
        parts = found.get("allOf")
        if "$ref" in found:
            found = _merge(_follow(found.pop("$ref"), root), found)
        elif isinstance(parts, list) and parts:
            found = _merge(parts[0], found | {"allOf": parts[1:]})
        else:
            break
    return {name: value for name, value in found.items() if name not in ("$ref", "allOf")}


def branches(schema: Any, root: Any) -> list[dict[str, Any]]:
    """Each alternative of a `oneOf`, an `anyOf` or a list of types; else the schema itself."""
    pending = [resolve(schema, root)]
    found: list[dict[str, Any]] = []
    for _ in range(_MAX_BRANCHES * 2):
        if not pending:
            return found
        shared = pending.pop(0)
        parts = shared.pop("oneOf", None) or shared.pop("anyOf", None)
        if parts is None and isinstance(shared.get("type"), list):
            parts = [{"type": kind} for kind in shared.pop("type")]
        if isinstance(parts, list) and parts:
            shared.pop("title", None)
            pending[:0] = [_merge(shared, resolve(part, root)) for part in parts]
        else:
            found.append(shared)
    return [{}]


def _follow(pointer: Any, root: Any) -> Any:
    if not isinstance(pointer, str) or not pointer.startswith("#"):
        return {}
    for step in pointer.split("/")[1:]:
        name = unquote(step).replace("~1", "/").replace("~0", "~")
        root = root.get(name) if isinstance(root, dict) else None
    return root


def _merge(base: Any, own: dict[str, Any]) -> dict[str, Any]:
    merged = (base if isinstance(base, dict) else {}) | own
    for name, kind in (("properties", dict), ("required", list), ("allOf", list)):
        pair = [side.get(name) for side in (base, own) if isinstance(side, dict)]
        if len(pair) == 2 and all(isinstance(part, kind) for part in pair):
            one, other = pair
            merged[name] = one | other if kind is dict else one + other  # type: ignore[operator]
    return merged
