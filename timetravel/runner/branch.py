"""Starting a branch: a new child of the chosen checkpoint, with the fork's changes in it."""

import copy
import dataclasses
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Any, cast

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import Checkpoint, CheckpointMetadata, copy_checkpoint
from langgraph.checkpoint.base.id import uuid6
from langgraph.constants import END, START
from langgraph.graph.state import CompiledStateGraph

from timetravel.errors import Invalid, first_line
from timetravel.formats import channels
from timetravel.formats.channels import ROOT, SENDS
from timetravel.formats.history import RowHistory, inherited_writes, open_levels
from timetravel.formats.rows import Key

from .checkpoints import NewCheckpoint, ThreadReader, address, bind, renew, set_values
from .compat import Channel, Graph, blank_channel, load_channels, migrate_checkpoint, with_values
from .edit import COUNTERS, blame, changes_handed_call, is_keyed_root, require_valid_model
from .fields import StateChannel, editable_fields
from .nodes import code_of
from .protocol.forks import GOTO, Fork, ForkJob
from .savers.scratch import ExperimentSaver, fill, serializer_for
from .values import Misfit, coerce, has_mask, members, shown

_REMOVED: Any = object()


@dataclass(slots=True)
class Branch:
    """A thread on an experiment's saver. `first` is the checkpoint that the fork added to it."""

    reader: ThreadReader
    saver: ExperimentSaver
    history: RowHistory
    first: NewCheckpoint | None = None
    input: Any = None
    changes: dict[str, dict[str, Any]] = field(default_factory=dict)
    next: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    async def root_values(self) -> Any:
        head = await self.reader.head("")
        values = await self.reader.values(head) if head else {}
        return values.get(ROOT, values)


def load_branch(graph: Graph, job: ForkJob) -> Branch:
    """Put the job's rows on a new saver. The fork's start loses the writes of the original run."""
    history = RowHistory(job.checkpoints, job.writes)
    if job.start:
        levels = open_levels(history, job.start)
        for key in levels:
            _require_readable(history, key)
        kept = [write for key in history.rows for write in inherited_writes(history, levels, key)]
        job = dataclasses.replace(job, writes=kept)
    saver = fill(ExperimentSaver(serde=serializer_for(graph, job)), job)
    return Branch(ThreadReader(graph, saver, job.thread_id), saver, history)


async def start_branch(branch: Branch, job: ForkJob, start: Key, config: RunnableConfig) -> None:
    """Add the fork's first checkpoint.

    No node runs, but reducers do, and routers with `config` if the fork has an `as_node`.
    """
    reader, saver, fork = branch.reader, branch.saver, job.fork
    graph, saved = reader.graph_at(start.ns), await saver.aget_tuple(address(job.thread_id, *start))
    assert saved is not None
    if str(uuid6()) <= start.checkpoint_id:
        raise Invalid("The checkpoint is dated later than this machine's clock: correct the clock.")
    if fork.input is not None and start.ns:
        raise Invalid("New input restarts the whole graph: fork a top-level step.", field="input")
    if graph is None and (fork.fields or fork.reroutes):
        raise Invalid(
            "This subgraph cannot be found in the loaded graph, so it can only be replayed."
        )
    step = saved.metadata.get("step", -1) + 1
    child = copy_checkpoint(saved.checkpoint)
    metadata: dict[str, Any] = {**config["metadata"], "step": step, "source": "fork"}
    metadata["parents"] = saved.metadata.get("parents", {})
    if counters := cast(dict[str, Any], saved.metadata.get(COUNTERS)):
        metadata[COUNTERS] = counters
    if graph is not None:
        _migrate(graph, branch, start, saved.checkpoint, child)
        live = await load_channels(graph, child, saver, saved.config)
        before = {name: shown(value) for name, value in _values_of(graph, live).items()}
        old = _values_of(graph, {name: channel.copy() for name, channel in live.items()})
        changed = _rewritten(graph, live, fork)
        _note_sends(branch, job, child, old, changed)
        _apply_changes(graph, saver, child, changed, job)
        if counters:
            metadata[COUNTERS] = {k: v for k, v in counters.items() if k not in changed}
        branch.changes = _changes(job, before, changed)
        if changed or fork.as_node or fork.goto:
            metadata["source"] = "update"
    renew(child, step)
    first = NewCheckpoint(start, child, cast(CheckpointMetadata, metadata), {})
    if graph is not None and (fork.as_node or fork.goto):
        await _reroute(graph, reader, first, fork, config)
    branch.first = first = _with_stored_versions(first)
    await first.write(saver, job.thread_id)
    if fork.input is not None:
        branch.input = _typed_update(graph, fork.input, "input")
    await _find_next(branch, job, start, first.key)


def node_result(
    graph: Graph | None, node: str, data: Any
) -> tuple[list[tuple[str, Any]], list[str]]:
    """What a node writes that is given a result, and where it sends the run beside its edges."""
    if isinstance(data, dict) and GOTO in data:
        fields = {name: value for name, value in data.items() if name != GOTO}
        return _result_writes(graph, fields), _checked_route(graph, node, data[GOTO])
    writes = _result_writes(graph, data)
    if (isinstance(data, dict) or data is None) and (ends := own_routes(graph, node)):
        raise Invalid(
            f"{node} chooses what runs next, so its result has to say that too. "
            f'Add "{GOTO}" to it, with one of {", ".join(map(json.dumps, ends))}.',
            field="result",
        )
    return writes, []


async def _reroute(
    graph: Graph, reader: ThreadReader, first: NewCheckpoint, fork: Fork, config: RunnableConfig
) -> None:
    """Change what a new checkpoint runs next. It is not yet on the reader's saver."""
    part = "as_node" if fork.as_node else "goto"
    if not isinstance(graph, CompiledStateGraph):
        raise Invalid("A functional API workflow has no nodes to choose from.", field=part)
    if START in first.checkpoint["channel_values"]:
        raise Invalid("The run's input is not applied yet here: fork the next step.", field=part)
    nodes = [name for name in graph.nodes if name != START]
    _require_node(fork.as_node or START, [*nodes, START], "as_node")
    for name in fork.goto:
        _require_node(name, [*nodes, END], "goto")
    if fork.as_node:
        await _route_from(graph, await _with_checkpoint(reader, first), first, fork.as_node, config)
    if fork.goto:
        await _route_to(graph, await _with_checkpoint(reader, first), first, fork.goto)


def _require_node(name: str, nodes: list[str], part: str) -> None:
    if name not in nodes:
        close = get_close_matches(name, nodes, n=1)
        hint = f"Did you mean {close[0]}?" if close else f"There are: {', '.join(nodes)}."
        raise Invalid(f"There is no node named {name!r} at this level. {hint}", field=part)


def _with_stored_versions(new: NewCheckpoint) -> NewCheckpoint:
    """The checkpoint, to be saved with all its values. Other versions may be an ancestor's."""
    versions, values = new.checkpoint["channel_versions"], new.checkpoint["channel_values"]
    stored = {name: versions[name] for name in versions if name in values}
    return dataclasses.replace(new, new_versions=stored)


async def _with_checkpoint(reader: ThreadReader, first: NewCheckpoint) -> ThreadReader:
    """The thread with the checkpoint added, on a saver that is thrown away."""
    assert isinstance(reader.saver, ExperimentSaver)
    trial = ExperimentSaver(serde=reader.saver.serde)
    trial.counts = reader.saver.counts
    for name in ("storage", "writes", "blobs"):
        setattr(trial, name, copy.deepcopy(getattr(reader.saver, name)))
    await _with_stored_versions(first).write(trial, reader.thread_id)
    return ThreadReader(reader.root, trial, reader.thread_id)


async def _route_from(
    graph: Graph, trial: ThreadReader, first: NewCheckpoint, node: str, config: RunnableConfig
) -> None:
    """Take the routing that LangGraph gives when it follows a node's edges."""
    asked = with_values(config, trial.config(first.key)["configurable"])
    try:
        made = await bind(graph, trial.saver).aupdate_state(asked, None, as_node=node)
    except Exception as error:
        message = f"Following the edges of {node} raised {first_line(error)}."
        raise Invalid(message, field="as_node") from None
    saved = await trial.saver.aget_tuple(made)
    assert saved is not None
    routed, child = saved.checkpoint, first.checkpoint
    for name, version in routed["channel_versions"].items():
        if name == SENDS or channels.is_trigger(name):
            child["channel_versions"][name] = version
            child["channel_values"].pop(name, None)
            if name in routed["channel_values"]:
                child["channel_values"][name] = routed["channel_values"][name]
    child["versions_seen"] = routed["versions_seen"]


async def _route_to(
    graph: Graph, trial: ThreadReader, first: NewCheckpoint, nodes: list[str]
) -> None:
    """Make these the next nodes. Joins and deferred nodes that wait go on waiting."""
    values, versions = first.checkpoint["channel_values"], first.checkpoint["channel_versions"]
    due = [task.name for task in await trial.tasks(first.key) if task.path[0] == channels.PULL]
    version = trial.saver.get_next_version(max(versions.values()), None)
    for name in [SENDS, *(t for node in due for t in graph.nodes[node].triggers)]:
        if name in values:
            del values[name]
            versions[name] = version
    for name in (f"branch:to:{node}" for node in nodes if node != END):
        spec: Any = graph.channels[name]
        trigger = blank_channel(spec)
        trigger.update([None])
        trigger.finish()  # releases a deferred node
        values[name], versions[name] = trigger.checkpoint(), version


def _values_of(graph: Graph, live: Mapping[str, Channel]) -> dict[str, Any]:
    return {name: live[name].get() for name in editable_fields(graph) if live[name].is_available()}


def _rewritten(graph: Graph, live: Mapping[str, Channel], fork: Fork) -> dict[str, Any]:
    """The new value of each channel that the fork changes, or REMOVED. It alters `live`."""
    fields, values = editable_fields(graph), _values_of(graph, live)
    if fork.fields and not isinstance(graph, CompiledStateGraph):
        raise Invalid(
            "A functional API workflow has no state fields: replay it, or give new input."
        )
    changed: dict[str, Any] = {}
    for name, data in fork.edits.items():
        with blame(f"edits.{name}"):
            if is_keyed_root(fields, values):
                root = changed.get(ROOT, values[ROOT])
                changed[ROOT] = {**root, name: coerce(name, data, root.get(name), StateChannel())}
            else:
                changed[name] = coerce(name, data, values.get(name), _field(name, fields))
    for name, data in fork.updates.items():
        with blame(f"updates.{name}"):
            if not _field(name, fields).reducer:
                raise Misfit(f"{name} has no reducer, so it can only be set")
            if name in fork.edits:
                raise Misfit(f"{name} cannot be both set and passed through its reducer")
            update = _as_written(name, data, fields[name])
            try:
                live[name].update([update])
            except Exception as error:
                raise Misfit(f"the reducer of {name} raised {first_line(error)}") from None
            changed[name] = live[name].get()
    for name in fork.unset:
        with blame(f"unset.{name}"):
            if fork.fields.count(name) > 1:
                raise Misfit(f"{name} cannot be both changed and removed")
            if is_keyed_root(fields, values):
                changed[ROOT] = {
                    k: v for k, v in changed.get(ROOT, values[ROOT]).items() if k != name
                }
            else:
                _field(name, fields)
                blank = blank_channel(live[name])  # a reducer's field starts out empty
                changed[name] = blank.get() if blank.is_available() else _REMOVED
    if isinstance(graph, CompiledStateGraph):
        kept = {name: value for name, value in changed.items() if value is not _REMOVED}
        require_valid_model(graph.builder.state_schema, values, kept)
    return changed


def _as_written(name: str, data: Any, field: StateChannel) -> Any:
    """A value as a node would return it. A reducer may take another type than it gives."""
    if has_mask(data):
        raise Misfit(f"{name} holds a masked value, whose real one cannot be told: type it in full")
    try:
        return coerce(name, data, None, field)
    except Misfit:
        if not field.reducer:
            raise
        return data


def _typed_update(graph: Graph | None, data: Any, part: str) -> Any:
    """New input, or a node's result, with each field in its declared type."""
    fields = editable_fields(graph) if graph else {}
    if not fields or ROOT in fields:
        return data
    with blame(part):
        if not isinstance(data, dict):
            raise Misfit(f"the {part} must be an object of state fields")
        return {name: _as_written(name, item, _field(name, fields)) for name, item in data.items()}


def own_routes(graph: Graph | None, node: str) -> list[str]:
    """Where a node may send the run with `Command(goto=...)`. Empty if it leaves that to edges."""
    if not isinstance(graph, CompiledStateGraph) or node not in graph.builder.nodes:
        return []
    if ends := graph.builder.nodes[node].ends:
        return list(dict.fromkeys([*ends, END]))
    chooses = re.search(r"\bgoto\s*=", code_of(graph.nodes[node].bound))
    return [*graph.builder.nodes, END] if chooses else []


def _checked_route(graph: Graph | None, node: str, route: Any) -> list[str]:
    targets = route if isinstance(route, list) else [route]
    known = [*graph.nodes, END] if graph else targets
    for target in targets:
        if not isinstance(target, str) or target not in known or target == START:
            raise Invalid(f"{node} cannot go to {target!r}, which is no node.", field="result")
    return targets


def _result_writes(graph: Graph | None, data: Any) -> list[tuple[str, Any]]:
    if graph and graph.output_channels == END:  # an @entrypoint
        return [(END, data)]
    if ROOT in editable_fields(graph) if graph else not isinstance(data, dict):
        return [(ROOT, data)]
    return list(_typed_update(graph, data or {}, "result").items())


def _field(name: str, fields: dict[str, StateChannel]) -> StateChannel:
    if name not in fields:
        close = get_close_matches(name, fields, n=1)
        hint = f"did you mean {close[0]}" if close else f"there are {', '.join(fields)}"
        raise Misfit(f"this graph has no field {name!r} ({hint})")
    return fields[name]


def _require_readable(history: RowHistory, key: Key) -> None:
    outline = history.outline(key)
    if outline is None:
        raise Invalid("A checkpoint that this one lies inside is not in the archive.")
    if outline.problem:
        raise Invalid(f"Nothing can run from this checkpoint, as it is {outline.problem.reason}.")
    if history.rows[key].body.codec == "json":
        raise Invalid(
            "LangGraph.js or an early LangGraph wrote this thread, so it cannot run here."
        )
    wanted = set(outline.deltas)
    for earlier in history.ancestry(key):
        wanted = (wanted - earlier.fields.keys()) & earlier.versions.keys()
        if not wanted or earlier.parent is None:
            return
    raise Invalid(f"The earlier checkpoints that hold {min(wanted)} are not in the archive.")


def _migrate(graph: Graph, branch: Branch, key: Key, stored: Checkpoint, child: Checkpoint) -> None:
    """Bring a checkpoint to format 4. Before it, Sends were not kept among the channels."""
    if stored["v"] >= 4:
        return
    outline, serde = branch.history.outline(key), branch.saver.serde
    sends = stored.get("pending_sends")
    if outline and outline.sends is None and outline.parent:
        writes = sorted(branch.history.writes(outline.parent), key=lambda write: write.order)
        sends = [serde.loads_typed(write.value) for write in writes if write.channel == SENDS]
    cast(dict[str, Any], child)["pending_sends"] = sends
    migrate_checkpoint(graph, child)
    cast(dict[str, Any], child).pop("pending_sends", None)
    child["v"] = 4


def _apply_changes(
    graph: Graph, saver: ExperimentSaver, child: Checkpoint, changed: dict[str, Any], job: ForkJob
) -> None:
    values, versions = child["channel_values"], child["channel_versions"]
    waiting = members(values.get(START)) if isinstance(graph, CompiledStateGraph) else None
    replaced = {*job.fork.edits, *job.fork.unset}
    if waiting and waiting.keys() & replaced:
        # The run's input is applied next, and would be written over the edits.
        changed = changed | {START: {k: v for k, v in waiting.items() if k not in replaced}}
    set_values(graph, saver, child, changed)
    for name, value in changed.items():
        if value is _REMOVED:
            del values[name], versions[name]


def _changes(
    job: ForkJob, before: dict[str, Any], changed: dict[str, Any]
) -> dict[str, dict[str, Any]]:
    """Each changed field's "before" and "after". A side on which it is unset is left out."""
    after = {name: shown(value) for name, value in changed.items() if value is not _REMOVED}
    if ROOT in after and ROOT not in job.fork.fields:
        before, after = before[ROOT], after[ROOT]
    sides = {"before": before, "after": after}
    return {
        name: {side: values[name] for side, values in sides.items() if name in values}
        for name in job.fork.fields
    }


def _note_sends(
    branch: Branch, job: ForkJob, child: Checkpoint, old: dict[str, Any], changed: dict[str, Any]
) -> None:
    sends = child["channel_values"].get(SENDS)
    if not (sends and changed) or job.fork.reroutes:
        return
    arguments = [shown(send.arg) for send in sends]
    for name, value in changed.items():
        if changes_handed_call(old.get(name), value, arguments):
            raise Invalid(
                "The tool call is already scheduled, and would run with its original arguments. "
                "Fork as if the model's node had written the edit.",
                field=f"edits.{name}",
            )
    branch.notes.append(
        "The next nodes were sent their own arguments, and do not see edits to the state. To send "
        "them afresh, fork as if the node that sent them had written the values."
    )


async def _find_next(branch: Branch, job: ForkJob, start: Key, first: Key) -> None:
    """Note the next nodes. Raises if the graph lacks one, which LangGraph would silently drop."""
    reader, history = branch.reader, branch.history
    for key in open_levels(history, start):
        stored = [name for name in history.next_nodes(key) if name not in ("?", START)]
        found = stored
        if reader.graph_at(key.ns) is not None:
            tasks = await reader.tasks(first if key == start else key)
            found = [task.name for task in tasks]
            ids = {task.id for task in history.tasks(key) if task.scheduled and task.id}
            if key != start and not ids <= {task.id for task in tasks}:
                found = []
        lost = sorted(set(stored) - set(found))
        if lost and not (key == start and job.fork.reroutes):
            raise Invalid(
                f"This graph would not run the pending node {lost[0]!r}: it was renamed or "
                "rewired, or this is another graph. Choose the next node, or another graph."
            )
        if key == start:
            prefix = f"{channels.graph_path(key.ns)}|" if key.ns else ""
            branch.next = [START] if branch.input is not None else [prefix + n for n in found]
