"""What each tab of the step panel shows."""

from dataclasses import dataclass
from typing import Any

from timetravel.archive.history import ArchivedHistory
from timetravel.archive.steps import steps_of
from timetravel.formats import channels
from timetravel.formats.decoding import decode
from timetravel.formats.diffing import diff_fields
from timetravel.formats.rows import Key
from timetravel.formats.tasks import Kind, Task, read_send
from timetravel.models import Checkpoint

_MAX_TASKS = 100
_UNNAMED = {
    Kind.CALL: "An @task call",
    Kind.HANDLER: "An error handler",
    Kind.OUTSIDE: "An edit, input or answer from outside",
}


@dataclass(frozen=True, slots=True)
class TaskView:
    task: Task

    @property
    def name(self) -> str:
        return self.task.name or _UNNAMED.get(self.task.kind, "A task whose name is not stored")

    @property
    def status(self) -> str:
        task = self.task
        if task.finished or task.kind == Kind.OUTSIDE:
            return "done"
        if task.error is not None:
            return "failed"
        return "interrupted" if task.interrupts else "no result"

    @property
    def outputs(self) -> list[tuple[str, str, Any]]:
        """Each with its label, and the field that it was written to."""
        found = []
        for write in self.task.writes[:_MAX_TASKS]:
            if write.channel == channels.SENDS:
                node, argument = read_send(decode(write.value))
                found.append((f"sent to {node}", "", argument))
            elif channels.is_state(write.channel):
                found.append((f"wrote {write.channel}", write.channel, decode(write.value)))
        return found

    @property
    def routes(self) -> list[str]:
        triggers = [w.channel for w in self.task.writes if channels.is_trigger(w.channel)]
        return [channel.rpartition(":")[2] for channel in triggers]


def _tasks(history: ArchivedHistory, key: Key) -> list[TaskView]:
    return list(map(TaskView, history.tasks(key)[:_MAX_TASKS]))


def state_panel(history: ArchivedHistory, selected: Checkpoint) -> dict[str, Any]:
    return {
        "state": history.state(selected.key),
        "fieldless": not history.shape(selected.ns).fields,
    }


def changes_panel(
    history: ArchivedHistory, selected: Checkpoint, base: Checkpoint | None
) -> dict[str, Any]:
    panel = state_panel(history, selected)
    parent = Key(selected.ns, selected.parent_id) if selected.parent_id else None
    gap = None
    if not base and not (parent and history.stored(parent)):
        step = steps_of(history.thread).get(selected.key)
        if step and step.gap and step.gap.after_id:
            gap, parent = step.gap, Key(selected.ns, step.gap.after_id)
    before = history.state(earlier) if (earlier := base.key if base else parent) else None
    return panel | {
        "tasks": _tasks(history, selected.key),
        "spanned": gap and gap.length,
        "unseen": gap and gap.unseen,
        "base_problem": before and before.problem,
        "changes": diff_fields(before.values if before else {}, panel["state"].values),
    }


def tasks_panel(history: ArchivedHistory, selected: Checkpoint) -> dict[str, Any]:
    outline = history.outline(selected.key)
    producing = history.producing_tasks(outline) if outline else []
    return {
        "producing": list(map(TaskView, producing[:_MAX_TASKS])),
        "tasks": _tasks(history, selected.key),
        "more_tasks": len(producing[_MAX_TASKS:]) + len(history.tasks(selected.key)[_MAX_TASKS:]),
    }


def metadata_panel(history: ArchivedHistory, selected: Checkpoint) -> dict[str, Any]:
    outline = history.outline(selected.key)
    return {
        "outline": outline,
        "metadata": outline.metadata if outline else {},
        "digest": bytes(selected.digest).hex(),
    }
