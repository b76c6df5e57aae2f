"""What a seal says about each row, and how that becomes the hash that the trail holds."""

import hashlib
from typing import NamedTuple

from timetravel.audit.lines import canonical
from timetravel.models import Checkpoint, Revision, Thread, Write

CHECKPOINT, WRITE = b"c", b"w"
_SIZE = 1 + 8 + 32


class Leaf(NamedTuple):
    """`digest` covers the row's key too. `place` only ties a missing row to a recorded deletion."""

    kind: bytes
    place: bytes
    digest: bytes


def place_of(ns: str, checkpoint_id: str) -> bytes:
    return hashlib.sha256(canonical([ns, checkpoint_id])).digest()[:8]


def pack(leaves: set[Leaf]) -> bytes:
    return b"".join(map(b"".join, sorted(leaves)))


def unpack(packed: bytes | memoryview) -> list[Leaf]:
    data = bytes(packed)
    pieces = (data[start : start + _SIZE] for start in range(0, len(data), _SIZE))
    return [Leaf(piece[:1], piece[1:9], piece[9:]) for piece in pieces]


def root_of(thread_id: str, salt: str, packed: bytes | memoryview) -> str:
    """Salted, so that it tells nothing once the thread and its salt are erased."""
    return hashlib.sha256(canonical([salt, thread_id]) + bytes(packed)).hexdigest()


def leaves_of(threads: list[Thread]) -> dict[int, set[Leaf]]:
    """By thread. Revisions are read last, so that a row replaced meanwhile is not missed."""
    found: dict[int, set[Leaf]] = {thread.pk: set() for thread in threads}
    columns = ("thread_id", "ns", "checkpoint_id", "digest")

    def add(kind: bytes, key: int, ns: str, checkpoint_id: str, digest: bytes) -> None:
        # Cut or padded, so that one forged digest cannot shift the leaves after it.
        found[key].add(Leaf(kind, place_of(ns, checkpoint_id), bytes(digest)[:32].ljust(32)))

    for kind, model in ((CHECKPOINT, Checkpoint), (WRITE, Write)):
        for row in model.objects.filter(thread__in=threads).values_list(*columns):
            add(kind, *row)
    revisions = Revision.objects.filter(thread__in=threads)
    for *row, more in revisions.values_list(*columns, "columns"):
        add(WRITE if "task_id" in more else CHECKPOINT, *row)
    return found
