"""Finding where msgpack elements begin and end, without decoding them.

Every function raises ValueError on bytes that are not well-formed.
"""

from typing import Any, NamedTuple

import msgpack

DELTA_SNAPSHOT = 7
_ARRAY_TAGS = frozenset([*range(0x90, 0xA0), 0xDC, 0xDD])
_MAP_TAGS = frozenset([*range(0x80, 0x90), 0xDE, 0xDF])
_CONTAINER_TAGS = _ARRAY_TAGS | _MAP_TAGS
_MALFORMED = (msgpack.UnpackException, TypeError, OverflowError)
_FLOAT_TAG, _FLOAT_BYTES = 0xCB, 9
_EXT_HEADER = {0xC7: 3, 0xC8: 4, 0xC9: 6, 0xD4: 2, 0xD5: 2, 0xD6: 2, 0xD7: 2, 0xD8: 2}


class Entry(NamedTuple):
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


def is_map(data: bytes, start: int) -> bool:
    return data[start] in _MAP_TAGS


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


def map_entries(data: bytes, start: int, end: int, limit: int) -> list[Entry]:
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


def _entries(reader: Any, data: bytes, start: int, limit: int) -> list[Entry]:
    entries, tell = [], reader.tell
    for _ in range(_count(reader, limit)):
        key = _key(reader, data, start + tell())
        value_start = start + tell()
        reader.skip()
        entries.append(Entry(key, value_start, start + tell()))
    return entries


def channel_spans(body: bytes) -> tuple[Entry, list[Entry]]:
    """Where `channel_values` lies in a whole checkpoint, and where each channel's value does."""
    found = None
    with _reading(body, 0, len(body)) as reader:
        for _ in range(_count(reader, 64)):
            if (key := _key(reader, body, reader.tell())) == "channel_values" and found is None:
                start, entries = reader.tell(), _entries(reader, body, 0, limit=100_000)
                found = Entry(key, start, reader.tell()), entries
            else:
                reader.skip()
        if reader.tell() != len(body):
            raise ValueError("bytes follow the map")
    if found is None:
        raise ValueError("no channel_values")
    return found
