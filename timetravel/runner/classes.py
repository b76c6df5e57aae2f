"""Which classes a suite's file may name. Loading a stored value imports and calls each of its own.

The rule is that of LangGraph's strict mode. It is applied here, before anything is loaded, because
old serializers have no such mode and new ones have it switched off by default.
"""

import dataclasses
import inspect
from collections.abc import Iterator
from enum import Enum
from itertools import chain
from typing import Annotated, Any, Literal, get_args, get_origin

from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.graph.state import CompiledStateGraph
from pydantic import BaseModel
from typing_extensions import is_typeddict

from timetravel.errors import Invalid
from timetravel.formats.portable import classes_in, constructors_in

from .compat import Graph, listed_classes
from .fields import levels, type_hints

_PATHS = "Path PosixPath WindowsPath"
_SAFE_BY_MODULE = {
    "builtins": "set frozenset",
    "collections": "deque",
    "datetime": "date datetime datetime.fromisoformat time timedelta timezone",
    "decimal": "Decimal",
    "ipaddress": "IPv4Address IPv4Interface IPv4Network IPv6Address IPv6Interface IPv6Network",
    "pathlib": _PATHS,
    "pathlib._local": _PATHS,
    "re": "compile",
    "uuid": "UUID",
    "zoneinfo": "ZoneInfo",
    "langchain_core.documents.base": "Document",
    "langchain_core.messages.modifier": "RemoveMessage",
    **{
        f"langchain_core.messages.{kind.lower()}": f"{kind}Message {kind}MessageChunk"
        for kind in ("AI", "Base", "Chat", "Function", "Human", "System", "Tool")
    },
    "langgraph.store.base": "GetOp Item",
    "langgraph.types": "Command Interrupt Overwrite PregelTask Send StateSnapshot TimeoutPolicy",
}
SAFE = frozenset(
    f"{module}:{name}" for module, names in _SAFE_BY_MODULE.items() for name in names.split()
)


def require_allowed(graph: Graph, case: dict[str, Any], allowed: list[str]) -> None:
    """Raise unless the case names only safe types, the graph's own, and the `allowed` ones."""
    known = {*SAFE, *allowed, *map(":".join, listed_classes(graph))}
    known |= {f"{kind.__module__}:{kind.__name__}" for kind in _schema_classes(graph)}
    named = chain(classes_in(case["stored"]), constructors_in(case) if _may_revive(graph) else ())
    if name := next((name for name in named if name not in known), ""):
        raise Invalid(
            f"The file names the class {name[:200]}, which is neither among LangGraph's safe types "
            "nor in the graph's schema. If you trust it, pass it to --allow-class."
        )


def _may_revive(graph: Graph) -> bool:
    """Whether a plain object that looks like a constructor may be saved as JSON, and then called.

    Old serializers fall back on JSON for text that is not Unicode, and some savers always use it.
    """
    if "allowed_json_modules" not in inspect.signature(JsonPlusSerializer).parameters:
        return True
    serde = getattr(graph.checkpointer, "serde", None)
    return serde is not None and "json" in serde.dumps_typed({})[0]


def _schema_classes(graph: Graph) -> Iterator[type]:
    """The models, dataclasses and enums in the schemas of the graph and its subgraphs."""
    waiting: list[Any] = []
    for level in levels(graph).values():
        waiting.append(level.context_schema)
        waiting += level.builder.schemas if isinstance(level, CompiledStateGraph) else ()
        for channel in level.channels.values():
            waiting += [getattr(channel, side, None) for side in ("ValueType", "UpdateType")]
    seen: set[type] = set()
    while waiting:
        declared = waiting.pop()
        if (origin := get_origin(declared)) is Annotated:
            waiting.append(get_args(declared)[0])
        elif origin is not None:
            waiting += [] if origin is Literal else [origin, *get_args(declared)]
        elif not isinstance(declared, type):
            waiting += filter(None, [getattr(declared, "__supertype__", None)])  # of a NewType
        elif declared not in seen:
            seen.add(declared)
            if issubclass(declared, Enum) or _is_record(declared):
                yield declared
            if is_typeddict(declared) or _is_record(declared):
                waiting += _field_types(declared)


def _is_record(kind: type) -> bool:
    is_model = any(
        base.__name__ == "BaseModel" and base.__module__.startswith("pydantic.")  # or version 1's
        for base in kind.__mro__
    )
    return is_model or dataclasses.is_dataclass(kind)


def _field_types(kind: type) -> list[Any]:
    if issubclass(kind, BaseModel):
        return [field.annotation for field in kind.model_fields.values()]
    return list((type_hints(kind) or getattr(kind, "__annotations__", {})).values())
