"""Proving that the archive holds what a store is about to lose."""

from collections import Counter
from contextlib import closing
from dataclasses import replace

import xxhash

from timetravel.archive import tombstones
from timetravel.archive.recipes import Rebuilder
from timetravel.archive.writer import Slot, slot_of
from timetravel.errors import Conflict
from timetravel.formats.rows import OVERSIZE, CheckpointRow, Key, Row
from timetravel.models import Thread
from timetravel.sources.stores import Store

NOT_HELD = "The archive does not hold all its rows yet."
TOO_LARGE = "It has a value that is too large for the archive."


class Proof:
    """Every row of the store is rebuilt from the archive, byte for byte, or has a tombstone."""

    def __init__(self, thread: Thread, store: Store) -> None:
        self._thread, self._store = thread, store
        self._cursor = store.position({}).cursor
        self._digests: dict[Slot, bytes] = {}
        self.checkpoints: set[Key] = set()
        self.writes: Counter[Key] = Counter()
        self._sizes: Counter[Key] = Counter()
        # Postgres keeps a value once for all the checkpoints that have it.
        self._blobs: dict[Key, set[tuple[str, str, int, int]]] = {}
        self._compare()

    def _compare(self) -> None:
        thread, rebuilder = self._thread, Rebuilder(self._thread)
        points = {slot_of(stored): stored for stored in thread.checkpoint_set.all()}
        writes = {slot_of(stored): stored for stored in thread.write_set.all()}
        absent: set[Key] = set()
        with closing(self._store.rows([thread.thread_id], None)) as rows:
            for row in rows:
                self._count(row)
                try:
                    if (slot := slot_of(row)) in writes:
                        same = rebuilder.writes([writes[slot]]) == [row]
                    elif isinstance(row, CheckpointRow) and slot in points:
                        # An earlier trim has unlinked the checkpoint that it kept.
                        held = rebuilder.checkpoint(points[slot])
                        same = held == replace(row, parent_id=row.parent_id or held.parent_id)
                    else:
                        absent.add(row.key)
                        same = row.key not in points
                except KeyError:  # one of its items is gone
                    same = False
                if not same:
                    raise Conflict(NOT_HELD)
        if absent - tombstones.gaps_at(thread, absent).keys():
            raise Conflict(NOT_HELD)

    def _count(self, row: Row) -> None:
        self._digests[slot_of(row)] = row.digest()
        if isinstance(row, CheckpointRow):
            values = [row.body, row.metadata, *row.blobs.values()]
            self.checkpoints.add(row.key)
            self._sizes[row.key] += len(row.body.data) + len(row.metadata.data)
            self._blobs[row.key] = {
                (row.ns, name, xxhash.xxh3_64_intdigest(blob.data), len(blob.data))
                for name, blob in row.blobs.items()
            }
        else:
            values = [row.value]
            self.writes[row.key] += 1
            self._sizes[row.key] += row.size
        if any(value.codec == OVERSIZE for value in values):
            raise Conflict(TOO_LARGE)

    def size_of(self, leaving: set[Key]) -> int:
        freed = {blob for key in leaving for blob in self._blobs[key]}
        freed -= {blob for key in self.checkpoints - leaving for blob in self._blobs[key]}
        return sum(self._sizes[key] for key in leaving) + sum(blob[-1] for blob in freed)

    def confirm(self) -> None:
        """Raise if the store has gained a row since. It asks nothing of the archive."""
        position = self._store.position(self._cursor)
        if position.unchanged:
            return
        since = None if position.may_have_lost else position.since
        with closing(self._store.rows([self._thread.thread_id], since)) as rows:
            if any(self._digests.get(slot_of(row)) != row.digest() for row in rows):
                raise Conflict(NOT_HELD)
