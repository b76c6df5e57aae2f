"""Which of LangGraph's calls may share a commit.

LangGraph saves a checkpoint only after the one before it, and by default runs on meanwhile. With
quick nodes it gets ahead, and its checkpoints would be committed one by one. So a checkpoint whose
only task has finished may ride with that task's results: its `put` returns, and their
`put_writes` lasts until both are committed. `rides` sees to those that then fail.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import Checkpoint

from timetravel.client.rows import only_control, place_of
from timetravel.formats import channels

from .backlog import Sharing
from .rides import Rides

_NODE_TASK = f"~{channels.PULL}, "
# With fewer threads than this, LangGraph cannot make its next call while these wait.
_ENOUGH_THREADS = 4


class Advice:
    """What one saver has learnt from the calls so far."""

    def __init__(self, rides: Rides) -> None:
        self._rides = rides
        # LangGraph holds a checkpoint back until the writes to these are committed.
        self._deltas: frozenset[str] = frozenset()

    def for_checkpoint(
        self, config: RunnableConfig, checkpoint: Checkpoint, metadata: Mapping[str, Any]
    ) -> Sharing:
        parent = place_of(config)
        after = self._rides.commit_of(parent)
        if isinstance(deltas := metadata.get("counters_since_delta_snapshot"), dict):
            self._deltas = self._deltas.union(deltas)
        runs_on = config["configurable"].get("__pregel_durability", "async") == "async"
        node = _only_node(checkpoint) if metadata.get("source") in ("input", "loop") else None
        if not (runs_on and node):
            return Sharing(after=after)
        task = (*parent[:2], checkpoint["id"], _NODE_TASK + node)
        return Sharing(task, rides=True, lingers=_has_threads(config) and not deltas, after=after)

    def for_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_path: str
    ) -> Sharing:
        """A node's results lead to another checkpoint. A question or an error may not."""
        names = {name for name, _ in writes}
        stopped = only_control(writes) or names & {channels.INTERRUPT, channels.ERROR}
        if stopped or not task_path.startswith(_NODE_TASK):
            return Sharing()
        lingers = _has_threads(config) and self._deltas.isdisjoint(names)
        return Sharing((*place_of(config), task_path), lingers=lingers)


def _only_node(checkpoint: Checkpoint) -> str | None:
    values = checkpoint["channel_values"]
    triggers = [name for name in values if name == channels.START or channels.is_trigger(name)]
    if len(triggers) != 1 or values.get(channels.SENDS):
        return None
    return triggers[0].removeprefix("branch:to:")


def _has_threads(config: RunnableConfig) -> bool:
    return (config.get("max_concurrency") or _ENOUGH_THREADS) >= _ENOUGH_THREADS
