"""A thread's checkpoints as light records, from derived columns alone."""

import datetime as dt
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import starmap
from typing import Any

from timetravel.formats.rows import Key
from timetravel.models import Thread

from .tombstones import Gap, gaps_at

_COLUMNS = (
    *("pk", "ns", "checkpoint_id", "parent_id", "enclosing_ns", "enclosing_id"),
    *("origin", "time", "step", "gone", "summary"),
)
_WORTH_KEEPING = 500


@dataclass(slots=True)
class Step:
    pk: int
    ns: str
    checkpoint_id: str
    parent_id: str
    enclosing_ns: str
    enclosing_id: str
    origin: str
    time: dt.datetime | None
    step: int | None
    gone: bool
    summary: dict[str, Any]
    key: Key = field(init=False)
    parent: Key = field(init=False)
    # Set if its parent was removed by retention or by an erasure, or if the store names none.
    gap: Gap | None = field(init=False, default=None)

    def __post_init__(self) -> None:
        self.key, self.parent = Key(self.ns, self.checkpoint_id), Key(self.ns, self.parent_id)

    @property
    def ancestor_id(self) -> str:
        """Its parent or, across a gap, the nearest ancestor that was kept."""
        return self.gap.after_id if self.gap else self.parent_id


class Steps(dict[Key, Step]):
    """Oldest first."""

    def __init__(self, thread: Thread) -> None:
        stored = thread.checkpoint_set.order_by("checkpoint_id", "ns").values_list(*_COLUMNS)
        super().__init__((step.key, step) for step in starmap(Step, stored))
        self._results: dict[Key, Key] = {}
        parents = {step.parent for step in self.values() if step.parent_id}
        gaps = gaps_at(thread, parents - self.keys())
        newest: dict[str, Step] = {}
        for step in self.values():
            step.gap = gaps.get(step.parent) or _unseen_between(newest.get(step.ns), step)
            newest[step.ns] = step
            if step.origin == "loop":
                self._results.setdefault(step.parent, step.key)

    def result_of(self, key: Key) -> Key:
        """The step that the tasks of this checkpoint made, or the checkpoint itself if none."""
        return self._results.get(key, key)

    def seconds(self, step: Step) -> float | None:
        """How long after its parent a step was saved."""
        parent = self.get(step.parent)
        return (
            (step.time - parent.time).total_seconds()
            if parent and parent.time and step.time
            else None
        )


def _unseen_between(previous: Step | None, step: Step) -> Gap | None:
    """The gap before a later step that has no parent, as `prune` and a shallow saver leave one.

    It is taken to follow the newest checkpoint before it, which was the head at the time.
    """
    if step.parent_id or previous is None or previous.step is None or step.step is None:
        return None
    length = step.step - previous.step - 1
    return Gap(False, length, previous.checkpoint_id, unseen=True) if length >= 0 else None


def before_unseen(thread: Thread, key: Key) -> Key | None:
    """For a checkpoint that names no parent: the one that it follows all the same, if any."""
    step = steps_of(thread).get(key)
    return Key(key.ns, step.gap.after_id) if step and step.gap and step.gap.unseen else None


def steps_of(thread: Thread) -> Steps:
    """Those of a long thread are kept until it changes, since playback asks at every step."""
    if thread.checkpoint_count < _WORTH_KEEPING:
        return Steps(thread)
    return _kept(thread, thread.head_id, thread.generation)


@lru_cache(maxsize=4)
def _kept(thread: Thread, head_id: str, generation: int) -> Steps:
    return Steps(thread)
