"""Keeping removed rows out of the archive, and telling where they were."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from timetravel.formats.rows import Key, Row
from timetravel.models import Checkpoint, Source, Thread, Tombstone

_PAGE = 5000


class Gap(NamedTuple):
    """Removed checkpoints. `length` is 0, and `after_id` empty, where they are not known."""

    erased: bool
    length: int
    after_id: str
    # The store dropped them before they were synced. There may be none, if only a link was cut.
    unseen: bool = False


def digests_of(thread: Thread, keys: Iterable[Key]) -> dict[str, Key]:
    return {Tombstone.digest_of(thread.thread_id, *key): key for key in keys}


def bury(digests: Iterable[str], kind: Tombstone.Kind) -> None:
    """Leave tombstones. One that may be undone never takes the place of a lasting one."""
    stones = [Tombstone(digest=digest, kind=kind) for digest in sorted(digests)]
    if kind == Tombstone.Kind.DELETED:
        Tombstone.objects.bulk_create(stones, ignore_conflicts=True, batch_size=1000)
    else:
        Tombstone.objects.bulk_create(
            stones,
            update_conflicts=True,
            unique_fields=["digest"],
            update_fields=["kind"],
            batch_size=1000,
        )


def find(digests: Iterable[str]) -> Iterator[Tombstone]:
    remaining = iter(digests)
    while page := list(islice(remaining, _PAGE)):
        yield from Tombstone.objects.filter(digest__in=page)


def admitted(source: Source, rows: Sequence[Row]) -> Sequence[Row]:
    """The rows that no tombstone keeps out. A source that still holds a checkpoint keeps it."""
    # What is first saved here is new, and must never be dropped.
    if source.capabilities.written_here or not rows or not Tombstone.objects.exists():
        return rows
    places = {(row.thread_id, row.ns, row.checkpoint_id) for row in rows}
    by_digest = {Tombstone.digest_of(*place): place for place in places}
    buried = {
        by_digest[stone.digest]
        for stone in find(by_digest)
        if stone.kind != Tombstone.Kind.DELETED or not source.capabilities.live
    }
    if not buried:
        return rows
    held = Checkpoint.objects.filter(
        thread__source=source,
        thread__digest__in={Thread.digest_of(place[0]) for place in buried},
        checkpoint_id__in={place[2] for place in buried},
    )
    buried -= set(held.values_list("thread__thread_id", "ns", "checkpoint_id"))
    return [row for row in rows if (row.thread_id, row.ns, row.checkpoint_id) not in buried]


def gaps_at(thread: Thread, absent: Collection[Key]) -> dict[Key, Gap]:
    """Of these checkpoints, which the archive lacks, those that were removed on purpose."""
    keys = digests_of(thread, absent)
    return {
        keys[stone.digest]: Gap(stone.kind != Tombstone.Kind.THINNED, stone.length, stone.after_id)
        for stone in find(keys)
    }
