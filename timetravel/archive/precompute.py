"""New threads, worked out before the archive is locked.

Nothing that is stored bears on them, and SQLite has one lock for all writers. So a first read
holds it only for the inserts, and leaves room for decisions and for another reader.
"""

from collections.abc import Mapping, Sequence

from timetravel.models import Checkpoint, Item, Source, Thread, Write

from . import sql
from .changes import Addition, Offer, ThreadChange
from .search_index import Indexer
from .write_cache import Tail


class Drafts:
    """The rows of new threads, ready to insert. Until then their threads have keys below zero."""

    def __init__(
        self, source: Source, offers: Mapping[str, Sequence[Offer]], *, merging: bool
    ) -> None:
        self._source, self._indexer = source, Indexer()
        self._changes: dict[str, ThreadChange] = {}
        for number, (name, own) in enumerate(offers.items(), 1):
            digest = Thread.digest_of(name)
            thread = Thread(pk=-number, source=source, thread_id=name, digest=digest)
            self._changes[name] = Addition(Tail(thread), own, merging=merging)
        changes = self._changes.values()
        self._checkpoints = [row for change in changes for row in change.checkpoint_rows()]
        for change in changes:
            change.finish(self._indexer)

    def store(self, locked: Sequence[Thread]) -> dict[str, ThreadChange]:
        """Give the drafts to these new threads. Nothing is stored if they no longer fit."""
        threads = [thread for thread in locked if thread.thread_id in self._changes]
        if not threads or _bearing(threads[0].source) != _bearing(self._source):
            return {}
        keys = {}
        for thread in threads:
            change = self._changes[thread.thread_id]
            draft = change.thread
            keys[draft.pk], moved = thread.pk, Item.key_of(thread.pk - draft.pk, 0)
            for item in change.items:
                item["id"] += moved
            draft.pk, draft.source, draft.graph = thread.pk, thread.source, thread.graph
            draft._state = thread._state
        changes = self._changes.values()
        writes = [write for change in changes for write in change.writes]
        for row in (*writes, *self._checkpoints, *self._indexer.rows):
            row["thread_id"] = keys[row["thread_id"]]
        sql.insert(Item, [item for change in changes for item in change.items])
        sql.insert(Write, writes)
        sql.insert(Checkpoint, self._checkpoints)
        self._indexer.save()
        return self._changes


def _bearing(source: Source) -> tuple[object, ...]:
    """The settings that decide how its rows are masked and indexed."""
    return source.name, source.origin_id, source.key_paths, source.index_encrypted
