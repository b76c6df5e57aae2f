"""A new live head that is a copy of another checkpoint: a rollback, or an adopted result."""

import datetime as dt
from dataclasses import replace
from typing import Any, cast

from langgraph.channels.delta import DeltaChannel
from langgraph.checkpoint.base import CheckpointMetadata, CheckpointTuple, copy_checkpoint
from langgraph.checkpoint.base.id import uuid6
from langgraph.checkpoint.serde.types import _DeltaSnapshot

from timetravel.errors import Invalid
from timetravel.formats.channels import RUN_TAG, application_metadata
from timetravel.formats.rows import Key
from timetravel.runner.protocol.jobs import LiveJob
from timetravel.runner.savers.scratch import fill_scratch, serializer_for

from .checkpoints import NewCheckpoint, ThreadReader, address, require_stored_tasks
from .dry_run import Plan, require_later_clock
from .edit import amend, replayed_channels, require_delta_history
from .fields import levels
from .loader import Graph
from .pauses import MOVED, Paused, find_head


async def rehearse_replacement(
    graph: Graph, job: LiveJob, *, becomes: LiveJob, adopts: bool
) -> Plan:
    """One checkpoint is all that is written, so a crash leaves the old head or the new one.

    A rollback's copy is the child of its target. LangGraph's own `__copy__` makes a sibling, which
    hides the node that ran last, and with it a breakpoint that is declared after that node.
    """
    _require_one_namespace(graph)
    both = replace(job, checkpoints=[*job.checkpoints, *becomes.checkpoints])
    live, other, serde = find_head(job), find_head(becomes), serializer_for(graph, both)
    require_later_clock(job)
    scratch = ThreadReader(graph, fill_scratch(becomes, serde), job.thread_id)
    await require_stored_tasks(scratch, other)
    require_delta_history(graph, await load_checkpoint(scratch, other.key), other)
    if adopts and await scratch.tasks(other.key):
        raise Invalid("The thread's own graph would run more nodes from the experiment's result.")
    plan, key = Plan(live, serde, {}, abandons=True), other.key
    if becomes.edits:
        amendment = await amend(scratch, other)
        key, plan.edited, plan.added = amendment.checkpoint.key, amendment.edited, amendment.added
    head = await standalone_copy(
        scratch, key, live if adopts else other, "update" if adopts else "fork"
    )
    plan.changes, plan.heads = [head], {"": head.key.checkpoint_id}
    plan.next = sorted(task.name for task in await scratch.tasks(key))
    return plan


def _require_one_namespace(graph: Graph) -> None:
    for path, level in levels(graph).items():
        if path and level.checkpointer is True:
            raise Invalid(
                f"The subgraph {path} keeps its own state (checkpointer=True), which would stay as "
                "it is now. Try the change in a fork, or edit the state instead."
            )


async def load_checkpoint(scratch: ThreadReader, key: Key) -> CheckpointTuple:
    saved = await scratch.saver.aget_tuple(address(scratch.thread_id, *key))
    if saved is None:
        raise Invalid(MOVED)
    return saved


async def standalone_copy(
    scratch: ThreadReader, key: Key, parent: Paused, origin: str
) -> NewCheckpoint:
    """It stands alone: it needs no blob of the store's, and replays none of its parent's writes."""
    graph, saved, values = (
        scratch.root,
        await load_checkpoint(scratch, key),
        await scratch.values(key),
    )
    root = parent.history.heads[0]
    step = (root.step or 0) + 1
    checkpoint = copy_checkpoint(saved.checkpoint)
    checkpoint["id"] = str(uuid6(clock_seq=step))
    checkpoint["ts"] = dt.datetime.now(dt.UTC).isoformat()
    checkpoint["updated_channels"] = None
    versions = checkpoint["channel_versions"]
    latest = max(versions.values(), default=None)
    for name in values.keys() & replayed_channels(graph, saved):
        delta = isinstance(graph.channels[name], DeltaChannel)
        checkpoint["channel_values"][name] = _DeltaSnapshot(values[name]) if delta else values[name]
        versions[name] = scratch.saver.get_next_version(latest, None)
    metadata: dict[str, Any] = application_metadata(parent.job.metadata)
    metadata |= {"source": origin, "step": step, "parents": {}, RUN_TAG: parent.job.run_id}
    return NewCheckpoint(root.key, checkpoint, cast(CheckpointMetadata, metadata), dict(versions))
