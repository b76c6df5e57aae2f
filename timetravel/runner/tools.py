"""Finding a graph's tools, and checking a decision's edits against them."""

import inspect
import json
import warnings
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from langchain_core.runnables import RunnableBinding, RunnableLambda
from langchain_core.tools import BaseTool
from langgraph.pregel import Pregel
from pydantic import BaseModel, ValidationError

from timetravel.errors import Invalid, first_line
from timetravel.formats import channels, tool_calls
from timetravel.formats.tool_calls import EditedCall, Toolbox
from timetravel.formats.validation import argument_problem, has_jsonschema

from .compat import Graph, RunnableCallable, is_tool_node
from .fields import is_subclass, levels
from .pauses import Paused

# Enough for a tool whose function calls a helper that looks its agent up in a dict.
_MAX_HOPS = 6
_MAX_ITEMS = 500


def tool_schemas(graph: Graph) -> list[Toolbox[dict[str, Any]]]:
    return [
        Toolbox(box.path, box.agent, {name: _rules(_schema_of(t)) for name, t in box.tools.items()})
        for box in _toolboxes(graph)
        if box.tools
    ]


def require_fitting(graph: Graph, paused: Paused, edits: list[EditedCall], field: str) -> None:
    """Raises unless each tool takes its edited arguments. Its validators run, but it does not."""
    outline = paused.history.outline(paused.key)
    if not edits or outline is None:
        return
    agent = str(outline.metadata.get("lc_agent_name") or "")
    place = _toolboxes(graph), channels.graph_path(paused.key.ns), agent
    for edit in edits:
        problems = [_problem(edit, tool) for tool in tool_calls.tools_named(edit.name, *place)]
        if refusal := tool_calls.unknown_tool(edit, *place) or tool_calls.misfit(edit, problems):
            raise Invalid(refusal, field=field)


def _toolboxes(graph: Graph) -> list[Toolbox[BaseTool]]:
    """The tools of the graph, of its subgraphs, and of the agents that its tools call.

    A graph with no ToolNode has the tools that its nodes name.
    """
    pending: list[tuple[str | None, Graph]] = list(levels(graph).items())
    seen, boxes = {id(level) for _, level in pending}, []
    for path, level in pending:
        run: dict[str, BaseTool] = {}
        named: dict[str, BaseTool] = {}
        visited: dict[int, int] = {}
        for node in level.nodes.values():
            for found in _reachable(node.bound, _MAX_HOPS, visited):
                if isinstance(found, BaseTool):
                    named.setdefault(found.name, found)
                elif id(found) not in seen:
                    seen.add(id(found))
                    pending.append((None, found))
            if is_tool_node(node.bound):
                run |= node.bound.tools_by_name
        metadata = (level.config or {}).get("metadata") or {}
        boxes.append(Toolbox(path, str(metadata.get("lc_agent_name") or ""), run or named))
    return boxes


def _reachable(value: Any, hops: int, visited: dict[int, int]) -> Iterator[Any]:
    """The tools and graphs that a node refers to, through closures and globals. Nothing runs."""
    if isinstance(value, BaseTool):
        hops = _MAX_HOPS
    if hops <= visited.get(id(value), -1):
        return
    visited[id(value)] = hops
    if isinstance(value, BaseTool | Pregel):
        yield value
    for part in _parts(value)[:_MAX_ITEMS]:
        yield from _reachable(part, hops - 1, visited)


def _parts(value: Any) -> list[Any]:
    if is_tool_node(value):
        return list(value.tools_by_name.values())
    if isinstance(value, BaseTool | RunnableCallable | RunnableLambda):
        return [getattr(value, name, None) for name in ("func", "afunc", "coroutine")]
    if isinstance(value, RunnableBinding):
        return [value.bound]
    if isinstance(value, partial):
        return [value.func, *value.args, *value.keywords.values()]
    if inspect.isfunction(value):
        with suppress(ValueError):  # a closure's variable may not be set yet
            used = inspect.getclosurevars(value)
            return [*used.nonlocals.values(), *used.globals.values()]
    if type(value) in (dict, list, tuple):
        return list(value.values() if isinstance(value, dict) else value)
    return []


def _schema_of(tool: BaseTool) -> dict[str, Any]:
    """The JSON Schema of the arguments that a model gives. It is empty if there is none."""
    with suppress(Exception), warnings.catch_warnings():  # the application's types, of any kind
        warnings.simplefilter("ignore")
        declared: Any = tool.tool_call_schema
        if isinstance(declared, dict):
            return declared
        modern = issubclass(declared, BaseModel)
        schema = dict(declared.model_json_schema() if modern else declared.schema())
        takes_more = getattr(tool.args_schema, "model_config", {}).get("extra") == "allow"
        if takes_more or "kwargs" in schema.get("properties", {}):
            schema["additionalProperties"] = True
        return schema
    return {}


def _rules(schema: Any) -> Any:
    """A schema less what only a model reads. That is most of it, and a default may be a secret."""
    if not isinstance(schema, dict):
        return schema
    rules = {key: v for key, v in schema.items() if key not in ("description", "title", "default")}
    for key in ("properties", "$defs"):
        if isinstance(rules.get(key), dict):
            rules[key] = {name: _rules(part) for name, part in rules[key].items()}
    return rules


def _problem(edit: EditedCall, tool: BaseTool) -> str:
    if problem := argument_problem(edit, _schema_of(tool)):
        return problem
    if not has_jsonschema() and (problem := _strict_problem(edit, tool)):
        return problem
    before = [] if edit.proposed is None else _faults(tool, edit.proposed)
    return next((fault for fault in _faults(tool, edit.args) if fault not in before), "")


def _strict_problem(edit: EditedCall, tool: BaseTool) -> str:
    """In place of the JSON Schema, what the model behind it says when it converts nothing."""
    model: Any = None
    with suppress(Exception):  # the application's types, of any kind
        model = tool.tool_call_schema
    if not is_subclass(model, BaseModel):
        return (
            "they cannot be checked, since the tool has no pydantic 2 model and the application's "
            "environment lacks jsonschema. Install that, or decide without the edit."
        )

    def faults(args: dict[str, Any]) -> list[tuple[str, Any]]:
        try:
            model.model_validate_json(json.dumps(args), strict=True)
        except ValidationError as error:
            return [(_sentence(f), f["type"] == "missing" or f["input"]) for f in error.errors()]
        except Exception as error:
            return [(f"its check raised {first_line(error)}.", args)]
        return []

    before = [] if edit.proposed is None else faults(edit.proposed)
    return next((fault[0] for fault in faults(edit.args) if fault not in before), "")


def _sentence(fault: Any) -> str:
    place = ".".join(map(str, fault["loc"]))
    return f"at {place}, {fault['msg']}." if place else f"{fault['msg']}."


def _faults(tool: BaseTool, args: dict[str, Any]) -> list[str]:
    """What the tool's own model says. Missing arguments are left out, as some are injected."""
    model = tool.args_schema
    if not (isinstance(model, type) and issubclass(model, BaseModel)):
        return []
    try:
        model.model_validate(args)
    except ValidationError as error:
        return [_sentence(fault) for fault in error.errors() if fault["type"] != "missing"]
    except Exception as error:
        return [f"its check raised {first_line(error)}."]
    return []
