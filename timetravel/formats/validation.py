"""Checking a value against a stored JSON Schema. A malformed schema rejects nothing.

An application's interpreter need not have jsonschema, so that is imported where it is used.
"""

from __future__ import annotations

import datetime as dt
import math
import re
import uuid
from collections.abc import Callable, Iterator
from fractions import Fraction
from functools import cache
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from .tool_calls import EditedCall
from .values import one_line

if TYPE_CHECKING:
    from jsonschema import FormatChecker, ValidationError

Mask = Callable[[str], str]


def _multiple_of(validator: Any, step: Any, value: Any, schema: Any) -> Iterator[ValidationError]:
    """Check `multipleOf` in decimals. In binary floats, 19.99 is no multiple of 0.01."""
    from jsonschema import ValidationError

    finite = type(value) in (int, float) and math.isfinite(value)
    if finite and Fraction(str(value)) % Fraction(str(step)):
        yield ValidationError(f"{value} is not a multiple of {step}")


@cache
def _exact(kind: Any) -> Any:
    from jsonschema.validators import extend

    return extend(kind, {"multipleOf": _multiple_of})  # type: ignore[no-untyped-call]


def _parses(parse: Callable[[str], Any]) -> Callable[[Any], bool]:
    return lambda value: not isinstance(value, str) or bool(parse(value))


@cache
def _formats() -> FormatChecker:
    from jsonschema import FormatChecker

    formats = FormatChecker(formats=())
    formats.checks("date", ValueError)(_parses(dt.date.fromisoformat))
    formats.checks("date-time", ValueError)(_parses(_date_time))
    formats.checks("uuid", ValueError)(_parses(uuid.UUID))
    return formats


def _date_time(text: str) -> dt.datetime:
    return dt.datetime.fromisoformat(re.sub("Z$", "+00:00", text))  # Python 3.10 reads no "Z"


def has_jsonschema() -> bool:
    return bool(find_spec("jsonschema") and find_spec("referencing"))


def schema_errors(schema: Any, value: Any) -> list[ValidationError]:
    from jsonschema import Draft202012Validator
    from jsonschema.exceptions import SchemaError, UnknownType
    from jsonschema.validators import validator_for
    from referencing import Registry
    from referencing.exceptions import Unresolvable

    if not schema or not isinstance(schema, dict):
        return []
    try:
        # The empty registry stops a stored schema from making the server fetch a `$ref`.
        kind = validator_for(schema, default=Draft202012Validator)
        kind.check_schema(schema)
        checker = _exact(kind)(schema, registry=Registry(), format_checker=_formats())
        return list(checker.iter_errors(value))
    except (SchemaError, UnknownType, Unresolvable, RecursionError, TypeError, re.error):
        return []


def main_error(errors: list[ValidationError], mask: Mask = str) -> str:
    """The most telling of the errors as a sentence, or an empty string."""
    from jsonschema.exceptions import best_match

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


def argument_problem(edit: EditedCall, schema: Any, mask: Mask = str) -> str:
    """How the edit breaks the JSON Schema of the tool's arguments, or an empty string.

    Without jsonschema only their names are checked, and their values are left to the tool's model.
    """
    declared = schema.get("properties") if isinstance(schema, dict) else None
    if isinstance(declared, dict) and not schema.get("additionalProperties"):
        # Pydantic would ignore it, and the tool would run without the correction.
        unknown = edit.args.keys() - declared.keys() - (edit.proposed or {}).keys()
        if unknown:
            known = ", ".join(declared) or "none"
            return f"there is no argument named {min(unknown)!r}. There are: {known}."
    if not has_jsonschema():
        return _missing_argument(edit, schema)
    errors = schema_errors(schema, edit.args)
    if edit.proposed is not None:
        before = set(map(_identity, schema_errors(schema, edit.proposed)))
        errors = [error for error in errors if _identity(error) not in before]
    return main_error(errors, mask)


def _missing_argument(edit: EditedCall, schema: Any) -> str:
    required = schema.get("required") if isinstance(schema, dict) else None
    for name in required if isinstance(required, list) else ():
        if name not in edit.args and (edit.proposed is None or name in edit.proposed):
            return f"{name!r} is a required property."
    return ""


def _identity(error: ValidationError) -> tuple[Any, ...]:
    return *error.absolute_path, error.message
