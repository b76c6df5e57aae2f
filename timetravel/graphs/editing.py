"""Which edits are safe at a pause, and the channel values that they come to."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from langchain_core.messages import AIMessage
from langgraph.graph.state import CompiledStateGraph
from langgraph.types import Send
from pydantic import BaseModel, ValidationError

from timetravel.errors import Invalid
from timetravel.formats import channels
from timetravel.formats.channels import ROOT, SENDS
from timetravel.formats.tasks import Kind
from timetravel.formats.values import plain

from .coercing import coerce
from .fields import Field, editable_fields, type_hints
from .forms import members, shown
from .loading import Graph
from .merging import Misfit, explain
from .pauses import Paused
from .reading import Reader


def cannot_edit(cause: str) -> Invalid:
    return Invalid(f"The state cannot be edited here, as {cause}: decide without edits.")


def require_editable(reader: Reader, paused: Paused) -> Graph:
    """The paused graph, if a new checkpoint can carry all the work that was done at its head."""
    graph, outline = reader.graph_at(paused.key.ns), paused.history.outline(paused.key)
    if graph is None or outline is None:
        raise cannot_edit("the paused subgraph cannot be found in the loaded graph")
    if not isinstance(graph, CompiledStateGraph):
        raise cannot_edit("a functional API workflow has no state fields")
    if channels.START in outline.triggers:
        raise cannot_edit("the run's input has not been applied yet")
    if paused.history.subgraph_heads(paused.key):
        raise cannot_edit("a subgraph that was called in this step would start again")
    for task in paused.tasks:
        if task.kind == Kind.OUTSIDE:
            if any(write.channel != channels.RESUME for write in task.writes):
                raise cannot_edit("an earlier update is stored on this checkpoint")
        elif not task.scheduled or task.write_to("__error_source_node__"):
            raise cannot_edit("@task calls or error handlers of this step would run again")
    return graph


def edited_channels(graph: Graph, paused: Paused, values: dict[str, Any]) -> dict[str, Any]:
    fields = editable_fields(graph)
    changed: dict[str, Any] = {}
    keyed = is_keyed_root(fields, values)
    for name, data in paused.job.edits.items():
        channel = ROOT if keyed else name
        with blame(f"edits.{name}"):
            if channel not in fields:
                raise Misfit(_unknown(name, paused))
            _require_unwritten(name, channel, paused)
            if keyed:
                root = changed.get(ROOT, values[ROOT])
                changed[ROOT] = {**root, name: coerce(name, data, root.get(name), Field())}
                _require_tool_calls_take_effect(root.get(name), changed[ROOT][name], paused)
            else:
                changed[name] = coerce(name, data, values.get(name), fields[name])
                _require_tool_calls_take_effect(values.get(name), changed[name], paused)
                _require_storable(name, changed[name], paused)
    if isinstance(graph, CompiledStateGraph):
        require_valid_model(graph.builder.state_schema, values, changed)
    return changed


def is_keyed_root(fields: dict[str, Field], values: dict[str, Any]) -> bool:
    """`StateGraph(dict)` keeps the whole state in one channel."""
    return ROOT in fields and isinstance(values.get(ROOT), dict)


def send_position(paused: Paused) -> int:
    sends = [task for task in paused.released if task.kind == Kind.SEND and not task.finished]
    if len(sends) > 1:
        sends = [task for task in sends if task.path == paused.job.pause.task_path]
    if len(sends) != 1:
        raise Invalid("The pause is not at one Send, so it has no argument: edit the state.")
    return int(sends[0].path.rpartition(", ")[2])


def edited_sends(graph: Graph, paused: Paused, sends: list[Send]) -> dict[str, Any]:
    position = send_position(paused)
    send = sends[position]
    parts, data = members(send.arg), shown(send.arg)
    if parts is None:
        raise Invalid("The Send's argument has no fields to edit: decide without edits.")
    declared, argument = _argument_types(graph, send.node), send.arg
    for name, item in paused.job.argument_edits.items():
        with blame(f"argument_edits.{name}"):
            if name not in parts and name not in declared:
                raise Misfit(f"the argument has no field {name!r}")
            value = coerce(name, item, parts.get(name), Field(declared.get(name, Any)))
            data = {**data, name: item}
            if isinstance(argument, dict) and (name in argument or name not in parts):
                argument = {**argument, name: value}
            else:
                argument = coerce("argument", data, argument, Field())
    edited = Send(send.node, argument, timeout=send.timeout)
    return {SENDS: [*sends[:position], edited, *sends[position + 1 :]]}


@contextmanager
def blame(field: str) -> Iterator[None]:
    try:
        yield
    except Misfit as error:
        raise Invalid(f"The edit is refused: {error}.", field=field) from None


def _argument_types(graph: Graph, node: str) -> dict[str, Any]:
    """A worker that declares no input has the state's schema, which a Send need not follow."""
    if not isinstance(graph, CompiledStateGraph):
        return {}
    schema = graph.builder.nodes[node].input_schema
    return {} if schema is graph.builder.state_schema else type_hints(schema)


def _unknown(name: str, paused: Paused) -> str:
    if not paused.key.ns:
        return f"the graph has no editable field {name!r}"
    return (
        f"the paused subgraph has no editable field {name!r}, and an enclosing graph's fields can "
        "be edited only at a pause in that graph"
    )


def _require_unwritten(name: str, channel: str, paused: Paused) -> None:
    for task in paused.tasks:
        if task.finished and task.write_to(channel):
            raise Misfit(
                f"{task.name} has already written {name} in this step, and that write would be "
                "applied over it. Edit it at a later pause"
            )


def _require_tool_calls_take_effect(old: Any, new: Any, paused: Paused) -> None:
    """A call that was already handed to a Send runs with the arguments that it had then."""
    waiting = [task for task in paused.tasks if task.kind == Kind.SEND and not task.finished]
    if changes_handed_call(old, new, [plain(task.argument) for task in waiting]):
        raise Misfit(
            "the tool call is already scheduled, and would run with its original arguments. "
            "Change or reject it in the answer instead"
        )


def changes_handed_call(old: Any, new: Any, arguments: list[Any]) -> bool:
    """Whether messages differ in a tool call that one of these Send arguments already holds."""
    before, after = _tool_calls(old), _tool_calls(new)
    changed = [call_id for call_id, call in before.items() if after.get(call_id) != call]
    handed = json.dumps(arguments) if changed else ""
    return any(json.dumps(call_id) in handed for call_id in changed)


def _tool_calls(value: Any) -> dict[str | None, Any]:
    messages = [m for m in value if isinstance(m, AIMessage)] if isinstance(value, list) else []
    return {call["id"]: shown(call) for message in messages for call in message.tool_calls}


def _require_storable(name: str, value: Any, paused: Paused) -> None:
    """Postgres keeps top-level scalars in JSONB."""
    row = paused.history.row(paused.key)
    unfit = (isinstance(value, str) and "\0" in value) or (
        isinstance(value, float) and not math.isfinite(value)
    )
    if unfit and row and row.body.codec == "jsonb":
        raise Misfit(f"Postgres cannot store a NUL, NaN or infinity in {name}")


def require_valid_model(schema: Any, values: dict[str, Any], changed: dict[str, Any]) -> None:
    """LangGraph saves invalid state, and then fails on every read of the thread."""
    if not (changed and isinstance(schema, type) and issubclass(schema, BaseModel)):
        return
    state = {name: v for name, v in (values | changed).items() if name in schema.model_fields}
    try:
        schema.model_validate(state, by_name=True)
    except ValidationError as error:
        # A required field that a later node fills is missing with or without the edit.
        faults = [f for f in error.errors() if f["type"] != "missing" or len(f["loc"]) > 1]
        if faults:
            name = next(iter(faults[0]["loc"]), None)
            reason = f"{name}: {faults[0]['msg']}" if name else explain(error)
            field = f"edits.{name}" if name in changed else ""
            raise Invalid(f"The edit is refused: {reason}.", field=field) from None
