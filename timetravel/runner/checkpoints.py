"""Reading checkpoints as the loaded graph sees them, and making new ones."""

from __future__ import annotations  # `Interrupt` is generic only in new versions

import copy
import datetime as dt
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    WRITES_IDX_MAP,
    BaseCheckpointSaver,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
)
from langgraph.checkpoint.base.id import uuid6
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.types import Interrupt, PregelTask, StateSnapshot
from pydantic import ValidationError

from timetravel.errors import Invalid
from timetravel.formats import channels
from timetravel.formats.rows import CheckpointRow, Encoded, Key, WriteRow

from .compat import Graph, stored_form, with_saver
from .error_codes import invalid
from .fields import levels
from .pauses import Paused
from .values import explain

Saver = BaseCheckpointSaver[Any]
Writes = Sequence[tuple[str, Any]]


def address(thread_id: str, ns: str, checkpoint_id: str | None = None) -> RunnableConfig:
    """The config of a checkpoint or, with no ID, of a namespace's head."""
    pinned = {"checkpoint_id": checkpoint_id} if checkpoint_id else {}
    return {"configurable": {"thread_id": thread_id, "checkpoint_ns": ns, **pinned}}


@dataclass(frozen=True, slots=True)
class NewCheckpoint:
    """A checkpoint to write. It is worked out on a scratch copy, and written alike to a store."""

    parent: Key
    checkpoint: Checkpoint
    metadata: CheckpointMetadata
    new_versions: ChannelVersions

    @property
    def key(self) -> Key:
        return Key(self.parent.ns, self.checkpoint["id"])

    async def write(self, saver: Saver, thread_id: str) -> None:
        parent = address(thread_id, *self.parent)
        await saver.aput(parent, self.checkpoint, self.metadata, self.new_versions)


@dataclass(frozen=True, slots=True)
class NewWrites:
    """A task's writes to add. A batch of only control channels replaces the rows of those."""

    key: Key
    task_id: str
    task_path: str
    writes: list[tuple[str, Any]]

    async def write(self, saver: Saver, thread_id: str) -> None:
        config = address(thread_id, *self.key)
        await saver.aput_writes(config, self.writes, self.task_id, self.task_path)


Change = NewCheckpoint | NewWrites


async def write_all(changes: Iterable[Change], saver: Saver, thread_id: str) -> None:
    for change in changes:
        await change.write(saver, thread_id)


def renew(checkpoint: Checkpoint, step: int) -> None:
    """Turn a copy of a checkpoint into a new one, with an ID and a time of its own."""
    checkpoint["id"] = str(uuid6(clock_seq=step))
    checkpoint["ts"] = dt.datetime.now(dt.timezone.utc).isoformat()
    checkpoint["updated_channels"] = None


def set_values(graph: Graph, saver: Saver, checkpoint: Checkpoint, values: dict[str, Any]) -> None:
    """Put whole values into a new checkpoint. No reducer runs."""
    versions = checkpoint["channel_versions"]
    # Bumped from the highest, as LangGraph does, so that versions stay in order of time.
    highest = max(versions.values(), default=None)
    for name, value in values.items():
        checkpoint["channel_values"][name] = stored_form(graph.channels[name], value)
        versions[name] = saver.get_next_version(highest, None)


def bind(graph: Graph, saver: Saver) -> Graph:
    """A copy of the graph on another saver.

    `graph.copy` would lose the serializer's allowlist, and recompiling the breakpoints.
    """
    bound = copy.copy(graph)
    bound.checkpointer = saver
    return bound


def unvalidated(graph: Graph, saver: Saver) -> Graph:
    """As `bind`, but only to read: it skips building each node's input, which pydantic may fail."""
    bound = bind(graph, saver)
    bound.nodes = {name: node.copy({"mapper": None}) for name, node in graph.nodes.items()}
    return bound


@dataclass(frozen=True, slots=True)
class ThreadReader:
    """Reads one thread from one saver, through the loaded graph."""

    root: Graph
    saver: Saver
    thread_id: str

    def graph_at(self, ns: str) -> Graph | None:
        """The graph of a namespace. None if it cannot be found, as for a node's second call."""
        if any(step.isdigit() for step in ns.split("|")):
            return None
        return levels(self.root).get(channels.graph_path(ns))

    def config(self, key: Key) -> RunnableConfig:
        """The config under which the root graph, or a subgraph, finds a checkpoint here."""
        return with_saver(address(self.thread_id, *key), self.saver)

    async def load(self, key: Key) -> CheckpointTuple:
        saved = await self.saver.aget_tuple(address(self.thread_id, *key))
        if saved is None:
            raise invalid("moved")
        return saved

    async def snapshot(self, key: Key) -> StateSnapshot | None:
        if (graph := self.graph_at(key.ns)) is None:
            return None
        return await unvalidated(graph, self.saver).aget_state(self.config(key))

    async def tasks(self, key: Key) -> tuple[PregelTask, ...]:
        snapshot = await self.snapshot(key)
        return snapshot.tasks if snapshot else ()

    async def values(self, key: Key) -> dict[str, Any]:
        """The state by channel, before any pending write is applied."""
        graph, snapshot = self.graph_at(key.ns), await self.snapshot(key)
        if graph is None or snapshot is None:
            return {}
        single = graph.stream_channels_asis
        return {single: snapshot.values} if isinstance(single, str) else dict(snapshot.values)

    async def head(self, ns: str) -> Key | None:
        saved = await self.saver.aget_tuple(address(self.thread_id, ns))
        return Key(ns, saved.checkpoint["id"]) if saved else None

    async def writes(self, key: Key) -> list[tuple[str, str, Any]]:
        saved = await self.saver.aget_tuple(address(self.thread_id, *key))
        return list(saved.pending_writes or ()) if saved else []

    async def open_questions(self, key: Key) -> list[Interrupt[Any]]:
        return open_questions(await self.writes(key))


def open_questions(writes: Sequence[tuple[str, str, Any]]) -> list[Interrupt[Any]]:
    """The interrupts of a checkpoint's unfinished tasks, each once."""
    finished = {task for task, name, _ in writes if name not in channels.CONTROL_WRITES}
    asked = {
        question.id: question
        for task, name, value in writes
        if name == channels.INTERRUPT and task not in (*finished, channels.NULL_TASK)
        for question in (value if isinstance(value, Sequence) else [value])
    }
    return list(asked.values())


async def require_stored_tasks(reader: ThreadReader, paused: Paused) -> None:
    """Raise if the graph lacks a pending task. LangGraph would drop it, and report success."""
    for key in paused.standing.heads:
        if reader.graph_at(key.ns) is None:
            continue
        known = await reader.tasks(key)
        for task in paused.history.tasks(key):
            unnamed = task.name in (None, channels.START)
            if task.scheduled and not any(
                task.id == other.id if task.id else unnamed or task.name == other.name
                for other in known
            ):
                raise Invalid(
                    f"The loaded graph would not run the pending node {task.name!r}: it was "
                    "renamed or rewired, or this is another graph. Load the code that paused it."
                )


async def require_valid_input(reader: ThreadReader, key: Key) -> None:
    """Raise if pydantic rejects the state, so that the next nodes could not start."""
    if (graph := reader.graph_at(key.ns)) is None:
        return
    try:
        await bind(graph, reader.saver).aget_state(reader.config(key))
    except ValidationError as error:
        raise Invalid(
            f"The next node cannot start, as the state is not valid ({explain(error)}): "
            "correct that field with an edit."
        ) from None


def require_answerable(reader: ThreadReader, paused: Paused) -> None:
    """Raise if the question is from a subgraph without checkpoints, whose IDs change each time."""
    graph = reader.graph_at(paused.key.ns)
    name = paused.question.task.name if paused.question else None
    node = graph.nodes.get(name) if graph and name else None
    if node and getattr(node.bound, "checkpointer", None) is False:
        raise Invalid(
            f"The question comes from {name}, a subgraph that keeps no state, so no answer can be "
            "addressed to it: compile it without checkpointer=False."
        )


def place_of(config: RunnableConfig) -> tuple[str, str, str]:
    """The thread, namespace and checkpoint that a config names."""
    values = config["configurable"]
    ns, checkpoint_id = values.get("checkpoint_ns"), values.get("checkpoint_id")
    return str(values["thread_id"]), ns or "", str(checkpoint_id or "")


def only_control(writes: Writes) -> bool:
    """Whether a batch has only control writes. Savers let such a batch replace its rows."""
    return all(channel in WRITES_IDX_MAP for channel, _ in writes)


def checkpoint_row(
    serde: SerializerProtocol,
    parent: tuple[str, str, str],
    checkpoint: Checkpoint,
    metadata: Mapping[str, Any],
) -> CheckpointRow:
    """A checkpoint as a row. Each channel is encoded alone, so an unreadable one hides no other."""
    thread_id, ns, parent_id = parent
    values = dict(checkpoint["channel_values"])
    return CheckpointRow(
        thread_id,
        ns,
        checkpoint["id"],
        parent_id or None,
        _encode(serde, {**checkpoint, "channel_values": {}}),
        _encode_metadata(metadata),
        {name: _encode(serde, value) for name, value in values.items()},
    )


def write_rows(
    serde: SerializerProtocol,
    place: tuple[str, str, str],
    writes: Writes,
    task_id: str,
    task_path: str,
    *,
    ranked: bool,
) -> list[WriteRow]:
    """A batch of writes as rows, numbered by their position, as savers do but never tell.

    `ranked` counts only the ordinary writes, which a reader of the saver can do too.
    """
    rows, ranks = [], count()
    for position, (channel, value) in enumerate(writes):
        idx = WRITES_IDX_MAP.get(channel) or (next(ranks) if ranked else position)
        rows.append(WriteRow(*place, task_id, idx, task_path, channel, _encode(serde, value)))
    return rows


def _encode(serde: SerializerProtocol, value: Any) -> Encoded:
    codec, data = serde.dumps_typed(value)
    return Encoded(codec, bytes(data))


def _encode_metadata(metadata: Mapping[str, Any]) -> Encoded:
    """Metadata in the clear, as LangGraph's database savers keep it."""
    try:
        return Encoded("json", json.dumps(metadata).encode())
    except TypeError:
        return _encode(JsonPlusSerializer(), metadata)
