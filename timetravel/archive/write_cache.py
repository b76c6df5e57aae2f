"""The newest rows of a thread, kept in memory so that adding to it takes few queries."""

import threading
from collections.abc import Iterable, Sequence
from itertools import chain, filterfalse
from typing import Any

from django.db import connection

from timetravel.formats.rows import CheckpointRow, Key, Row, WriteRow
from timetravel.formats.spans import Splitter
from timetravel.models import Checkpoint, Thread
from timetravel.models.fields import stored_text

from . import sql
from .history import ArchivedHistory
from .recipes import Rebuilder, splitter_for

_KEPT_CHECKPOINTS = 4
_KEPT_THREADS = 500
_KEPT_BYTES = 32 * 2**20
# What remembering one item's digest and one passage's takes, roughly.
_ITEM_BYTES = 250
_FLOOR = """
SELECT max(checkpoint_id {order}) FROM timetravel_write WHERE thread_id = %s
UNION ALL SELECT max(checkpoint_id {order}) FROM timetravel_checkpoint WHERE thread_id = %s
UNION ALL SELECT max(parent_id {order}) FROM timetravel_checkpoint WHERE thread_id = %s
"""


class Tail(ArchivedHistory):
    """A thread's newest rows: each one whose checkpoint ID, or its parent's, is above a floor.

    Checkpoint IDs rise with time, so new rows land there, and nothing has to be read to learn
    that they are new. A tail that began with its thread has no floor, and makes no query at all.
    """

    def __init__(self, thread: Thread) -> None:
        super().__init__(thread)
        self.floor = _floor(thread) if thread.generation else None
        self._splitter: Splitter | None = None
        # The derived columns that are stored for each of its checkpoints.
        self.columns: dict[Key, dict[str, Any]] = {}
        # The digests of passages, tags and masking rules that the thread is known to have.
        self.indexed: set[tuple[str, int]] = set()
        self.knows_index = not thread.generation
        # As of the last time that its lock was taken: what `thread.source` was made from, and
        # whether a review may be waiting.
        self.source_row: object = None
        self.may_have_reviews = bool(thread.generation)
        self._row_bytes = 0

    @property
    def splitter(self) -> Splitter:
        """Hold the thread's lock."""
        self._splitter = self._splitter or splitter_for(self.thread)
        return self._splitter

    def covers(self, key: Key) -> bool:
        return self.floor is None or stored_text(key.checkpoint_id) > self.floor

    def lacks(self, row: Row) -> bool:
        """Whether the row's place is certainly free."""
        if not self.covers(key := row.key):
            return False
        if isinstance(row, CheckpointRow):
            return key not in self._offered
        place = row.task_id, row.idx
        return all((held.task_id, held.idx) != place for held in self._writes.get(key, ()))

    def take(self, rows: Iterable[Row]) -> None:
        """Add rows that it lacks."""
        for row in rows:
            self._row_bytes += row.size
            if isinstance(row, WriteRow):
                self._writes.setdefault(row.key, []).append(row)
            else:
                self._offered[key := row.key] = row
                self._outlines.pop(key, None)
        self._tasks.clear()
        vars(self).pop("standing", None)

    def newest(self, ns: str) -> Key | None:
        return max((key for key in self._offered if key.ns == ns), default=None)

    @property
    def size(self) -> int:
        """Roughly, the bytes that it holds."""
        # A row that was read is held twice: whole, and as its items.
        read = 2 * sum(row.size for row in self._recent.values())
        lists = self._splitter.size if self._splitter else 0
        return self._row_bytes + read + lists + self.thread.item_count * _ITEM_BYTES

    def trim(self) -> None:
        """Now and then, raise the floor over all but the last few checkpoints."""
        if not self._offered and len(self._stored) == 1:
            return  # the head was just read, and the next checkpoint will be compared with it
        if len(self._offered) >= 2 * _KEPT_CHECKPOINTS:
            last = sorted(key.checkpoint_id for key in self._offered)[-_KEPT_CHECKPOINTS - 1]
            leaving = [row for key, row in self._offered.items() if key.checkpoint_id <= last]
            passed = [text for row in leaving for text in (row.checkpoint_id, row.parent_id or "")]
            self.floor = max(self.floor or "", *map(stored_text, passed))
        elif not self._stored:  # nothing was read from below the floor either
            return
        caches: Sequence[dict[Key, Any]] = (
            *(self._offered, self._recent, self._contents, self._stored, self._writes),
            *(self._outlines, self._tasks, self.columns, self.stories),
        )
        for key in filterfalse(self.covers, set().union(*caches)):
            for cache in caches:
                cache.pop(key, None)
        self._rebuilder = Rebuilder(self.thread)
        rows: Iterable[Row] = chain(self._offered.values(), *self._writes.values())
        self._row_bytes = sum(row.size for row in rows)

    def stored(self, key: Key) -> Checkpoint | None:
        """A checkpoint's model instance. The tail's own rows have none."""
        return None if self.covers(key) else super().stored(key)

    def preload_writes(self, keys: list[Key]) -> None:
        for key in filter(self.covers, keys):
            self._writes.setdefault(key, [])
        super().preload_writes(keys)

    def expect_walk(self, key: Key) -> None:
        if not self.covers(key):
            super().expect_walk(key)

    def subgraph_heads(self, key: Key) -> list[Key]:
        if self.floor is not None or self.shapes.keys() <= {""}:
            return super().subgraph_heads(key)
        outlines = filter(None, map(self.outline, sorted(self._offered)))
        heads = {outline.key.ns: outline.key for outline in outlines if outline.enclosing == key}
        return list(heads.values())


def _floor(thread: Thread) -> str:
    """The highest ID that the archive has, in the order of code points, as Python compares."""
    order = 'COLLATE "C"' if connection.vendor == "postgresql" else ""
    found = sql.query(_FLOOR.format(order=order), [thread.pk] * 3)
    return max(highest or "" for (highest,) in found)


def version_of(thread: Thread) -> tuple[Any, ...]:
    """What tells a thread's states apart. The generation cannot, since the first is always 1."""
    return thread.pk, thread.generation, thread.head_id, thread.item_count


class Tails:
    """The tails of the threads that one writer saved last, by thread ID.

    A tail is taken out while it is being changed, and put back only after the commit. Whoever uses
    one first checks that the archive's thread is still at the tail's version.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._kept: dict[str, tuple[Tail, int]] = {}
        self._size = 0

    def peek(self, thread_id: str) -> Tail | None:
        return self._kept.get(thread_id, (None,))[0]

    def take(self, thread_id: str) -> Tail | None:
        with self._lock:
            return self._pop(thread_id)

    def keep(self, tail: Tail) -> None:
        tail.trim()
        size = tail.size
        with self._lock:
            self._pop(tail.thread.thread_id)
            self._kept[tail.thread.thread_id] = tail, size
            self._size += size
            while len(self._kept) > _KEPT_THREADS or self._size > _KEPT_BYTES:
                self._pop(next(iter(self._kept)))

    def _pop(self, thread_id: str) -> Tail | None:
        tail, size = self._kept.pop(thread_id, (None, 0))
        self._size -= size
        return tail
