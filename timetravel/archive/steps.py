"""A thread's checkpoints as light records, from derived columns alone."""

import datetime as dt
from typing import Any, NamedTuple

from timetravel.formats.rows import Key
from timetravel.models import Thread


class Step(NamedTuple):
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

    @property
    def key(self) -> Key:
        return Key(self.ns, self.checkpoint_id)

    @property
    def parent(self) -> Key:
        return Key(self.ns, self.parent_id)


class Steps(dict[Key, Step]):
    """Oldest first."""

    def __init__(self, thread: Thread) -> None:
        stored = thread.checkpoint_set.order_by("checkpoint_id", "ns").values_list(*Step._fields)
        super().__init__((step.key, step) for step in map(Step._make, stored))
        self._results: dict[Key, Key] = {}
        for step in self.values():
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
