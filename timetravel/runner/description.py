"""What pages need to know about a graph: its nodes, edges, breakpoints and fields."""

import re
import traceback
import warnings
from contextlib import AsyncExitStack
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from langgraph.graph.state import CompiledStateGraph
from pydantic import PydanticUserError
from pydantic.json_schema import GenerateJsonSchema

from timetravel.errors import Invalid, TimetravelError, first_line
from timetravel.formats import channels

from . import fields
from .call_mode import mode_of
from .compat import Graph, is_tool_node
from .context import open_to_read, preset_values
from .fields import StateChannel
from .loader import LoadedGraph
from .nodes import find_nodes
from .protocol.forks import GUARDED, SAFE, ThreadJob
from .protocol.jobs import FieldInfo, GraphInfo, LevelInfo, Unbuilt
from .tools import tool_schemas


async def describe(loaded: LoadedGraph, sample: ThreadJob | None = None) -> GraphInfo | Unbuilt:
    """Describe a graph. A factory is given the config of the `sample`, or else an empty one."""
    async with AsyncExitStack() as stack:
        try:
            if sample is None:
                graph = await stack.enter_async_context(loaded.open())
            else:
                graph = await open_to_read(loaded, sample, stack)
        except Exception as error:
            if isinstance(error, TimetravelError) or not loaded.configurable:
                raise
            return Unbuilt(first_line(error), traceback.format_exc())
        metadata = (graph.config or {}).get("metadata") or {}
        context = fields.all_context_fields(graph)
        nodes = [
            (f"{path}|{name}".removeprefix("|"), node)
            for path, level in fields.levels(graph).items()
            for name, node in level.nodes.items()
        ]
        return GraphInfo(
            levels={path: _level(level) for path, level in fields.levels(graph).items()},
            agent_name=str(metadata.get("lc_agent_name") or ""),
            required_context=[name for name, required in context.items() if required],
            has_hook=loaded.hook is not None,
            invoke=_mode(loaded, graph),
            context_fields=list(context),
            context_defaults=fields.context_defaults(graph),
            preset_context=[name for name in context if name in preset_values(graph)],
            nodes=find_nodes(graph),
            # A factory may give each thread other tools, so only a rehearsal can check those.
            toolboxes=[] if loaded.configurable else tool_schemas(graph),
            guarded_nodes=[path for path, node in nodes if (node.metadata or {}).get(GUARDED)],
            tools={
                name: bool((tool.metadata or {}).get(SAFE))
                for _, node in nodes
                for name, tool in getattr(node.bound, "tools_by_name", {}).items()
            },
            code=loaded.code,
        )


def _mode(loaded: LoadedGraph, graph: Graph) -> str:
    """How the graph is called. Empty if it cannot be: each run is then refused with the reason."""
    try:
        return mode_of(loaded, graph)
    except Invalid:
        return ""


def _level(graph: Graph) -> LevelInfo:
    return LevelInfo(
        nodes=[name for name in graph.nodes if name != channels.START],
        edges=_edges(graph),
        before=list(graph.interrupt_before_nodes),
        after=list(graph.interrupt_after_nodes),
        fields={name: _field(field) for name, field in fields.editable_fields(graph).items()},
        tool_nodes=[name for name, node in graph.nodes.items() if is_tool_node(node.bound)],
    )


def _edges(graph: Graph) -> list[tuple[str, str, bool]]:
    """A graph's edges, but for those of a router that declares no destinations.

    They are read from the builder, because `get_graph` simulates a run and so calls the reducers.
    """
    if not isinstance(graph, CompiledStateGraph):
        return []
    builder = graph.builder
    edges = {(source, target, False) for source, target in builder.edges}
    for sources, target in builder.waiting_edges:
        edges.update((source, target, False) for source in sources)
    for source, branches in builder.branches.items():
        for branch in branches.values():
            edges.update((source, target, True) for target in (branch.ends or {}).values())
    for source, node in builder.nodes.items():
        edges.update((source, target, True) for target in node.ends or ())
    return sorted(edges)


def _field(field: StateChannel) -> FieldInfo:
    if field.messages:
        return FieldInfo({}, "list[message]", field.reducer, messages=True)
    return FieldInfo(_schema(field.type), _type_text(field.type), field.reducer)


class _AsStored(GenerateJsonSchema):
    """Names a model's fields as they are stored, and so edited: by alias only if it saves so."""

    def _get_alias_name(self, field: Any, name: str) -> str:
        by_alias = getattr(self._config, "serialize_by_alias", False)  # from pydantic 2.11 on
        alias = field.get("serialization_alias") if by_alias else None
        return str(alias or name)


def _schema(declared: Any) -> dict[str, Any]:
    if (adapter := fields.adapter_for(declared)) is None:
        return {}
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return adapter.json_schema(schema_generator=_AsStored)
    except PydanticUserError:
        return {}


def _type_text(declared: Any) -> str:
    origin, args = get_origin(declared), get_args(declared)
    if declared is None or declared is NoneType:
        return "None"
    if declared is Ellipsis:
        return "..."
    if origin is Annotated:
        return _type_text(args[0])
    if origin in (Union, UnionType):
        return " | ".join(map(_type_text, args))
    if origin is Literal:
        return f"Literal[{', '.join(map(repr, args))}]"
    if origin and args:
        return f"{_type_text(origin)}[{', '.join(map(_type_text, args))}]"
    return str(getattr(declared, "__name__", None) or re.sub(r"\w+\.", "", str(declared)))
