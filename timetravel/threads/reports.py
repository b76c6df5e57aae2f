"""A thread as the `history` command prints it, without DRF, which is slow to import."""

from collections.abc import Iterator
from typing import Any

from timetravel.accounts.masking import masks_for
from timetravel.archive.history import ArchivedHistory
from timetravel.formats.history import State
from timetravel.formats.masks import Masks
from timetravel.formats.rows import Key
from timetravel.formats.values import plain, types_in
from timetravel.models import Checkpoint, Thread

_CHECKPOINTS_AT_ONCE = 200


def thread_report(thread: Thread, masks: Masks | None = None) -> dict[str, Any]:
    """A whole thread with its states, as `history --json` prints it.

    `checkpoints` is an iterator, because a long thread's states do not fit in memory.
    """
    history, masks = ArchivedHistory(thread), masks or masks_for(thread.source)
    return {
        "thread_id": thread.thread_id,
        "source": thread.source.name,
        "status": thread.status,
        "head": thread.head_id or None,
        "deleted": thread.deleted,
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
            _outline(checkpoint)
            | masked_state(history.state(checkpoint.key), masks)
            | {"errors": _errors(history, checkpoint.key, masks)}
            for checkpoint in _each_checkpoint(history)
        ),
    }


def masked_state(state: State, masks: Masks) -> dict[str, Any]:
    values = masks.value(state.values)
    shown = {"values": plain(values), "types": dict(types_in(values))}
    if state.notes:
        shown["notes"] = state.notes
    if state.problem:
        shown["unreadable"] = state.problem.reason
    return shown


def _outline(checkpoint: Checkpoint) -> dict[str, Any]:
    """The keys that the API's `CheckpointSerializer` has too."""
    return {
        "id": checkpoint.checkpoint_id,
        "ns": checkpoint.ns,
        "parent_id": checkpoint.parent_id or None,
        "step": checkpoint.step,
        "source": checkpoint.origin or None,
        "time": checkpoint.time and checkpoint.time.isoformat(),
        **{name: checkpoint.summary.get(name, []) for name in ("nodes", "next", "changed")},
        "deleted": checkpoint.gone,
        "flaw": checkpoint.summary.get("flaw"),
    }


def _errors(history: ArchivedHistory, key: Key, masks: Masks) -> list[dict[str, Any]]:
    failed = [task for task in history.tasks(key) if task.error is not None]
    named = [task for task in failed if task.scheduled] or failed
    return [{"node": task.name, "error": masks.value(task.error)} for task in named]


def _each_checkpoint(history: ArchivedHistory) -> Iterator[Checkpoint]:
    """The checkpoints by namespace, then oldest first. Writes are fetched a page at a time."""
    stored = history.thread.checkpoint_set.order_by("ns", "checkpoint_id")
    keys = list(stored.values_list("pk", flat=True))
    for start in range(0, len(keys), _CHECKPOINTS_AT_ONCE):
        page = list(stored.filter(pk__in=keys[start : start + _CHECKPOINTS_AT_ONCE]))
        history.preload(page)
        yield from page
