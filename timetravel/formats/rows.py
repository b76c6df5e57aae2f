"""Rows as a store holds them: keys and bytes, not yet decoded."""

import hashlib
import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import msgpack

# The codec of a stand-in for a value that is too large to copy. Its data is the size in digits.
OVERSIZE = "oversize"
# The codec of nested maps whose values are each encoded alone, as MongoDB's saver keeps metadata.
# Its data is msgpack, in which a value is a codec with its bytes, or else the bytes of JSON.
LEAVES = "leaves"
# Makes a named tuple in half the time that its own constructor takes.
_tuple = tuple.__new__
_KEPT_BUFFER = 2**18


class Encoded(NamedTuple):
    """Stored bytes with the saver's type tag, which is empty where the store has none."""

    codec: str
    data: bytes


class Key(NamedTuple):
    """A checkpoint's place within its thread."""

    ns: str
    checkpoint_id: str


@dataclass(frozen=True, slots=True)
class CheckpointRow:
    """A stored checkpoint. `blobs` has the values that Postgres keeps outside its body."""

    thread_id: str
    ns: str
    checkpoint_id: str
    parent_id: str | None
    body: Encoded
    metadata: Encoded
    blobs: Mapping[str, Encoded] = field(default_factory=dict)

    @property
    def key(self) -> Key:
        return _tuple(Key, (self.ns, self.checkpoint_id))

    @property
    def size(self) -> int:
        size = len(self.body.data) + len(self.metadata.data)
        for blob in self.blobs.values():
            size += len(blob.data)
        return size

    def digest(self) -> bytes:
        names = sorted(self.blobs)
        values = [self.body, self.metadata, *(self.blobs[name] for name in names)]
        return _digest([self.ns, self.checkpoint_id, self.parent_id, names], values)


@dataclass(frozen=True, slots=True)
class WriteRow:
    """A stored write. `task_path` is empty where the store does not record it."""

    thread_id: str
    ns: str
    checkpoint_id: str
    task_id: str
    idx: int
    task_path: str
    channel: str
    value: Encoded

    @property
    def key(self) -> Key:
        return _tuple(Key, (self.ns, self.checkpoint_id))

    @property
    def size(self) -> int:
        return len(self.value.data)

    @property
    def order(self) -> tuple[str, str, int]:
        """The order in which LangGraph applies a checkpoint's writes."""
        return self.task_path, self.task_id, self.idx

    def digest(self) -> bytes:
        keys = [self.ns, self.checkpoint_id, self.task_id, self.idx, self.task_path, self.channel]
        return _digest(keys, [self.value])


Row = CheckpointRow | WriteRow


class _Packing(threading.local):
    def __init__(self) -> None:
        self.packer = msgpack.Packer(unicode_errors="surrogatepass")


_packing = _Packing()


def pack(value: object) -> bytes:
    """A value as msgpack, by a packer that is kept: making one takes longer than packing keys."""
    packed: bytes = _packing.packer.pack(value)
    if len(packed) > _KEPT_BUFFER:
        _packing.packer = _Packing().packer
    return packed


def _digest(keys: list[object], values: list[Encoded]) -> bytes:
    frame = [keys, [(value.codec, len(value.data)) for value in values]]
    digest = hashlib.sha256(pack(frame))
    for value in values:
        digest.update(value.data)
    return digest.digest()
