"""What a graph declares about its state and its context."""

import dataclasses
import inspect
import warnings
from collections.abc import Sequence
from contextlib import suppress
from types import UnionType
from typing import (
    Annotated,
    Any,
    NotRequired,
    Required,
    Union,
    get_args,
    get_origin,
    get_type_hints,
)

from langchain_core.messages import BaseMessage
from langgraph.channels import BinaryOperatorAggregate, LastValue
from langgraph.channels.delta import DeltaChannel
from langgraph.graph.state import CompiledStateGraph
from langgraph.pregel import Pregel
from pydantic import BaseModel, ConfigDict, PydanticUserError, TypeAdapter
from typing_extensions import is_typeddict

from timetravel.formats import channels

from .loading import Graph


@dataclasses.dataclass(frozen=True, slots=True)
class Field:
    """A state channel whose value can be set."""

    type: Any = Any
    reducer: str = ""

    @property
    def messages(self) -> bool:
        return self.reducer == "add_messages" or _lists_messages(self.type)


def editable_fields(graph: Graph) -> dict[str, Field]:
    if not isinstance(graph, CompiledStateGraph):
        return {}
    fields = {}
    for name, channel in graph.channels.items():
        if not channels.is_state(name):
            continue
        if isinstance(channel, DeltaChannel):
            # The channel keeps only the container's class, not the type of its items.
            declared = type_hints(graph.builder.state_schema).get(name, channel.ValueType)
            fields[name] = Field(declared, _function_name(channel.reducer))
        elif isinstance(channel, BinaryOperatorAggregate):
            fields[name] = Field(_bare(channel.ValueType), _function_name(channel.operator))
        elif isinstance(channel, LastValue):
            fields[name] = Field(channel.ValueType)
    return fields


def levels(graph: Graph) -> dict[str, Graph]:
    """The graph and the local subgraphs that can be found in it, by graph path."""
    found = graph.get_subgraphs(recurse=True)
    return {"": graph} | {path: inner for path, inner in found if isinstance(inner, Pregel)}


def adapter_for(declared: Any) -> TypeAdapter[Any] | None:
    """None for a type that pydantic cannot check."""
    for config in (None, ConfigDict(arbitrary_types_allowed=True)):
        with suppress(PydanticUserError, NameError, TypeError), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            adapter: TypeAdapter[Any] = TypeAdapter(declared, config=config)
            adapter.rebuild()
            return adapter
    return None


def type_hints(schema: Any) -> dict[str, Any]:
    try:
        return get_type_hints(schema)
    except (NameError, TypeError):
        return {}


def context_schema(graph: Graph) -> Any:
    """Subgraphs get the root's context, so theirs counts where the root declares none."""
    return next((g.context_schema for g in levels(graph).values() if g.context_schema), None)


def context_fields(schema: Any) -> dict[str, bool]:
    """Each field of a context, and whether it is required."""
    if not isinstance(schema, type) or schema is dict:
        return {}
    if issubclass(schema, BaseModel):
        return {name: field.is_required() for name, field in schema.model_fields.items()}
    if is_typeddict(schema):
        required = getattr(schema, "__required_keys__", ())
        return {name: name in required for name in schema.__annotations__}
    return {
        name: parameter.default is parameter.empty
        for name, parameter in inspect.signature(schema).parameters.items()
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    }


def _bare(declared: Any) -> Any:
    while get_origin(declared) in (Required, NotRequired):
        declared = get_args(declared)[0]
    return declared


def _options(declared: Any) -> list[Any]:
    """The members of a union, or the type itself, without annotations."""
    if get_origin(declared) is Annotated:
        return _options(get_args(declared)[0])
    if get_origin(declared) in (Union, UnionType):
        return [option for member in get_args(declared) for option in _options(member)]
    return [declared]


def _lists_messages(declared: Any) -> bool:
    lists = [option for option in _options(declared) if get_origin(option) in (list, Sequence)]
    items = [item for option in lists for arg in get_args(option) for item in _options(arg)]
    return any(isinstance(item, type) and issubclass(item, BaseMessage) for item in items)


def _function_name(function: Any) -> str:
    function = getattr(function, "func", function)  # a partial
    name = getattr(function, "__name__", type(function).__name__)
    from_langgraph = getattr(function, "__module__", "") == "langgraph.graph.message"
    return "add_messages" if from_langgraph and "add_messages" in name else str(name)
