"""Reading a stored JSON Schema, and checking values against it.

Nothing is fetched. A schema may be malformed, and then rejects nothing.
"""

import datetime as dt
import math
import re
import uuid
from collections.abc import Callable, Iterator
from fractions import Fraction
from functools import cache
from typing import Any
from urllib.parse import unquote

from jsonschema import Draft202012Validator, FormatChecker
from jsonschema.exceptions import SchemaError, UnknownType, ValidationError, best_match
from jsonschema.validators import extend, validator_for
from referencing import Registry
from referencing.exceptions import Unresolvable

from .values import one_line

_MAX_HOPS = 20
_MAX_BRANCHES = 50
Mask = Callable[[str], str]
_FORMATS = FormatChecker(formats=())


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


def _multiple_of(validator: Any, step: Any, value: Any, schema: Any) -> Iterator[ValidationError]:
    """Check `multipleOf` in decimals. In binary floats, 19.99 is no multiple of 0.01."""
    finite = type(value) in (int, float) and math.isfinite(value)
    if finite and Fraction(str(value)) % Fraction(str(step)):
        yield ValidationError(f"{value} is not a multiple of {step}")


@cache
def _exact(kind: Any) -> Any:
    return extend(kind, {"multipleOf": _multiple_of})  # type: ignore[no-untyped-call]


def _parses(parse: Callable[[str], Any]) -> Callable[[Any], bool]:
    return lambda value: not isinstance(value, str) or bool(parse(value))


_FORMATS.checks("date", ValueError)(_parses(dt.date.fromisoformat))
_FORMATS.checks("date-time", ValueError)(_parses(dt.datetime.fromisoformat))
_FORMATS.checks("uuid", ValueError)(_parses(uuid.UUID))


def schema_errors(schema: Any, value: Any) -> list[ValidationError]:
    if not schema or not isinstance(schema, dict):
        return []
    try:
        # The empty registry stops a stored schema from making the server fetch a `$ref`.
        kind = validator_for(schema, default=Draft202012Validator)
        kind.check_schema(schema)
        checker = _exact(kind)(schema, registry=Registry(), format_checker=_FORMATS)
        return list(checker.iter_errors(value))
    except (SchemaError, UnknownType, Unresolvable, RecursionError, TypeError, re.error):
        return []


def main_error(errors: list[ValidationError], mask: Mask = str) -> str:
    """The most telling of the errors as a sentence, or an empty string."""
    error = best_match(errors)
    if error is None:
        return ""
    message = error.message
    if isinstance(error.instance, dict | list) and error.instance:
        # It may hold a masked value that the person never saw.
        shown = "this object" if isinstance(error.instance, dict) else "this list"
        message = message.replace(repr(error.instance), shown)
    else:
        shown = one_line([error.instance], 80)[1:].removesuffix("]")
    message = mask(f"{shown} is not allowed" if error.validator in ("anyOf", "oneOf") else message)
    if len(message) >= 200:
        message = "…" + message[-200:]
    place = ".".join(map(str, error.absolute_path))
    return f"at {place}, {message}." if place else f"{message}."


def brings_nul(value: Any, known: Any) -> bool:
    """Whether a value has text with a NUL character that `known` does not have already."""
    return bool(set(_texts_with_nul(value)) - set(_texts_with_nul(known)))


def _texts_with_nul(value: Any) -> Iterator[str]:
    if isinstance(value, str) and "\0" in value:
        yield value
    elif isinstance(value, dict | list):
        for part in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from _texts_with_nul(part)
