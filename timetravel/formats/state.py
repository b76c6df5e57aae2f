"""The state at a checkpoint, with DeltaChannel values rebuilt from earlier writes."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from . import channels
from .decoder import SNAPSHOT, decode
from .history import History
from .messages import REMOVE_ALL, as_message
from .outline import Contents, Outline
from .rows import Key
from .values import Typed, Unreadable

RECONSTRUCTED = (
    "Reconstructed from earlier writes. The reducer is not stored, so this assumes that it "
    "appends, and merges messages by ID."
)
INCOMPLETE = "Reconstructed in part: some earlier checkpoints or writes that it needs are missing."
_UNSET: Any = object()


@dataclass(frozen=True, slots=True)
class State:
    """A checkpoint's values. `notes` names those not as stored; `input` is a run's raw input."""

    values: dict[str, Any] = field(default_factory=dict)
    notes: dict[str, str] = field(default_factory=dict)
    input: Any = None
    problem: Unreadable | None = None


def read_state(
    history: History, key: Key, read: Callable[[Contents, str], Any] = Contents.value
) -> State:
    row, outline = history.row(key), history.outline(key)
    if row is None or outline is None:
        return State(problem=Unreadable("not in the archive"))
    contents = Contents(row)
    if contents.problem:
        return State(problem=contents.problem)
    values: dict[str, Any] = {}
    for name in contents.names:
        if channels.is_state(name) and name not in outline.triggers:
            value = _without_snapshot(read(contents, name))
            if name == channels.ROOT and isinstance(value, dict):
                values |= {str(inner): item for inner, item in value.items()}
            else:
                values[name] = value
    notes = {}
    for name in sorted(outline.deltas):
        values[name], notes[name] = _rebuild(history, outline, name)
    return State(values, notes, contents.value(channels.START))


def _without_snapshot(value: Any) -> Any:
    return value.value if isinstance(value, Typed) and value.label == SNAPSHOT else value


def _rebuild(history: History, outline: Outline, name: str) -> tuple[Any, str]:
    """The nearest snapshot, then every write since, oldest first."""
    value, steps, oldest = _UNSET, [], outline
    for oldest in history.ancestry(outline.key):
        if oldest is outline:
            continue
        writes = [write for write in history.writes(oldest.key) if write.channel == name]
        steps.append(sorted(writes, key=lambda write: write.order))
        if name in oldest.fields and (row := history.row(oldest.key)):
            value = _without_snapshot(Contents(row).value(name))
            break
        if oldest.problem or name not in oldest.versions:
            break
    complete = value is not _UNSET or not (oldest.problem or name in oldest.versions)
    for writes in reversed(steps):
        for update in (decode(write.value) for write in writes):
            if (replacement := _overwritten(update)) is not _UNSET:
                value, complete = replacement, True
            else:
                value = _reduce(value, update)
    complete &= sum(map(len, steps)) >= _updates_since_snapshot(outline, name)
    if value is _UNSET:
        return Unreadable("a DeltaChannel whose earlier writes are not stored"), INCOMPLETE
    return value, RECONSTRUCTED if complete else INCOMPLETE


def _updates_since_snapshot(outline: Outline, name: str) -> int:
    match outline.metadata["counters_since_delta_snapshot"].get(name):
        case [int(updates), *_]:
            return updates
    return 0


def _overwritten(update: Any) -> Any:
    if isinstance(update, Typed) and update.name == "Overwrite" and isinstance(update.value, dict):
        return update.value.get("value")
    if isinstance(update, dict) and update.keys() == {"__overwrite__"}:
        return update["__overwrite__"]
    return _UNSET


def _reduce(value: Any, update: Any) -> Any:
    if isinstance(update, dict) and not as_message(update) and not isinstance(value, list):
        merged = {**(value if isinstance(value, dict) else {}), **update}
        return {key: item for key, item in merged.items() if update.get(key, True) is not None}
    if type(value) is type(update) and type(update) in (int, float, str):
        return value + update
    items = [] if value is _UNSET or value is None else value
    items = list(items) if isinstance(items, list) else [items]
    for item in update if isinstance(update, list) else [update]:
        message = as_message(item)
        if not (message and message.id):
            items.append(item)
            continue
        ids = [found and found.id for found in map(as_message, items)]
        if message.role == "remove":
            pairs = zip(items, ids, strict=True)
            items = [kept for kept, kept_id in pairs if message.id not in (kept_id, REMOVE_ALL)]
        elif message.id in ids:
            items[ids.index(message.id)] = item
        else:
            items.append(item)
    return items
