"""Starting a branch: a new child of the chosen checkpoint, with the fork's changes in it."""

import dataclasses
import datetime as dt
from dataclasses import dataclass, field
from typing import Any, cast

from langchain_core.runnables import RunnableConfig
from langgraph.channels.delta import DeltaChannel
from langgraph.checkpoint.base import Checkpoint, CheckpointMetadata, copy_checkpoint
from langgraph.checkpoint.base.id import uuid6
from langgraph.checkpoint.serde.types import _DeltaSnapshot
from langgraph.graph.state import CompiledStateGraph
from langgraph.pregel._checkpoint import achannels_from_checkpoint

from timetravel.errors import Invalid
from timetravel.formats import channels
from timetravel.formats.branches import RowHistory, inherited_writes, open_levels
from timetravel.formats.channels import ROOT, SENDS, START
from timetravel.formats.rows import Key

from .amending import COUNTERS
from .bench import Bench, with_held_versions
from .changes import NewCheckpoint, address
from .editing import changes_handed_call
from .forks import ForkJob
from .forms import members, shown
from .loading import Graph
from .reading import Reader
from .rerouting import reroute
from .rewriting import REMOVED, rewritten, typed_update, values_of
from .scratch import fill, serializer_for


@dataclass(slots=True)
class Branch:
    """A thread on the bench. `first` is the checkpoint that the fork added to it."""

    reader: Reader
    bench: Bench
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
    history = RowHistory(job.checkpoints, job.writes)
    if job.start:
        levels = open_levels(history, job.start)
        for key in levels:
            _require_readable(history, key)
        kept = [write for key in history.rows for write in inherited_writes(history, levels, key)]
        job = dataclasses.replace(job, writes=kept)
    bench = fill(Bench(serde=serializer_for(graph, job)), job)
    bench.counts = any(isinstance(place[3], int) for place in bench.blobs)
    return Branch(Reader(graph, bench, job.thread_id), bench, history)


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


async def start_branch(branch: Branch, job: ForkJob, start: Key, config: RunnableConfig) -> None:
    """No node runs, but reducers do, and routers with `config` if the fork has an `as_node`."""
    reader, bench, fork = branch.reader, branch.bench, job.fork
    graph, saved = reader.graph_at(start.ns), await bench.aget_tuple(address(job.thread_id, *start))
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
        live, _ = await achannels_from_checkpoint(
            graph.channels, child, saver=bench, config=saved.config
        )
        before = {name: shown(value) for name, value in values_of(graph, live).items()}
        old = values_of(graph, {name: channel.copy() for name, channel in live.items()})
        changed = rewritten(graph, live, fork)
        _note_sends(branch, job, child, old, changed)
        _set_values(graph, bench, child, changed, job)
        if counters:
            metadata[COUNTERS] = {k: v for k, v in counters.items() if k not in changed}
        branch.changes = _changes(job, before, changed)
        if changed or fork.as_node or fork.goto:
            metadata["source"] = "update"
    child["id"], child["ts"] = str(uuid6(clock_seq=step)), dt.datetime.now(dt.UTC).isoformat()
    child["updated_channels"] = None
    first = NewCheckpoint(start, child, cast(CheckpointMetadata, metadata), {})
    if graph is not None and (fork.as_node or fork.goto):
        await reroute(graph, reader, first, fork, config)
    branch.first = first = with_held_versions(first)
    await first.write(bench, job.thread_id)
    if fork.input is not None:
        branch.input = typed_update(graph, fork.input, "input")
    await _find_next(branch, job, start, first.key)


def _migrate(graph: Graph, branch: Branch, key: Key, stored: Checkpoint, child: Checkpoint) -> None:
    """Before format 4, Sends were kept beside the channels, or in the parent's writes."""
    if stored["v"] >= 4:
        return
    outline, serde = branch.history.outline(key), branch.bench.serde
    sends = stored.get("pending_sends")
    if outline and outline.sends is None and outline.parent:
        writes = sorted(branch.history.writes(outline.parent), key=lambda write: write.order)
        sends = [serde.loads_typed(write.value) for write in writes if write.channel == SENDS]
    cast(dict[str, Any], child)["pending_sends"] = sends
    graph._migrate_checkpoint(child)
    cast(dict[str, Any], child).pop("pending_sends", None)
    child["v"] = 4


def _set_values(
    graph: Graph, bench: Bench, child: Checkpoint, changed: dict[str, Any], job: ForkJob
) -> None:
    values, versions = child["channel_values"], child["channel_versions"]
    waiting = members(values.get(START)) if isinstance(graph, CompiledStateGraph) else None
    replaced = {*job.fork.edits, *job.fork.unset}
    if waiting and waiting.keys() & replaced:
        # The run's input is applied next, and would be written over the edits.
        changed = changed | {START: {k: v for k, v in waiting.items() if k not in replaced}}
    highest = max(versions.values(), default=None)
    for name, value in changed.items():
        delta = isinstance(graph.channels[name], DeltaChannel)
        values[name] = _DeltaSnapshot(value) if delta else value
        versions[name] = bench.get_next_version(highest, None)
        if value is REMOVED:
            del values[name], versions[name]


def _changes(
    job: ForkJob, before: dict[str, Any], changed: dict[str, Any]
) -> dict[str, dict[str, Any]]:
    """A field that was unset has no "before", and one that is removed has no "after"."""
    after = {name: shown(value) for name, value in changed.items() if value is not REMOVED}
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
                "Fork as if the model's node had written the edit (as_node).",
                field=f"edits.{name}",
            )
    branch.notes.append(
        "The next nodes were sent their own arguments, and do not see edits to the state. To send "
        "them afresh, fork as if the node that sent them had written the values."
    )


async def _find_next(branch: Branch, job: ForkJob, start: Key, first: Key) -> None:
    """LangGraph drops a pending task that the code no longer has, and reports success."""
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
            prefix = f"{channels.graph_path(key.ns)}|" * bool(key.ns)
            branch.next = [START] if branch.input is not None else [prefix + n for n in found]
