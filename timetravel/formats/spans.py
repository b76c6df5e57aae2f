"""Finding where msgpack elements begin and end, without decoding them.

Every function raises ValueError on bytes that are not well-formed.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import msgpack

DELTA_SNAPSHOT = 7
_ARRAY_TAGS = frozenset([*range(0x90, 0xA0), 0xDC, 0xDD])
_MAP_TAGS = frozenset([*range(0x80, 0x90), 0xDE, 0xDF])
_FLOAT_TAG, _FLOAT_BYTES = 0xCB, 9
_EXT_HEADER = {0xC7: 3, 0xC8: 4, 0xC9: 6, 0xD4: 2, 0xD5: 2, 0xD6: 2, 0xD7: 2, 0xD8: 2}


class Entry(NamedTuple):
    """One entry of a map: its decoded key, and where its value lies."""

    key: Any
    start: int
    end: int


@contextmanager
def _reading(data: bytes, start: int, end: int) -> Iterator[Any]:
    size = max(end - start, 1)
    reader = msgpack.Unpacker(max_buffer_size=size, read_size=size, unicode_errors="replace")
    try:
        reader.feed(memoryview(data)[start:end])
        yield reader
    except msgpack.StackError:
        raise  # a ValueError already, and one that says more
    except (msgpack.UnpackException, TypeError, OverflowError) as error:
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
    entries = []
    with _reading(data, start, end) as reader:
        count = reader.read_map_header()
        if count > limit:
            raise ValueError("too many entries")
        for _ in range(count):
            key_start = start + reader.tell()
            if key_start < end and (array_header(data, key_start) or is_map(data, key_start)):
                raise ValueError("a key is not a scalar")
            key = reader.unpack()
            value_start = start + reader.tell()
            reader.skip()
            entries.append(Entry(key, value_start, start + reader.tell()))
        if start + reader.tell() != end:
            raise ValueError("bytes follow the map")
    return entries


def channel_spans(body: bytes) -> tuple[Entry, list[Entry]]:
    """Where `channel_values` lies in a whole checkpoint, and where each channel's value does."""
    for entry in map_entries(body, 0, len(body), limit=64):
        if entry.key == "channel_values":
            return entry, map_entries(body, entry.start, entry.end, limit=100_000)
    raise ValueError("no channel_values")
