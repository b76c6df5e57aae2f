"""Conditions such as `tool == "refund" and args.amount > 500`. Nothing in one is executed.

A condition is true, false, or None where a value is missing or cannot be compared.
"""

import ast
import operator
import re
from collections.abc import Collection, Iterable, Mapping
from decimal import Decimal
from functools import cache
from typing import Any

from timetravel.errors import Invalid

ROOTS = ("payload", "state", "args", "tool", "keys", "answer")
MAX_LENGTH = 1000
_WORDS = {"true": True, "false": False, "null": None}
_ORDERS = {ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge}
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d{1,3})?", re.ASCII)
_MISSING: Any = object()


@cache
def _parse(text: str) -> ast.expr:
    if len(text) > MAX_LENGTH:
        raise Invalid(f"it is longer than {MAX_LENGTH:,} characters.")
    try:
        return ast.parse(f"({text}\n)", mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise Invalid('write it like `args.amount > 500 and tool == "refund"`.') from None


def evaluate(text: str, facts: Mapping[str, Any]) -> bool | None:
    """Work a condition out. `facts` maps each root that is known to plain JSON data."""
    return _truth(_parse(text), facts)


def is_incomparable(text: str, facts: Mapping[str, Any]) -> bool:
    """Whether the condition cannot be told although its values are there, as for "9,000" > 500."""
    paths = (ast.Name, ast.Attribute, ast.Subscript)
    values = (_value(node, facts) for node in ast.walk(_parse(text)) if isinstance(node, paths))
    return evaluate(text, facts) is None and all(value is not _MISSING for value in values)


def reads_any(text: str, fields: Collection[str]) -> bool:
    """Whether the condition may depend on one of these top-level fields of the state."""
    for outer in ast.walk(ast.Expression(_parse(text))):
        match outer:
            case ast.Attribute(value=ast.Name(id="state"), attr=name):
                found = name in fields
            case ast.Subscript(value=ast.Name(id="state"), slice=ast.Constant(value=str() as name)):
                found = name in fields
            case _:  # the state as a whole, as in `"urgent" in state`
                parts = ast.iter_child_nodes(outer)
                found = any(isinstance(part, ast.Name) and part.id == "state" for part in parts)
        if found:
            return bool(fields)
    return False


def any_of(results: Iterable[bool | None]) -> bool | None:
    """`any`, where None stands for a result that is not known."""
    found = list(results)
    return True if True in found else None if None in found else False


def _negate(result: bool | None) -> bool | None:
    return None if result is None else not result


def _all_of(results: Iterable[bool | None]) -> bool | None:
    return _negate(any_of(map(_negate, results)))


def _truth(node: ast.expr, facts: Mapping[str, Any]) -> bool | None:
    if isinstance(node, ast.BoolOp):
        combine = any_of if isinstance(node.op, ast.Or) else _all_of
        return combine(_truth(part, facts) for part in node.values)
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
        return _negate(_truth(node.operand, facts))
    if isinstance(node, ast.Compare):
        values = [_value(part, facts) for part in (node.left, *node.comparators)]
        return _all_of(map(_compare, node.ops, values, values[1:]))
    value = _value(node, facts)
    return None if value is _MISSING else bool(value)


def _value(node: ast.expr, facts: Mapping[str, Any]) -> Any:
    match node:
        case ast.Constant(value=str() | int() | float() | None as value):
            return value
        case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() | float() as number)):
            return -number
        case ast.List(elts=items):
            return [_value(item, facts) for item in items]
        case ast.Name(id=name) if name in _WORDS:
            return _WORDS[name]
        case ast.Name(id=name) if name in ROOTS:
            return facts.get(name, _MISSING)
        case ast.Name(id=name):
            raise Invalid(f"{name} is not known. A path starts with {', '.join(ROOTS)}.")
        case ast.Attribute(value=outer, attr=name):
            return _part(_value(outer, facts), name)
        case ast.Subscript(value=outer, slice=key):
            return _part(_value(outer, facts), _value(key, facts))
    raise Invalid(f"`{ast.unparse(node)}` is not a path, a text, a number or a list.")


def _part(value: Any, key: Any) -> Any:
    if isinstance(value, dict) and isinstance(key, str):
        return value.get(key, _MISSING)
    if isinstance(value, list) and isinstance(key, int) and -len(value) <= key < len(value):
        return value[key]
    return _MISSING


def _number(value: Any) -> Decimal | None:
    """A number, or text that is one: decimals are stored so, and Agent Inbox sends them so."""
    is_one = type(value) in (str, int, float) and _NUMBER.fullmatch(str(value).strip())
    return Decimal(str(value).strip()) if is_one else None


def _equal(left: Any, right: Any) -> bool | None:
    if left is _MISSING or right is _MISSING:
        return None
    if type(left) is not type(right) and None not in (pair := (_number(left), _number(right))):
        return pair[0] == pair[1]
    return type(left) is type(right) and bool(left == right)


def _compare(op: ast.cmpop, left: Any, right: Any) -> bool | None:
    if isinstance(op, ast.Is | ast.IsNot):
        raise Invalid("use == or != in place of `is`.")
    if order := _ORDERS.get(type(op)):
        one, other = _number(left), _number(right)
        return None if one is None or other is None else bool(order(one, other))
    if isinstance(op, ast.Eq | ast.NotEq):
        found = _equal(left, right)
    elif isinstance(right, list | dict):
        found = any_of(_equal(left, item) for item in right)
    else:
        found = left in right if isinstance(left, str) and isinstance(right, str) else None
    return _negate(found) if isinstance(op, ast.NotEq | ast.NotIn) else found
