"""A stored checkpoint as the loaded graph sees it."""

import copy
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph._internal._constants import CONFIG_KEY_CHECKPOINTER
from langgraph.checkpoint.base import (
    BaseCheckpointSaver,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
)
from langgraph.types import PregelTask, StateSnapshot
from pydantic import ValidationError

from timetravel.errors import Invalid
from timetravel.formats import channels
from timetravel.formats.rows import Key

from .fields import levels
from .loader import Graph
from .pauses import Paused
from .values import explain

# MERGED: Rows to write. They are worked out on a scratch copy, then written alike to the live
# store.

Saver = BaseCheckpointSaver[Any]


def address(thread_id: str, ns: str, checkpoint_id: str | None = None) -> RunnableConfig:
    """The config of a checkpoint or, with no ID, of a namespace's head."""
    pinned = {"checkpoint_id": checkpoint_id} if checkpoint_id else {}
    return {"configurable": {"thread_id": thread_id, "checkpoint_ns": ns, **pinned}}


@dataclass(frozen=True, slots=True)
class NewCheckpoint:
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
    """A batch that holds only control channels replaces the task's rows for those channels."""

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


def bind(graph: Graph, saver: Saver) -> Graph:
    """`graph.copy` would lose the serializer's allowlist, and recompiling the breakpoints."""
    bound = copy.copy(graph)
    bound.checkpointer = saver
    return bound


def unvalidated(graph: Graph, saver: Saver) -> Graph:
    """For reading only. LangGraph builds each next node's input, and raises if pydantic does."""
    bound = bind(graph, saver)
    bound.nodes = {name: node.copy({"mapper": None}) for name, node in graph.nodes.items()}
    return bound


@dataclass(frozen=True, slots=True)
class ThreadReader:
    """One thread on one saver."""

    root: Graph
    saver: Saver
    thread_id: str

    def graph_at(self, ns: str) -> Graph | None:
        """None for a subgraph that cannot be found, as when it is not its node's first call."""
        if any(step.isdigit() for step in ns.split("|")):
            return None
        return levels(self.root).get(channels.graph_path(ns))

    async def snapshot(self, key: Key) -> StateSnapshot | None:
        if (graph := self.graph_at(key.ns)) is None:
            return None
        config = address(self.thread_id, *key)
        config["configurable"][CONFIG_KEY_CHECKPOINTER] = self.saver
        return await unvalidated(graph, self.saver).aget_state(config)

    async def tasks(self, key: Key) -> tuple[PregelTask, ...]:
        snapshot = await self.snapshot(key)
        return snapshot.tasks if snapshot else ()

    async def values(self, key: Key) -> dict[str, Any]:
        """By channel, before any pending write is applied."""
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


async def require_stored_tasks(reader: ThreadReader, paused: Paused) -> None:
    """LangGraph drops a pending task that the code no longer has, and reports success."""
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
    """The nodes that are next cannot start while pydantic rejects the state."""
    if (graph := reader.graph_at(key.ns)) is None:
        return
    config = address(reader.thread_id, *key)
    config["configurable"][CONFIG_KEY_CHECKPOINTER] = reader.saver
    try:
        await bind(graph, reader.saver).aget_state(config)
    except ValidationError as error:
        raise Invalid(
            f"The next node cannot start, as the state is not valid ({explain(error)}): "
            "correct that field with an edit."
        ) from None


def require_answerable(reader: ThreadReader, paused: Paused) -> None:
    """A subgraph without checkpoints starts afresh, and asks under a new ID each time."""
    graph = reader.graph_at(paused.key.ns)
    name = paused.question.task.name if paused.question else None
    node = graph.nodes.get(name) if graph and name else None
    if node and getattr(node.bound, "checkpointer", None) is False:
        raise Invalid(
            f"The question comes from {name}, a subgraph that keeps no state, so no answer can be "
            "addressed to it: compile it without checkpointer=False."
        )
