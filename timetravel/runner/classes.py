"""Stored objects that do not load as their class.

LangGraph stores a class as its module and bare name. A nested, local, generic or generated class
cannot be found by those, so the application itself reads such a value as plain data, and so may
we. A class that is missing only here is another matter: its data would be saved bare for good.
"""

import ast
import dataclasses
import inspect
import sys
from collections.abc import Iterator
from enum import Enum
from functools import cache
from types import ModuleType
from typing import Any

import ormsgpack
from langgraph.checkpoint.serde.base import SerializerProtocol

from timetravel.errors import Invalid
from timetravel.formats.cipher import decrypt
from timetravel.formats.decoder import decode
from timetravel.formats.rows import Encoded
from timetravel.formats.values import Typed, plain

from .compat import allows_class
from .values import equal, shown

_GENERATORS = ("create_model", "make_dataclass")


def require_classes(stored: Encoded, serde: SerializerProtocol) -> None:
    """Raise if a stored object would lose a class that the application does have."""
    for lost in lost_objects(stored, serde):
        if not _lost_to_the_application(lost, serde):
            raise Invalid(
                f"The thread holds a {lost.label}, which does not load with its type here: make "
                "the class importable under that name, and allowed by the serializer."
            )


def lost_objects(stored: Encoded, serde: SerializerProtocol) -> list[Typed]:
    """The objects that would lose their class if the value were loaded and saved again."""
    before = dict(_objects(decode(stored)))
    if not before:
        return []
    after = dict(_objects(decode(Encoded(*serde.dumps_typed(serde.loads_typed(stored))))))
    # Only names are compared, since a class may have moved and left an alias behind.
    return [old for at, old in before.items() if at not in after or after[at].name != old.name]


def verbatim(stored: Encoded) -> Any:
    """A msgpack value with its objects left packed, so that saving it gives the same bytes."""
    clear = decrypt(stored)
    if not isinstance(clear, Encoded) or clear.codec != "msgpack":
        return None
    return _unpack(clear.data)


def verbatim_question(stored: Encoded, position: int) -> Any:
    """The value that one `interrupt()` of a stored write was given, with its objects packed."""
    clear = decrypt(stored)
    assert isinstance(clear, Encoded)
    asked = ormsgpack.unpackb(clear.data, ext_hook=lambda code, data: _unpack(data))
    _, _, fields = asked[position]
    return fields["value"]


def _objects(value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Typed]]:
    if isinstance(value, Typed):
        yield path, value
        yield from _objects(value.value, (*path, ""))
    elif isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _objects(item, (*path, repr(key)))


def _lost_to_the_application(lost: Typed, serde: SerializerProtocol) -> bool:
    """Whether the application cannot load it either. Nothing is imported to find out."""
    module = sys.modules.get(lost.module)
    if module is None:
        return False
    if _is_out_of_reach(module, lost.name):
        return True
    found = getattr(module, lost.name, None)
    # Such as a RootModel of a list, which LangGraph cannot construct from what it stored.
    return (
        found is not None
        and allows_class(serde, lost.module, lost.name)
        and _has_shape(found, lost)
    )


@cache
def _is_out_of_reach(module: ModuleType, name: str) -> bool:
    """Whether the module makes a class of this name that is not one of its attributes."""
    if not hasattr(module, name):
        if module.__name__ == "types":  # where `make_dataclass` puts its classes
            return True
        generic, bracket, _ = name.partition("[")
        if bracket:
            return hasattr(module, generic) or _is_out_of_reach(module, generic)
    try:
        tree = ast.parse(inspect.getsource(module))
    except (OSError, TypeError, SyntaxError):
        return False
    scopes = (ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)
    return any(
        isinstance(inner, ast.ClassDef) and inner.name == name and inner is not scope
        for scope in ast.walk(tree)
        if isinstance(scope, scopes)
        for inner in ast.walk(scope)
    ) or (not hasattr(module, name) and any(_generates(node, name) for node in ast.walk(tree)))


def _generates(node: ast.AST, name: str) -> bool:
    """Whether this is a call such as `Enum("Stage", ...)` or `create_model(title, ...)`."""
    if not (isinstance(node, ast.Call) and node.args):
        return False
    if isinstance(first := node.args[0], ast.Constant):
        return first.value == name and bool(node.args[1:] or node.keywords)
    return ast.unparse(node.func).endswith(_GENERATORS)


def _has_shape(found: Any, lost: Typed) -> bool:
    """Whether the class fits the value. If not, the application may have another version of it."""
    if isinstance(found, type) and issubclass(found, Enum):
        return any(equal(shown(member), plain(lost)) for member in found)
    if dataclasses.is_dataclass(found):
        return {field.name for field in dataclasses.fields(found)} == set(lost.value)
    return not hasattr(found, "_fields") or set(found._fields) == set(lost.value)


def _unpack(data: bytes) -> Any:
    return ormsgpack.unpackb(data, ext_hook=ormsgpack.Ext, option=ormsgpack.OPT_NON_STR_KEYS)
