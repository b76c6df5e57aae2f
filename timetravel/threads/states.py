"""Reading states for display, while decoding as little as possible."""

from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from timetravel.archive.history import ArchivedHistory, Step, Steps
from timetravel.archive.recipes import Rebuilder
from timetravel.formats import spans
from timetravel.formats.cipher import decrypt
from timetravel.formats.history import State, read_state, without_snapshot
from timetravel.formats.outline import Contents
from timetravel.formats.rows import Encoded, Key
from timetravel.formats.values import Unreadable
from timetravel.models import Thread, Write

_KEPT_STATES = 2
ABSENT: Any = object()
# A node that returns the whole list every time makes a thread's writes quadratic in size.
MAX_SCANNED_BYTES = 128 * 2**20


class Reading(NamedTuple):
    """A field's value, the bytes that it cost to read, and a note if it was reconstructed."""

    value: Any = ABSENT
    size: int = 0
    note: str = ""


class ViewedHistory(ArchivedHistory):
    """A history for one page. Its states are cached and share values, so never change them."""

    def __init__(self, thread: Thread) -> None:
        super().__init__(thread)
        self._states: dict[Key, State] = {}
        self._decoded: dict[str, tuple[Encoded, Any]] = {}

    def state(self, key: Key) -> State:
        if key not in self._states:
            if len(self._states) >= _KEPT_STATES:
                del self._states[next(iter(self._states))]
            self._states[key] = read_state(self, key, self._value)
        return self._states[key]

    def _value(self, contents: Contents, name: str) -> Any:
        """Decode a field, unless the last state had the same value, or a longer list of it."""
        if (encoded := contents.encoded.get(name)) is None:
            return contents.value(name)
        known, value = self._decoded.get(name, (None, None))
        if encoded == known:
            return value
        if known and isinstance(value, list) and (length := _leading(encoded, known)):
            return value[:length]
        self._decoded[name] = encoded, (value := contents.value(name))
        return value


def ancestry(steps: Steps, key: Key) -> list[Step]:
    """A step and those that led to it, newest first, as far as they are stored."""
    line: dict[Key, Step] = {}
    while key in steps and key not in line:
        line[key] = steps[key]
        key = steps[key].parent
    return list(line.values())


def skips_steps(steps: Steps, step: Step) -> bool:
    """Whether one checkpoint holds the work of many steps, as with durability="exit"."""
    if step.origin != "loop" or step.step is None:
        return False
    parent = steps.get(step.parent)
    if parent is None:
        return step.step > 0 and not step.parent_id
    return parent.step is not None and step.step > parent.step + 1


def prefetch(history: ArchivedHistory, keys: Collection[Key]) -> None:
    if keys:
        found = history.thread.checkpoint_set.filter(
            ns__in={key.ns for key in keys}, checkpoint_id__in={key.checkpoint_id for key in keys}
        )
        history.preload(list(found))


def read_field(history: ArchivedHistory, key: Key, name: str) -> Reading:
    """One field at one step, without decoding the rest of the state."""
    row = history.row(key)
    if row is None:
        return Reading(Unreadable("not in the archive"))
    contents = Contents(row)
    if contents.problem:
        return Reading(contents.problem)
    if name not in contents.names:  # unset, a DeltaChannel, or a key of a root channel
        state = history.state(key)
        return Reading(state.values.get(name, ABSENT), row.size, state.notes.get(name, ""))
    value, encoded = without_snapshot(contents.value(name)), contents.encoded.get(name)
    return Reading(value, len(encoded.data) if encoded else row.size)


class WriteScan:
    """Searches the bytes of every write to some fields, rebuilding one at a time."""

    def __init__(self, thread: Thread, fields: Collection[str]) -> None:
        self._rebuilder = Rebuilder(thread)
        self.complete = True
        self._rows = Write.objects.filter(thread=thread, channel__in=fields)

    def containing(self, *needles: bytes) -> Iterator[tuple[Key, Encoded]]:
        """The writes that contain a needle, newest first, each with its task's checkpoint."""
        rows = self._rows.order_by("-checkpoint_id").values_list("ns", "checkpoint_id", "stored")
        values, scanned = self._rebuilder.values(stored for *_, stored in rows), 0
        for (ns, checkpoint_id, _), stored in zip(rows, values, strict=True):
            if scanned > MAX_SCANNED_BYTES:
                self.complete = False
                return
            value = decrypt(stored)
            if not isinstance(value, Unreadable):
                scanned += len(value.data)
                if any(needle in value.data for needle in needles):
                    yield Key(ns, checkpoint_id), value


def _leading(part: Encoded, whole: Encoded) -> int:
    """The length of a list, if the other one begins with all of its elements."""
    if not (part.codec == whole.codec == "msgpack" and part.data):
        return 0
    ours, theirs = spans.array_header(part.data, 0), spans.array_header(whole.data, 0)
    if not (ours and theirs and 0 < ours[0] <= theirs[0]):
        return 0
    body = memoryview(part.data)[ours[1] :]
    if not whole.data.startswith(body, theirs[1]):
        return 0
    end = spans.element_ends(whole.data, theirs[1], len(whole.data), ours[0])[-1]
    return ours[0] if end - theirs[1] == len(body) else 0
