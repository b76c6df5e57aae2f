"""Changing what a new checkpoint runs next."""

import copy
from difflib import get_close_matches
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph._internal._constants import CONFIG_KEY_CHECKPOINTER
from langgraph._internal._typing import MISSING
from langgraph.constants import END
from langgraph.graph.state import CompiledStateGraph

from timetravel.errors import Invalid, first_line
from timetravel.formats import channels

from .bench import Bench, with_held_versions
from .changes import NewCheckpoint, address
from .forks import Fork
from .loading import Graph
from .reading import Reader, bind


async def reroute(
    graph: Graph, reader: Reader, first: NewCheckpoint, fork: Fork, config: RunnableConfig
) -> None:
    """Alters the checkpoint, which is not yet on the reader's saver."""
    part = "as_node" if fork.as_node else "goto"
    if not isinstance(graph, CompiledStateGraph):
        raise Invalid("A functional API workflow has no nodes to choose from.", field=part)
    if channels.START in first.checkpoint["channel_values"]:
        raise Invalid("The run's input is not applied yet here: fork the next step.", field=part)
    nodes = [name for name in graph.nodes if name != channels.START]
    require_node(fork.as_node or channels.START, [*nodes, channels.START], "as_node")
    for name in fork.goto:
        require_node(name, [*nodes, END], "goto")
    if fork.as_node:
        await _route_from(graph, await _trial(reader, first), first, fork.as_node, config)
    if fork.goto:
        await _route_to(graph, await _trial(reader, first), first, fork.goto)


def require_node(name: str, nodes: list[str], part: str) -> None:
    if name not in nodes:
        close = get_close_matches(name, nodes, n=1)
        hint = f"Did you mean {close[0]}?" if close else f"There are: {', '.join(nodes)}."
        raise Invalid(f"There is no node named {name!r} at this level. {hint}", field=part)


async def _trial(reader: Reader, first: NewCheckpoint) -> Reader:
    """The thread with the checkpoint added, on a bench that is thrown away."""
    assert isinstance(reader.saver, Bench)
    trial = Bench(serde=reader.saver.serde)
    trial.counts = reader.saver.counts
    for name in ("storage", "writes", "blobs"):
        setattr(trial, name, copy.deepcopy(getattr(reader.saver, name)))
    await with_held_versions(first).write(trial, reader.thread_id)
    return Reader(reader.root, trial, reader.thread_id)


async def _route_from(
    graph: Graph, trial: Reader, first: NewCheckpoint, node: str, config: RunnableConfig
) -> None:
    """LangGraph follows the node's edges, and only the routing of its result is taken."""
    place = address(trial.thread_id, *first.key)["configurable"]
    place[CONFIG_KEY_CHECKPOINTER] = trial.saver
    asked: RunnableConfig = {**config, "configurable": {**config["configurable"], **place}}
    try:
        made = await bind(graph, trial.saver).aupdate_state(asked, None, as_node=node)
    except Exception as error:
        message = f"Following the edges of {node} raised {first_line(error)}."
        raise Invalid(message, field="as_node") from None
    saved = await trial.saver.aget_tuple(made)
    assert saved is not None
    routed, child = saved.checkpoint, first.checkpoint
    for name, version in routed["channel_versions"].items():
        if name == channels.SENDS or channels.is_trigger(name):
            child["channel_versions"][name] = version
            child["channel_values"].pop(name, None)
            if name in routed["channel_values"]:
                child["channel_values"][name] = routed["channel_values"][name]
    child["versions_seen"] = routed["versions_seen"]


async def _route_to(graph: Graph, trial: Reader, first: NewCheckpoint, nodes: list[str]) -> None:
    """Joins and deferred nodes that are still waiting go on waiting."""
    values, versions = first.checkpoint["channel_values"], first.checkpoint["channel_versions"]
    due = [task.name for task in await trial.tasks(first.key) if task.path[0] == channels.PULL]
    version = trial.saver.get_next_version(max(versions.values()), None)
    for name in [channels.SENDS, *(t for node in due for t in graph.nodes[node].triggers)]:
        if name in values:
            del values[name]
            versions[name] = version
    for name in (f"branch:to:{node}" for node in nodes if node != END):
        spec: Any = graph.channels[name]
        trigger = spec.from_checkpoint(MISSING)
        trigger.update([None])
        trigger.finish()  # releases a deferred node
        values[name], versions[name] = trigger.checkpoint(), version
