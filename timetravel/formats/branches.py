"""Which of a thread's writes a branch from one of its checkpoints inherits."""

from collections.abc import Iterable, Sequence

from . import channels
from .history import History
from .rows import CheckpointRow, Key, WriteRow
from .tasks import Kind


class RowHistory(History):
    """Some of a thread's rows, all at hand."""

    def __init__(self, checkpoints: Iterable[CheckpointRow], writes: Iterable[WriteRow]) -> None:
        super().__init__({})
        self.rows = {row.key: row for row in checkpoints}
        self._writes: dict[Key, list[WriteRow]] = {}
        for write in writes:
            self._writes.setdefault(write.key, []).append(write)
        for outline in filter(None, map(self.outline, sorted(self.rows))):
            self.shape(outline.key.ns).learn(outline)

    def row(self, key: Key) -> CheckpointRow | None:
        return self.rows.get(key)

    def writes(self, key: Key) -> Sequence[WriteRow]:
        return self._writes.get(key, [])

    def subgraph_heads(self, key: Key) -> list[Key]:
        outlines = filter(None, map(self.outline, sorted(self.rows)))
        return list({o.key.ns: o.key for o in outlines if o.enclosing == key}.values())


def open_levels(history: History, start: Key) -> list[Key]:
    """The checkpoint, and those whose tasks it is inside of, innermost first."""
    found = [start]
    while (outline := history.outline(found[-1])) and outline.enclosing not in (None, *found):
        found.append(outline.enclosing or start)
    return found


def calling_task(inner: Key) -> tuple[str, str]:
    """The node and the ID of the task that called a subgraph. The ID may be unknown."""
    step = next((step for step in reversed(inner.ns.split("|")) if not step.isdigit()), "")
    node, _, task_id = step.partition(":")
    return node, task_id


def inherited_writes(history: History, levels: list[Key], key: Key) -> list[WriteRow]:
    """The start's step runs again whole. Around it, only the siblings that finished are kept."""
    if key not in levels:
        return list(history.writes(key))
    if key == levels[0]:
        return []
    node, task_id = calling_task(levels[levels.index(key) - 1])
    tasks = history.tasks(key)
    callers = [t for t in tasks if (t.id == task_id if task_id else t.name == node)]
    # The caller of an @task is unfinished for as long as the @task is.
    inside_call = any(task.kind == Kind.CALL for task in callers)
    return [
        write
        for task in tasks
        if not any(task is caller for caller in callers) and not (inside_call and task.scheduled)
        for write in task.writes
        if write.channel not in channels.CONTROL_WRITES
    ]
