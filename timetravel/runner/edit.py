"""Editing a paused state: a new child checkpoint that carries the paused step's work with it.

No existing checkpoint is rewritten, and no reducer runs, so each value is the one that was typed.
"""

from __future__ import annotations  # `Interrupt` is generic only in new versions

import dataclasses
import json
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, cast

from langchain_core.messages import AIMessage
from langgraph.channels import BinaryOperatorAggregate
from langgraph.checkpoint.base import CheckpointMetadata, CheckpointTuple, copy_checkpoint
from langgraph.graph.state import CompiledStateGraph
from langgraph.types import Interrupt, PregelTask, Send
from pydantic import BaseModel, ValidationError

from timetravel.errors import Invalid
from timetravel.formats import channels
from timetravel.formats.channels import CONTROL_WRITES, ERROR, INTERRUPT, RESUME, ROOT, SENDS
from timetravel.formats.rows import Key
from timetravel.formats.tasks import Kind, interrupt_id
from timetravel.formats.tool_calls import edits_in_value
from timetravel.formats.values import plain

from . import checkpoints
from .checkpoints import Change, NewCheckpoint, NewWrites, ThreadReader
from .compat import DeltaChannel, Graph, task_path_text, with_argument
from .error_codes import invalid
from .fields import StateChannel, editable_fields, is_subclass, type_hints, validate_by_name
from .pauses import Paused
from .protocol.jobs import Pause
from .tools import require_fitting
from .values import (
    Misfit,
    coerce,
    equal,
    explain,
    lost_objects,
    members,
    shown,
    verbatim,
    verbatim_question,
)

COUNTERS = "counters_since_delta_snapshot"


@dataclasses.dataclass(frozen=True, slots=True)
class Amendment:
    """An edit's new checkpoint, and the writes that are carried over to it.

    `renamed` gives the new ID of each task and interrupt. `edited` is in plain form.
    """

    checkpoint: NewCheckpoint
    carried: list[Change]
    renamed: dict[str, str]
    edited: dict[str, Any]
    added: list[str]  # keys that a state without a schema did not have


async def amend(scratch: ThreadReader, paused: Paused) -> Amendment:
    """Apply the job's edits to the scratch copy, and check what reads back."""
    graph, job = _require_editable(scratch, paused), paused.job
    head = await scratch.load(paused.key)
    require_delta_history(graph, head, paused)
    values = await scratch.values(paused.key)
    changed = _edited_channels(graph, paused, values)
    if job.argument_edits:
        changed |= _edited_sends(graph, paused, head.checkpoint["channel_values"].get(SENDS, []))
    for name, value in changed.items():
        old = head.checkpoint["channel_values"][SENDS] if name == SENDS else values.get(name)
        calls = list(edits_in_value(shown(old), shown(value)))
        require_fitting(scratch.root, paused, calls, f"edits.{name}" if name in job.edits else "")
    fixed = _fixed_values(graph, head, values)
    child = _child(scratch, graph, paused, head, fixed | changed)
    await child.write(scratch.saver, job.thread_id)

    before, after = await scratch.tasks(paused.key), await scratch.tasks(child.key)
    successors = {(task.path, task.name): task for task in after}
    if successors.keys() != {(task.path, task.name) for task in before}:
        raise invalid("cannot_edit", cause="the edit would change which nodes run next")
    renamed: dict[str, str] = {}
    carried: list[Change] = []
    for task in before:
        successor = successors[task.path, task.name]
        renamed[task.id] = successor.id
        if writes := _carry(scratch, paused, head, task, successor, renamed):
            carried.append(NewWrites(child.key, successor.id, task_path_text(task.path), writes))
    carried += [
        NewWrites(child.key, task_id, "", [(channel, note)])
        for task_id, channel, note in head.pending_writes or ()
        if channel == channels.CALL_NOTES
    ]
    await checkpoints.write_all(carried, scratch.saver, job.thread_id)

    edited = await _read_back(scratch, graph, paused, child.key, values | changed)
    keyed = is_keyed_root(editable_fields(graph), values)
    added = [name for name in job.edits if keyed and name not in values[channels.ROOT]]
    return Amendment(child, carried, renamed, edited, added)


async def standalone_copy(
    scratch: ThreadReader, key: Key, parent: Paused, origin: str
) -> NewCheckpoint:
    """A copy of a checkpoint as the child of `parent`'s root head.

    It needs no blob of the store's, and replays none of its parent's writes.
    """
    graph, saved, values = scratch.root, await scratch.load(key), await scratch.values(key)
    root = parent.history.heads[0]
    step = (root.step or 0) + 1
    checkpoint = copy_checkpoint(saved.checkpoint)
    checkpoints.renew(checkpoint, step)
    replayed = {name: values[name] for name in values.keys() & _replayed_channels(graph, saved)}
    checkpoints.set_values(graph, scratch.saver, checkpoint, replayed)
    metadata: dict[str, Any] = channels.application_metadata(parent.job.metadata)
    metadata |= {"source": origin, "step": step, "parents": {}, channels.RUN_TAG: parent.job.run_id}
    versions = dict(checkpoint["channel_versions"])
    return NewCheckpoint(root.key, checkpoint, cast(CheckpointMetadata, metadata), versions)


def is_keyed_root(fields: dict[str, StateChannel], values: dict[str, Any]) -> bool:
    """Whether the whole state is a dict in one channel, as with `StateGraph(dict)`."""
    return ROOT in fields and isinstance(values.get(ROOT), dict)


@contextmanager
def blame(field: str) -> Iterator[None]:
    """Turn a Misfit into an Invalid that names the field at fault."""
    try:
        yield
    except Misfit as error:
        raise invalid("edit_refused", cause=error, field=field) from None


def changes_handed_call(old: Any, new: Any, arguments: list[Any]) -> bool:
    """Whether messages differ in a tool call that one of these Send arguments already holds."""
    before, after = _tool_calls(old), _tool_calls(new)
    changed = [call_id for call_id, call in before.items() if after.get(call_id) != call]
    handed = json.dumps(arguments) if changed else ""
    return any(json.dumps(call_id) in handed for call_id in changed)


def require_valid_model(schema: Any, values: dict[str, Any], changed: dict[str, Any]) -> None:
    """Raise if the edits break a pydantic state. LangGraph would save it, and fail each read."""
    if not (changed and is_subclass(schema, BaseModel)):
        return
    state = {name: v for name, v in (values | changed).items() if name in schema.model_fields}
    try:
        validate_by_name(schema, state)
    except ValidationError as error:
        # A required field that a later node fills is missing with or without the edit.
        faults = [f for f in error.errors() if f["type"] != "missing" or len(f["loc"]) > 1]
        if faults:
            name = next(iter(faults[0]["loc"]), None)
            reason = f"{name}: {faults[0]['msg']}" if name else explain(error)
            field = f"edits.{name}" if name in changed else ""
            raise invalid("edit_refused", cause=reason, field=field) from None


def edit_metadata(paused: Paused, stored: CheckpointMetadata) -> dict[str, Any]:
    """The application's own metadata and the run's tag. A `run_id` would make input be lost."""
    earlier = channels.application_metadata({**paused.job.metadata, **stored})
    return {**earlier, channels.RUN_TAG: paused.job.run_id}


def require_delta_history(graph: Graph, head: CheckpointTuple, paused: Paused) -> None:
    """Raise if a replayed channel lacks ancestors. It would read as shorter, with no error."""
    wanted = set(_replayed_channels(graph, head)) & head.checkpoint["channel_versions"].keys()
    for outline in paused.history.ancestry(paused.key):
        wanted = {name for name in wanted - outline.fields.keys() if name in outline.versions}
        if not wanted or outline.parent is None:
            return
    raise invalid(
        "cannot_edit", cause=f"the earlier checkpoints that hold {min(wanted)} are missing"
    )


def _require_editable(reader: ThreadReader, paused: Paused) -> Graph:
    """The paused graph, if a new checkpoint can carry all the work that was done at its head."""
    graph, outline = reader.graph_at(paused.key.ns), paused.history.outline(paused.key)
    if graph is None or outline is None:
        raise invalid(
            "cannot_edit", cause="the paused subgraph cannot be found in the loaded graph"
        )
    if not isinstance(graph, CompiledStateGraph):
        raise invalid("cannot_edit", cause="a functional API workflow has no state fields")
    if channels.START in outline.triggers:
        raise invalid("cannot_edit", cause="the run's input has not been applied yet")
    if paused.history.subgraph_heads(paused.key):
        raise invalid(
            "cannot_edit", cause="a subgraph that was called in this step would start again"
        )
    for task in paused.tasks:
        if task.kind == Kind.OUTSIDE:
            if any(write.channel != channels.RESUME for write in task.writes):
                raise invalid("cannot_edit", cause="an earlier update is stored on this checkpoint")
        elif not task.scheduled or task.write_to(channels.HANDLED):
            raise invalid(
                "cannot_edit", cause="@task calls or error handlers of this step would run again"
            )
    return graph


def _edited_channels(graph: Graph, paused: Paused, values: dict[str, Any]) -> dict[str, Any]:
    """The new value of each channel that the job edits."""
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
                changed[ROOT] = {**root, name: coerce(name, data, root.get(name), StateChannel())}
                _require_tool_calls_take_effect(root.get(name), changed[ROOT][name], paused)
            else:
                changed[name] = coerce(name, data, values.get(name), fields[name])
                _require_tool_calls_take_effect(values.get(name), changed[name], paused)
                _require_storable(name, changed[name], paused)
    if isinstance(graph, CompiledStateGraph):
        require_valid_model(graph.builder.state_schema, values, changed)
    return changed


def _send_position(paused: Paused) -> int:
    sends = [task for task in paused.released if task.kind == Kind.SEND and not task.finished]
    if len(sends) > 1 and isinstance(paused.job.at, Pause):
        sends = [task for task in sends if task.path == paused.job.at.task_path]
    if len(sends) != 1:
        raise Invalid("The pause is not at one Send, so it has no argument: edit the state.")
    return int(sends[0].path.rpartition(", ")[2])


def _edited_sends(graph: Graph, paused: Paused, sends: list[Send]) -> dict[str, Any]:
    position = _send_position(paused)
    send = sends[position]
    parts, data = members(send.arg), shown(send.arg)
    if parts is None:
        raise Invalid("The Send's argument has no fields to edit: decide without edits.")
    declared, argument = _argument_types(graph, send.node), send.arg
    for name, item in paused.job.argument_edits.items():
        with blame(f"argument_edits.{name}"):
            if name not in parts and name not in declared:
                raise Misfit(f"the argument has no field {name!r}")
            value = coerce(name, item, parts.get(name), StateChannel(declared.get(name, Any)))
            data = {**data, name: item}
            if isinstance(argument, dict) and (name in argument or name not in parts):
                argument = {**argument, name: value}
            else:
                argument = coerce("argument", data, argument, StateChannel())
    edited = with_argument(send, argument)
    return {SENDS: [*sends[:position], edited, *sends[position + 1 :]]}


def _argument_types(graph: Graph, node: str) -> dict[str, Any]:
    """The field types of a Send's argument, if its worker declares an input of its own."""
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
            raise invalid("overwritten", node=task.name, name=name, field=f"edits.{name}")


def _require_tool_calls_take_effect(old: Any, new: Any, paused: Paused) -> None:
    """Raise if a tool call is edited that a Send already holds, with its old arguments."""
    waiting = [task for task in paused.tasks if task.kind == Kind.SEND and not task.finished]
    if changes_handed_call(old, new, [plain(task.argument) for task in waiting]):
        raise Misfit(
            "the tool call is already scheduled, and would run with its original arguments. "
            "Change or reject it in the answer instead"
        )


def _tool_calls(value: Any) -> dict[str | None, Any]:
    messages = [m for m in value if isinstance(m, AIMessage)] if isinstance(value, list) else []
    return {call["id"]: shown(call) for message in messages for call in message.tool_calls}


def _require_storable(name: str, value: Any, paused: Paused) -> None:
    """Raise on a scalar that JSONB cannot hold, which is where Postgres keeps those."""
    row = paused.history.row(paused.key)
    unfit = (isinstance(value, str) and "\0" in value) or (
        isinstance(value, float) and not math.isfinite(value)
    )
    if unfit and row and row.body.codec == "jsonb":
        raise Misfit(f"Postgres cannot store a NUL, NaN or infinity in {name}")


def _child(
    scratch: ThreadReader,
    graph: Graph,
    paused: Paused,
    head: CheckpointTuple,
    values: dict[str, Any],
) -> NewCheckpoint:
    step = head.metadata["step"] + 1
    checkpoint = copy_checkpoint(head.checkpoint)
    checkpoints.renew(checkpoint, step)
    checkpoint["channel_values"] |= _as_stored(scratch, paused)
    checkpoints.set_values(graph, scratch.saver, checkpoint, values)
    metadata = edit_metadata(paused, head.metadata)
    metadata |= {"source": "update", "step": step, "parents": head.metadata.get("parents", {})}
    counters = cast(dict[str, Any], head.metadata.get(COUNTERS) or {})
    if counters := {name: count for name, count in counters.items() if name not in values}:
        metadata[COUNTERS] = counters
    new_versions = {name: checkpoint["channel_versions"][name] for name in values}
    return NewCheckpoint(paused.key, checkpoint, cast(CheckpointMetadata, metadata), new_versions)


def _as_stored(scratch: ThreadReader, paused: Paused) -> dict[str, Any]:
    """The head's values, packed, if loading would lose a class. Postgres does not rewrite them."""
    row = paused.history.row(paused.key)
    if row is None or row.body.codec == "jsonb" or not lost_objects(row.body, scratch.saver.serde):
        return {}
    return dict((verbatim(row.body) or {}).get("channel_values") or {})


def _as_asked(scratch: ThreadReader, paused: Paused, task: PregelTask) -> dict[str | None, Any]:
    """A task's questions by ID, packed, if loading would lose a class and so change them."""
    return {
        question.interrupt.id: verbatim_question(question.stored, question.position)
        for question in paused.standing.questions
        if question.task.id == task.id and lost_objects(question.stored, scratch.saver.serde)
    }


def _replayed_channels(graph: Graph, head: CheckpointTuple) -> list[str]:
    """The channels whose value is rebuilt from ancestors' writes."""
    return [
        name
        for name, channel in graph.channels.items()
        if name not in head.checkpoint["channel_values"]
        and isinstance(channel, DeltaChannel | BinaryOperatorAggregate)
        and (isinstance(channel, DeltaChannel) or name in head.checkpoint["channel_versions"])
    ]


def _fixed_values(graph: Graph, head: CheckpointTuple, values: dict[str, Any]) -> dict[str, Any]:
    """The values of the replayed channels that the head writes to, for the child to hold whole.

    Otherwise those writes would be replayed into the child, and then applied there again.
    """
    written = {channel for _, channel, _ in head.pending_writes or ()}
    replayed = written.intersection(_replayed_channels(graph, head))
    return {name: values[name] for name in replayed if name in values}


def _carry(
    scratch: ThreadReader,
    paused: Paused,
    head: CheckpointTuple,
    task: PregelTask,
    successor: PregelTask,
    renamed: dict[str, str],
) -> list[tuple[str, Any]]:
    """A finished task's outputs, or an unfinished one's answers, question and error."""
    writes = [(name, value) for by, name, value in head.pending_writes or () if by == task.id]
    if outputs := [write for write in writes if write[0] not in CONTROL_WRITES]:
        return outputs
    control = {name: value for name, value in writes if name in (ERROR, INTERRUPT, RESUME)}
    if INTERRUPT in control:
        asked = control[INTERRUPT]
        asked = asked if isinstance(asked, Sequence) else [asked]
        packed = _as_asked(scratch, paused, task)
        asked = [dataclasses.replace(i, value=packed.get(i.id, i.value)) for i in asked]
        answered = len(control.get(RESUME, ()))
        control[INTERRUPT] = [_reissue(paused, i, task, successor, answered) for i in asked]
        renamed |= {old.id: new.id for old, new in zip(asked, control[INTERRUPT], strict=True)}
    if any(task.id == released.id for released in paused.released):
        control.pop(ERROR, None)
        if paused.question and paused.question.crashed:
            control[RESUME] = control[RESUME][: paused.question.number]
    return list(control.items())


def _reissue(
    paused: Paused, asked: Interrupt[Any], task: PregelTask, successor: PregelTask, answered: int
) -> Interrupt[Any]:
    """The question, with the ID that it has in the new task.

    Older versions leave the count of answers out of the ID, and their owners rely on that.
    """
    for count in range(answered + 1):
        if asked.id == interrupt_id(paused.key.ns, task.name, task.id, count):
            new_id = interrupt_id(paused.key.ns, task.name, successor.id, count)
            return dataclasses.replace(asked, id=new_id)
    raise invalid(
        "cannot_edit",
        cause=f"the question comes from a graph inside {task.name} that keeps no state",
    )


async def _read_back(
    scratch: ThreadReader, graph: Graph, paused: Paused, key: Key, expected: dict[str, Any]
) -> dict[str, Any]:
    """The edited fields as they read back. Raises if any differs from what was written."""
    job, values = paused.job, await scratch.values(key)
    if SENDS in expected:
        values[SENDS] = (await scratch.load(key)).checkpoint["channel_values"][SENDS]
    for name, value in expected.items():
        if not equal(shown(values.get(name)), shown(value)):
            field = f"edits.{name}" if name in job.edits else ""
            raise Invalid(f"{name} would not read back as it was written.", field=field)
    state = values[channels.ROOT] if is_keyed_root(editable_fields(graph), values) else values
    edited = {name: shown(state[name]) for name in job.edits}
    for name in job.argument_edits:
        edited[f"argument.{name}"] = shown(values[SENDS][_send_position(paused)].arg)[name]
    return edited
