"""An edit as a new child checkpoint that carries the paused step's work with it."""

import dataclasses
import datetime as dt
from collections.abc import Sequence
from typing import Any, cast

from langgraph.channels import BinaryOperatorAggregate
from langgraph.channels.delta import DeltaChannel
from langgraph.checkpoint.base import CheckpointMetadata, CheckpointTuple, copy_checkpoint
from langgraph.checkpoint.base.id import uuid6
from langgraph.checkpoint.serde.types import _DeltaSnapshot
from langgraph.pregel._algo import task_path_str
from langgraph.types import Interrupt, PregelTask

from timetravel.errors import Invalid
from timetravel.formats import channels
from timetravel.formats.arguments import edits_in_value
from timetravel.formats.channels import CONTROL_WRITES, ERROR, INTERRUPT, RESUME, SENDS
from timetravel.formats.rows import Key
from timetravel.formats.task_ids import interrupt_id

from .changes import Change, NewCheckpoint, NewWrites, address, write_all
from .classes import lost_objects, verbatim, verbatim_question
from .editing import (
    cannot_edit,
    edited_channels,
    edited_sends,
    is_keyed_root,
    require_editable,
    send_position,
)
from .fields import editable_fields
from .forms import equal, shown
from .loading import Graph
from .pauses import MOVED, Paused
from .reading import Reader
from .tools import require_fitting

COUNTERS = "counters_since_delta_snapshot"


@dataclasses.dataclass(frozen=True, slots=True)
class Amendment:
    """`renamed` gives the new ID of each task and interrupt. `edited` is in plain form."""

    checkpoint: NewCheckpoint
    carried: list[Change]
    renamed: dict[str, str]
    edited: dict[str, Any]
    added: list[str]  # keys that a state without a schema did not have


async def amend(scratch: Reader, paused: Paused) -> Amendment:
    """Apply the job's edits to the scratch copy, and check what reads back."""
    graph, job = require_editable(scratch, paused), paused.job
    head = await scratch.saver.aget_tuple(address(job.thread_id, *paused.key))
    if head is None:
        raise Invalid(MOVED)
    require_delta_history(graph, head, paused)
    values = await scratch.values(paused.key)
    changed = edited_channels(graph, paused, values)
    if job.argument_edits:
        changed |= edited_sends(graph, paused, head.checkpoint["channel_values"].get(SENDS, []))
    for name, value in changed.items():
        old = head.checkpoint["channel_values"][SENDS] if name == SENDS else values.get(name)
        calls = list(edits_in_value(shown(old), shown(value)))
        require_fitting(scratch.root, paused, calls, f"edits.{name}" if name in job.edits else "")
    settled = _settled_channels(graph, head, values)
    child = _child(scratch, graph, paused, head, settled | changed)
    await child.write(scratch.saver, job.thread_id)

    before, after = await scratch.tasks(paused.key), await scratch.tasks(child.key)
    successors = {(task.path, task.name): task for task in after}
    if successors.keys() != {(task.path, task.name) for task in before}:
        raise cannot_edit("the edit would change which nodes run next")
    renamed: dict[str, str] = {}
    carried: list[Change] = []
    for task in before:
        successor = successors[task.path, task.name]
        renamed[task.id] = successor.id
        if writes := _carry(scratch, paused, head, task, successor, renamed):
            carried.append(NewWrites(child.key, successor.id, task_path_str(task.path), writes))
    carried += [
        NewWrites(child.key, task_id, "", [(channel, note)])
        for task_id, channel, note in head.pending_writes or ()
        if channel == channels.CALL_NOTES
    ]
    await write_all(carried, scratch.saver, job.thread_id)

    edited = await _read_back(scratch, graph, paused, child.key, values | changed)
    keyed = is_keyed_root(editable_fields(graph), values)
    added = [name for name in job.edits if keyed and name not in values[channels.ROOT]]
    return Amendment(child, carried, renamed, edited, added)


def edit_metadata(paused: Paused, stored: CheckpointMetadata) -> dict[str, Any]:
    """The application's own metadata and the run's tag. A `run_id` would make input be lost."""
    earlier = channels.application_metadata({**paused.job.metadata, **stored})
    return {**earlier, channels.RUN_TAG: paused.job.run_id}


def _child(
    scratch: Reader, graph: Graph, paused: Paused, head: CheckpointTuple, values: dict[str, Any]
) -> NewCheckpoint:
    step = head.metadata["step"] + 1
    checkpoint = copy_checkpoint(head.checkpoint)
    checkpoint["id"] = str(uuid6(clock_seq=step))
    checkpoint["ts"] = dt.datetime.now(dt.UTC).isoformat()
    checkpoint["updated_channels"] = None
    checkpoint["channel_values"] |= _as_stored(scratch, paused)
    versions = checkpoint["channel_versions"]
    for name, value in values.items():
        delta = isinstance(graph.channels[name], DeltaChannel)
        checkpoint["channel_values"][name] = _DeltaSnapshot(value) if delta else value
        # Bumped from the highest, as LangGraph does, so that versions stay in order of time.
        versions[name] = scratch.saver.get_next_version(
            max(head.checkpoint["channel_versions"].values()), None
        )
    metadata = edit_metadata(paused, head.metadata)
    metadata |= {"source": "update", "step": step, "parents": head.metadata.get("parents", {})}
    counters = cast(dict[str, Any], head.metadata.get(COUNTERS) or {})
    if counters := {name: count for name, count in counters.items() if name not in values}:
        metadata[COUNTERS] = counters
    new_versions = {name: versions[name] for name in values}
    return NewCheckpoint(paused.key, checkpoint, cast(CheckpointMetadata, metadata), new_versions)


def _as_stored(scratch: Reader, paused: Paused) -> dict[str, Any]:
    """The head's values, packed, if loading would lose a class. Postgres does not rewrite them."""
    row = paused.history.row(paused.key)
    if row is None or row.body.codec == "jsonb" or not lost_objects(row.body, scratch.saver.serde):
        return {}
    return dict((verbatim(row.body) or {}).get("channel_values") or {})


def _as_asked(scratch: Reader, paused: Paused, task: PregelTask) -> dict[str | None, Any]:
    """Likewise the task's questions, by ID. One that lost a class would count as a new question."""
    return {
        question.interrupt.id: verbatim_question(question.stored, question.position)
        for question in paused.standing.questions
        if question.task.id == task.id and lost_objects(question.stored, scratch.saver.serde)
    }


def replayed_channels(graph: Graph, head: CheckpointTuple) -> list[str]:
    """The channels whose value is rebuilt from ancestors' writes."""
    return [
        name
        for name, channel in graph.channels.items()
        if name not in head.checkpoint["channel_values"]
        and isinstance(channel, DeltaChannel | BinaryOperatorAggregate)
        and (isinstance(channel, DeltaChannel) or name in head.checkpoint["channel_versions"])
    ]


def _settled_channels(
    graph: Graph, head: CheckpointTuple, values: dict[str, Any]
) -> dict[str, Any]:
    """Writes at the head would be replayed into the child, and then applied there again."""
    written = {channel for _, channel, _ in head.pending_writes or ()}
    replayed = written.intersection(replayed_channels(graph, head))
    return {name: values[name] for name in replayed if name in values}


def require_delta_history(graph: Graph, head: CheckpointTuple, paused: Paused) -> None:
    """With ancestors missing, such a channel reads as shorter than it is, with no error."""
    wanted = set(replayed_channels(graph, head)) & head.checkpoint["channel_versions"].keys()
    for outline in paused.history.ancestry(paused.key):
        wanted = {name for name in wanted - outline.fields.keys() if name in outline.versions}
        if not wanted or outline.parent is None:
            return
    raise cannot_edit(f"the earlier checkpoints that hold {min(wanted)} are missing")


def _carry(
    scratch: Reader,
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
    """Older versions leave the count of answers out of the ID, and their owners rely on that."""
    for count in range(answered + 1):
        if asked.id == interrupt_id(paused.key.ns, task.name, task.id, count):
            new_id = interrupt_id(paused.key.ns, task.name, successor.id, count)
            return dataclasses.replace(asked, id=new_id)
    raise cannot_edit(f"the question comes from a graph inside {task.name} that keeps no state")


async def _read_back(
    scratch: Reader, graph: Graph, paused: Paused, key: Key, expected: dict[str, Any]
) -> dict[str, Any]:
    job, values = paused.job, await scratch.values(key)
    saved = await scratch.saver.aget_tuple(address(job.thread_id, *key))
    if saved and SENDS in expected:
        values[SENDS] = saved.checkpoint["channel_values"][SENDS]
    for name, value in expected.items():
        if not equal(shown(values.get(name)), shown(value)):
            field = f"edits.{name}" if name in job.edits else ""
            raise Invalid(f"{name} would not read back as it was written.", field=field)
    state = values[channels.ROOT] if is_keyed_root(editable_fields(graph), values) else values
    edited = {name: shown(state[name]) for name in job.edits}
    for name in job.argument_edits:
        edited[f"argument.{name}"] = shown(values[SENDS][send_position(paused)].arg)[name]
    return edited
