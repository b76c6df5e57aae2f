"""What a graph declares about its state and its context."""

import dataclasses
import inspect
import typing
import warnings
from collections.abc import Sequence
from contextlib import suppress
from types import UnionType
from typing import Annotated, Any, Union

from langchain_core.messages import BaseMessage
from langgraph.channels import BinaryOperatorAggregate, LastValue
from langgraph.graph.state import CompiledStateGraph
from langgraph.pregel import Pregel
from pydantic import BaseModel, ConfigDict, PydanticUserError, TypeAdapter
from typing_extensions import NotRequired, Required, get_type_hints, is_typeddict

from timetravel.formats import channels

from .compat import DeltaChannel, Graph

_VALIDATES_BY_NAME = "by_name" in inspect.signature(BaseModel.model_validate).parameters  # 2.11


@dataclasses.dataclass(frozen=True, slots=True)
class StateChannel:
    """A state channel whose value can be set."""

    type: Any = Any
    reducer: str = ""

    @property
    def messages(self) -> bool:
        return self.reducer == "add_messages" or _lists_messages(self.type)


def editable_fields(graph: Graph) -> dict[str, StateChannel]:
    if not isinstance(graph, CompiledStateGraph):
        return {}
    fields = {}
    for name, channel in graph.channels.items():
        if not channels.is_state(name):
            continue
        if isinstance(channel, DeltaChannel):
            # The channel keeps only the container's class, not the type of its items.
            declared = type_hints(graph.builder.state_schema).get(name, channel.ValueType)
            fields[name] = StateChannel(declared, _function_name(channel.reducer))
        elif isinstance(channel, BinaryOperatorAggregate):
            fields[name] = StateChannel(_bare(channel.ValueType), _function_name(channel.operator))
        elif isinstance(channel, LastValue):
            fields[name] = StateChannel(channel.ValueType)
    return fields


def levels(graph: Graph) -> dict[str, Graph]:
    """The graph and the local subgraphs that can be found in it, by graph path."""
    found = graph.get_subgraphs(recurse=True)
    return {"": graph} | {path: inner for path, inner in found if isinstance(inner, Pregel)}


def adapter_for(declared: Any) -> TypeAdapter[Any] | None:
    """A validator for a declared type, or None if pydantic cannot check it."""
    for config in (None, ConfigDict(arbitrary_types_allowed=True)):
        with suppress(PydanticUserError, NameError, TypeError), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            adapter: TypeAdapter[Any] = TypeAdapter(declared, config=config)
            getattr(adapter, "rebuild", lambda: None)()  # before pydantic 2.10, it is built
            return adapter
    return None


def validate_by_name(kind: type[BaseModel] | TypeAdapter[Any], value: Any) -> Any:
    """Validate a value whose fields go by their names, though they may have aliases."""
    validate: Any = kind.validate_python if isinstance(kind, TypeAdapter) else kind.model_validate
    if _VALIDATES_BY_NAME:
        return validate(value, by_name=True)
    if isinstance(value, dict) and not isinstance(kind, TypeAdapter):
        aliases = {name: field.validation_alias for name, field in kind.model_fields.items()}
        value = {(a if isinstance(a := aliases.get(k), str) else k): v for k, v in value.items()}
    return validate(value)


def is_subclass(declared: Any, base: type) -> bool:
    """As `issubclass`, for any annotation. To Python 3.10, `list[str]` is an instance of type."""
    is_class = isinstance(declared, type) and not typing.get_origin(declared)
    return is_class and issubclass(declared, base)


def type_hints(schema: Any) -> dict[str, Any]:
    try:
        return get_type_hints(schema)
    except (NameError, TypeError):
        return {}


def context_schema(graph: Graph) -> Any:
    """The graph's context schema, or else the widest of its subgraphs', which get its context."""
    if graph.context_schema:
        return graph.context_schema
    return max(_context_schemas(graph), key=lambda s: len(context_fields(s)), default=None)


def all_context_fields(graph: Graph) -> dict[str, bool]:
    """Each field that the graph or a subgraph may read from the context, and if it is required.

    One that only another schema has is never required, since a node may pass it to its subgraph.
    """
    schema = context_schema(graph)
    fields = context_fields(schema)
    if graph.context_schema and not is_mapping(schema):
        return fields  # every subgraph gets this object, which has no other fields
    others = [name for other in _context_schemas(graph) for name in context_fields(other)]
    return fields | {name: False for name in others if name not in fields}


def _context_schemas(graph: Graph) -> list[Any]:
    graphs = list(levels(graph).values())
    for level in graphs:  # `levels` leaves out those that keep no checkpoints
        inner = [node.bound for node in level.nodes.values() if isinstance(node.bound, Pregel)]
        graphs += [found for found in inner if found not in graphs]
    return [found.context_schema for found in graphs if found.context_schema]


def is_mapping(schema: Any) -> bool:
    """Whether a context of this schema is a plain dict when the graph runs."""
    schema = typing.get_origin(schema) or schema
    return schema is dict or is_typeddict(schema)


def context_fields(schema: Any) -> dict[str, bool]:
    """Each field of a context, and whether it is required."""
    schema = typing.get_origin(schema) or schema
    if not isinstance(schema, type) or schema is dict:
        return {}
    if issubclass(schema, BaseModel):
        return {name: field.is_required() for name, field in schema.model_fields.items()}
    if is_typeddict(schema):
        # Under `from __future__ import annotations`, Python itself does not see `NotRequired`.
        required = getattr(schema, "__required_keys__", ())
        return {
            name: name in required and "NotRequired[" not in str(declared)
            for name, declared in schema.__annotations__.items()
        }
    return {name: p.default is p.empty for name, p in named_parameters(schema).items()}


def context_defaults(graph: Graph) -> dict[str, str]:
    """What each optional field of the context would be if nothing supplied it, in words."""
    schema = context_schema(graph)
    schema = typing.get_origin(schema) or schema
    declared: dict[str, Any] = {}
    if isinstance(schema, type) and issubclass(schema, BaseModel):
        declared = dict(schema.model_fields)
    elif isinstance(schema, type) and dataclasses.is_dataclass(schema):
        declared = {field.name: field for field in dataclasses.fields(schema)}
    elif context_fields(schema) and not is_mapping(schema):
        declared = dict(named_parameters(schema))
    optional = [name for name, required in all_context_fields(graph).items() if not required]
    return {name: _default_text(declared.get(name)) for name in optional}


def _default_text(field: Any) -> str:
    if field is None:
        return "left out"
    if callable(factory := getattr(field, "default_factory", None)):
        return f"{getattr(factory, '__name__', 'factory')}()"
    return repr(field.default)


def named_parameters(function: Any) -> dict[str, inspect.Parameter]:
    parameters = inspect.signature(function).parameters.values()
    return {p.name: p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}


def _bare(declared: Any) -> Any:
    while typing.get_origin(declared) in (Required, NotRequired):
        declared = typing.get_args(declared)[0]
    return declared


def union_members(declared: Any) -> list[Any]:
    """The members of a union, or the type itself, without annotations."""
    if typing.get_origin(declared) is Annotated:
        return union_members(typing.get_args(declared)[0])
    if typing.get_origin(declared) in (Union, UnionType):
        return [option for member in typing.get_args(declared) for option in union_members(member)]
    return [declared]


def _lists_messages(declared: Any) -> bool:
    lists = [
        kind for kind in union_members(declared) if typing.get_origin(kind) in (list, Sequence)
    ]
    items = [item for kind in lists for arg in typing.get_args(kind) for item in union_members(arg)]
    return any(is_subclass(item, BaseMessage) for item in items)


def _function_name(function: Any) -> str:
    function = getattr(function, "func", function)  # a partial
    name = getattr(function, "__name__", type(function).__name__)
    from_langgraph = getattr(function, "__module__", "") == "langgraph.graph.message"
    return "add_messages" if from_langgraph and "add_messages" in name else str(name)
