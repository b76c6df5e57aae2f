"""Threads and checkpoints as JSON, for the command line and the API.

Values are masked: by the rules of every source, unless the caller knows which to use.
"""

from collections.abc import Iterator
from typing import Any

from timetravel.accounts.masking import masks_for
from timetravel.archive.history import ArchivedHistory
from timetravel.formats.decoder import decode
from timetravel.formats.masks import Masks
from timetravel.formats.rows import Key
from timetravel.formats.state import State
from timetravel.formats.tasks import Task
from timetravel.formats.values import plain, types_in
from timetravel.models import Checkpoint, Thread

_PAGE = 200


def state_report(state: State, masks: Masks | None = None) -> dict[str, Any]:
    """`types` names, by JSON Pointer, each value that has no JSON form of its own."""
    values = (masks or masks_for(None)).value(state.values)
    report = {"values": plain(values), "types": dict(types_in(values))}
    if state.notes:
        report["notes"] = state.notes
    if state.problem:
        report["unreadable"] = state.problem.reason
    return report


def checkpoint_report(checkpoint: Checkpoint) -> dict[str, Any]:
    summary = checkpoint.summary
    return {
        "id": checkpoint.checkpoint_id,
        "ns": checkpoint.ns,
        "parent_id": checkpoint.parent_id or None,
        "step": checkpoint.step,
        "source": checkpoint.origin or None,
        "time": checkpoint.time and checkpoint.time.isoformat(),
        "nodes": summary.get("nodes", []),
        "next": summary.get("next", []),
        "changed": summary.get("changed", []),
        "deleted": checkpoint.gone,
        "flaw": summary.get("flaw"),
    }


def task_report(task: Task, masks: Masks | None = None) -> dict[str, Any]:
    masks = masks or masks_for(None)
    return {
        "id": task.id,
        "name": task.name,
        "kind": task.kind.value,
        "finished": task.finished,
        "error": masks.value(task.error),
        "writes": [
            {
                "channel": write.channel,
                "value": plain(masks.value(decode(write.value), (write.channel,))),
            }
            for write in task.writes
        ],
    }


def errors_report(
    history: ArchivedHistory, key: Key, masks: Masks | None = None
) -> list[dict[str, Any]]:
    masks = masks or masks_for(history.thread.source)
    failed = [task for task in history.tasks(key) if task.error is not None]
    named = [task for task in failed if task.scheduled] or failed
    return [{"node": task.name, "error": masks.value(task.error)} for task in named]


def each_checkpoint(history: ArchivedHistory) -> Iterator[Checkpoint]:
    """By namespace, then oldest first, with their writes fetched a page at a time."""
    stored = history.thread.checkpoint_set.order_by("ns", "checkpoint_id")
    keys = list(stored.values_list("pk", flat=True))
    for start in range(0, len(keys), _PAGE):
        page = list(stored.filter(pk__in=keys[start : start + _PAGE]))
        history.preload(page)
        yield from page


def thread_report(thread: Thread, masks: Masks | None = None) -> dict[str, Any]:
    """`checkpoints` is an iterator, because a long thread's states do not fit in memory."""
    history, masks = ArchivedHistory(thread), masks or masks_for(thread.source)
    return {
        "thread_id": thread.thread_id,
        "source": thread.source.name,
        "status": thread.status,
        "head": thread.head_id or None,
        "deleted": thread.deleted_at is not None,
        "interrupts": [
            {
                "value": plain(masks.value(question.interrupt.value)),
                "id": question.interrupt.id,
                "ns": question.key.ns,
                "node": question.task.name,
            }
            for question in history.standing.waiting
        ],
        "checkpoints": (
            checkpoint_report(checkpoint)
            | state_report(history.state(checkpoint.key), masks)
            | {"errors": errors_report(history, checkpoint.key, masks)}
            for checkpoint in each_checkpoint(history)
        ),
    }
