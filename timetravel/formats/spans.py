"""Finding msgpack elements without decoding them, and cutting values into items there.

A value becomes a list of parts: literal bytes, and numbers of items, which a thread keeps once.
Concatenating the parts gives the value back exactly, whatever the bytes were. Long lists of numbers
are themselves kept as items, called blocks, so a list that grows shares the blocks of its earlier
self. A part `n >= 0` is item `n`; a part `~n` is the block in item `n`. A part that is a list
stands for several numbers: the first, and then the step to each next one, which compresses better.

The functions that find elements raise ValueError on bytes that are not well-formed.
"""

import hashlib
from collections.abc import Callable, Iterable, Mapping
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import msgpack

from .rows import Encoded

DELTA_SNAPSHOT = 7
_ARRAY_TAGS = frozenset([*range(0x90, 0xA0), 0xDC, 0xDD])
_MAP_TAGS = frozenset([*range(0x80, 0x90), 0xDE, 0xDF])
_CONTAINER_TAGS = _ARRAY_TAGS | _MAP_TAGS
_MALFORMED = (msgpack.UnpackException, TypeError, OverflowError)
_FLOAT_TAG, _FLOAT_BYTES = 0xCB, 9
_EXT_HEADER = {0xC7: 3, 0xC8: 4, 0xC9: 6, 0xD4: 2, 0xD5: 2, 0xD6: 2, 0xD7: 2, 0xD8: 2}
MAX_VALUE_BYTES = 64 * 2**20
MAX_ELEMENTS = 2_000_000
MAX_DEPTH = 200
# Each object inside an object is a msgpack document of its own, which costs C stack to open.
MAX_OBJECT_DEPTH = 32
# All of a checkpoint's `branch:` and `join:` channels, which hold only node names.
MAX_ROUTING_BYTES = 2**20
Part = bytes | int | list[int]
BLOCK_SIZE = 32
_WORTH_STEPS = 8
# A row costs more than this many bytes, so shorter elements of a list share an item.
SMALL_ELEMENT = 48
RUN_BYTES = 512
SMALL_VALUE = 96
# An input such as {"messages": [...]} is opened so that it shares its items with the state.
SMALL_MAP = 8
MAX_DESCENT = 2


class MapEntry(NamedTuple):
    """One entry of a map: its decoded key, and where its value lies."""

    key: Any
    start: int
    end: int


class _reading:
    """A class, since a generator would cost as much as reading a checkpoint's keys does."""

    __slots__ = ("_reader",)

    def __init__(self, data: bytes, start: int, end: int) -> None:
        size = max(end - start, 1)
        reader = msgpack.Unpacker(max_buffer_size=size, read_size=size, unicode_errors="replace")
        reader.feed(memoryview(data)[start:end])
        self._reader = reader

    def __enter__(self) -> Any:
        return self._reader

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        # A StackError is a ValueError already, and one that says more.
        if isinstance(error, _MALFORMED) and not isinstance(error, msgpack.StackError):
            raise ValueError("malformed msgpack") from error


def array_header(data: bytes, start: int) -> tuple[int, int] | None:
    """The length of the array at `start` and where its body begins; None for anything else."""
    tag = data[start]
    if 0x90 <= tag <= 0x9F:
        return tag & 0x0F, start + 1
    if tag in (0xDC, 0xDD):
        body = start + (3 if tag == 0xDC else 5)
        return int.from_bytes(data[start + 1 : body]), body
    return None


def snapshot_body(data: bytes, start: int) -> int | None:
    """Where the value inside a DeltaChannel snapshot begins; None for anything else."""
    size = _EXT_HEADER.get(data[start])
    if size and data[start + size - 1 : start + size] == bytes([DELTA_SNAPSHOT]):
        return start + size
    return None


def element_ends(data: bytes, start: int, end: int, count: int) -> list[int]:
    """Where each of `count` consecutive elements ends."""
    ends = []
    with _reading(data, start, end) as reader:
        for _ in range(count):
            reader.skip()
            ends.append(start + reader.tell())
    return ends


def count_elements(data: bytes, limit: int) -> int:
    """How many elements the lists and maps announce. Counting stops once past `limit`."""
    count, pending = 0, 1
    with _reading(data, 0, len(data)) as reader:
        while pending and count <= limit:
            pending -= 1
            at = reader.tell()
            tag = data[at] if at < len(data) else None
            if tag in _ARRAY_TAGS:
                length = reader.read_array_header()
                count += length
                if length <= limit and _are_floats(data, reader.tell(), length):
                    reader.read_bytes(length * _FLOAT_BYTES)  # an embedding, passed in one step
                else:
                    pending += length
            elif tag in _MAP_TAGS:
                length = reader.read_map_header()
                count, pending = count + length, pending + 2 * length
            else:
                reader.skip()
    return count


def _are_floats(data: bytes, start: int, count: int) -> bool:
    return data[start : start + count * _FLOAT_BYTES : _FLOAT_BYTES].count(_FLOAT_TAG) == count


def map_entries(data: bytes, start: int, end: int, limit: int) -> list[MapEntry]:
    """The entries of the map that fills the span, if it has at most `limit`."""
    with _reading(data, start, end) as reader:
        entries = _entries(reader, data, start, limit)
        if start + reader.tell() != end:
            raise ValueError("bytes follow the map")
    return entries


def _count(reader: Any, limit: int) -> int:
    count: int = reader.read_map_header()
    if count > limit:
        raise ValueError("too many entries")
    return count


def _key(reader: Any, data: bytes, at: int) -> Any:
    if at < len(data) and data[at] in _CONTAINER_TAGS:
        raise ValueError("a key is not a scalar")
    return reader.unpack()


def _entries(reader: Any, data: bytes, start: int, limit: int) -> list[MapEntry]:
    entries, tell = [], reader.tell
    for _ in range(_count(reader, limit)):
        key = _key(reader, data, start + tell())
        value_start = start + tell()
        reader.skip()
        entries.append(MapEntry(key, value_start, start + tell()))
    return entries


def channel_spans(body: bytes) -> tuple[MapEntry, list[MapEntry]]:
    """Where `channel_values` lies in a whole checkpoint, and where each channel's value does."""
    found = None
    with _reading(body, 0, len(body)) as reader:
        for _ in range(_count(reader, 64)):
            if (key := _key(reader, body, reader.tell())) == "channel_values" and found is None:
                start, entries = reader.tell(), _entries(reader, body, 0, limit=100_000)
                found = MapEntry(key, start, reader.tell()), entries
            else:
                reader.skip()
        if reader.tell() != len(body):
            raise ValueError("bytes follow the map")
    if found is None:
        raise ValueError("no channel_values")
    return found


class NewItem(NamedTuple):
    number: int
    digest: bytes
    data: bytes


class _SeenList(NamedTuple):
    """The leading elements of the last list in a channel, and the items that they became."""

    body: bytes
    elements: int
    numbers: list[int]


class Splitter:
    """Splits the values of one thread. `new_items` gathers what the thread does not hold yet."""

    def __init__(self, known: Mapping[bytes, int], next_number: int) -> None:
        self.new_items: list[NewItem] = []
        self.next_number = next_number
        self._known = dict(known)
        self._lists: dict[object, _SeenList] = {}

    @property
    def size(self) -> int:
        """The bytes of the lists that it remembers."""
        return sum(len(seen.body) for seen in self._lists.values())

    def checkpoint(self, body: Encoded, channels: list[MapEntry] | None = None) -> list[Part]:
        """Split a checkpoint's body. Only the channel values repeat between checkpoints.

        `channels` says where those lie, if the caller has found them already.
        """
        if body.codec == "msgpack":
            try:
                if channels is None:
                    _, channels = channel_spans(body.data)
                return self._around(body.data, 0, len(body.data), channels, (), 0)
            except (ValueError, IndexError):
                pass  # not laid out as a checkpoint, so it is kept whole
        return [body.data]

    def value(self, value: Encoded, channel: object) -> list[Part]:
        """Split a channel's value or a write. `channel` says which earlier list to compare with."""
        if value.codec == "msgpack":
            try:
                return self._value(value.data, 0, len(value.data), (channel,), 0)
            except (ValueError, IndexError):
                pass  # malformed, so it is kept whole
        return self._whole(value.data)

    def _value(
        self, data: bytes, start: int, end: int, path: tuple[object, ...], depth: int
    ) -> list[Part]:
        if end - start < SMALL_ELEMENT:
            return [data[start:end]]
        if header := array_header(data, start):
            count, body = header
            return [data[start:body], *self._list(data, body, end, count, path)]
        if depth < MAX_DESCENT:
            if inner := snapshot_body(data, start):
                return [data[start:inner], *self._value(data, inner, end, path, depth + 1)]
            if 0x80 < data[start] <= 0x80 + SMALL_MAP and end - start >= SMALL_VALUE:
                entries = map_entries(data, start, end, SMALL_MAP)
                return self._around(data, start, end, entries, path, depth + 1)
        return self._whole(data[start:end])

    def _around(
        self,
        data: bytes,
        start: int,
        end: int,
        entries: list[MapEntry],
        path: tuple[object, ...],
        depth: int,
    ) -> list[Part]:
        """Split the entries' values, and keep what lies between them as it is."""
        parts: list[Part] = []
        for key, value_start, value_end in entries:
            if value_end - value_start >= SMALL_ELEMENT:
                parts.append(data[start:value_start])
                parts += self._value(data, value_start, value_end, (*path, key), depth)
                start = value_end
        return [*parts, data[start:end]]

    def _list(self, data: bytes, body: int, end: int, count: int, path: object) -> list[Part]:
        if count > MAX_ELEMENTS:
            return self._whole(data[body:end])
        seen = self._lists.get(path)
        if not (seen and seen.elements <= count and data.startswith(seen.body, body, end)):
            seen = _SeenList(b"", 0, [])
        numbers, closed = list(seen.numbers), seen.elements
        run = start = body + len(seen.body)
        added = count - seen.elements
        ends = element_ends(data, start, end, added) if added > 1 else [end] * added
        for position, stop in enumerate(ends, seen.elements + 1):
            if stop - start >= SMALL_ELEMENT and run < start:
                numbers.append(self._item(data[run:start]))
                run = start
            if stop - start >= SMALL_ELEMENT or stop - run >= RUN_BYTES:
                numbers.append(self._item(data[run:stop]))
                run, closed = stop, position
            start = stop
        self._lists[path] = _SeenList(data[body:run], closed, numbers)
        if len(parts := self._blocks(numbers)) < _WORTH_STEPS:
            return [*parts, data[run:end]]
        return [[after - before for before, after in pairwise([0, *parts])], data[run:end]]

    def _blocks(self, parts: list[int]) -> list[int]:
        full = len(parts) - len(parts) % BLOCK_SIZE
        if not full:
            return parts
        starts = range(0, full, BLOCK_SIZE)
        blocks = [~self._item(msgpack.packb(parts[at : at + BLOCK_SIZE])) for at in starts]
        return self._blocks(blocks) + parts[full:]

    def _whole(self, data: bytes) -> list[Part]:
        return [data if len(data) < SMALL_VALUE else self._item(data)]

    def _item(self, data: bytes) -> int:
        digest = hashlib.sha256(data).digest()
        number = self._known.get(digest)
        if number is None:
            number = self._known[digest] = self.next_number
            self.next_number += 1
            self.new_items.append(NewItem(number, digest, data))
        return number


class Joiner:
    """Rebuilds the values of one thread, fetching each item once."""

    def __init__(self, fetch: Callable[[set[int]], Mapping[int, bytes]]) -> None:
        self._fetch = fetch
        self._items: dict[int, bytes] = {}

    def load(self, parts: Iterable[Part]) -> None:
        """Fetch all that these parts need, in one call for each level of blocks."""
        level: set[int] = set()
        for part in parts:
            if not isinstance(part, bytes):
                level.update([part] if isinstance(part, int) else accumulate(part))
        while level:
            numbers = (max(part, ~part) for part in level)
            if missing := {number for number in numbers if number not in self._items}:
                self._items.update(self._fetch(missing))
            level = {inner for part in level if part < 0 for inner in self._block(part)}

    def join(self, parts: list[Part]) -> bytes:
        self.load(parts)
        return b"".join(self._expand(parts))

    def _block(self, part: int) -> list[int]:
        return list(msgpack.unpackb(self._items[~part]))

    def _expand(self, parts: Iterable[Part]) -> list[bytes]:
        chunks = []
        for part in parts:
            if isinstance(part, bytes):
                chunks.append(part)
            elif isinstance(part, list):
                chunks += self._expand(accumulate(part))
            elif part >= 0:
                chunks.append(self._items[part])
            else:
                chunks += self._expand(self._block(part))
        return chunks
