"""Decoding as little as possible of states that are only looked at."""

from typing import Any

from timetravel.archive.history import ArchivedHistory
from timetravel.formats import spans
from timetravel.formats.outline import Contents
from timetravel.formats.rows import Encoded, Key
from timetravel.formats.state import State, read_state
from timetravel.models import Thread

_KEPT_STATES = 2


class ViewedHistory(ArchivedHistory):
    """For one page. Its states are kept and share their values, so nothing may change them."""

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
        """Most fields are the same from step to step, and a conversation only grows."""
        if (encoded := contents.encoded.get(name)) is None:
            return contents.value(name)
        known, value = self._decoded.get(name, (None, None))
        if encoded == known:
            return value
        if known and isinstance(value, list) and (length := _leading(encoded, known)):
            return value[:length]
        self._decoded[name] = encoded, (value := contents.value(name))
        return value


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
