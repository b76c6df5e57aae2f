"""The one writer. Sync, uploads, pushes and the Checkpointer all put their rows through it."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from django.db import transaction

from timetravel.audit.events import Actor, Event
from timetravel.audit.log import record
from timetravel.errors import Conflict
from timetravel.formats.rows import Row
from timetravel.models import Checkpoint, Item, Source, Thread, Write

from . import sql, tombstones
from .changes import Addition, Offer, Revising, Slot, ThreadChange, lock_for_saving
from .recipes import Rebuilder
from .search_index import Indexer, add_outside_keys
from .status import lock_threads, refresh_status, save_threads
from .write_cache import Tail, Tails, version_of

# Each rebuilt checkpoint holds a whole state.
_PAGE = 20


class Overtaken(Exception):
    """Another writer changed a thread after these rows were read, so they may be the older."""


@dataclass(slots=True)
class Written:
    checkpoints: int = 0
    writes: int = 0
    # Every thread that changed, with its new generation.
    generations: dict[str, int] = field(default_factory=dict)


def read_generations(source: Source, thread_ids: Iterable[str]) -> dict[str, int]:
    """The threads' generations, to take before reading a store and pass on as `expected`."""
    threads = source.threads.filter(digest__in=list(map(Thread.digest_of, thread_ids)))
    return dict(threads.values_list("thread_id", "generation"))


def write_rows(
    source: Source,
    rows: Iterable[Row],
    *,
    whole: Collection[str] | None = None,
    expected: Mapping[str, int] | None = None,
    present: Mapping[str, Collection[Slot]] | None = None,
    keys: Mapping[str, Mapping[str, Any]] | None = None,
) -> Written:
    """Archive rows. Those that it already holds change nothing, so a repeat is harmless.

    Rows that were thinned away or erased are dropped.
    `whole` names the threads that are now up to date; by default, all that have rows here. Only
    those get a status and reviews, or a question answered long ago could be asked again.
    `present` gives, for threads that were read in full, every slot that the source still has.
    `keys` gives threads' business keys that no checkpoint carries.
    """
    offers = [(row, True) for row in rows]
    return write_offers(source, offers, whole, expected, present, merging=False, keys=keys)


def write_offers(
    source: Source,
    offers: Sequence[Offer],
    whole: Collection[str] | None = None,
    expected: Mapping[str, int] | None = None,
    present: Mapping[str, Collection[Slot]] | None = None,
    *,
    merging: bool = True,
    tails: Tails | None = None,
    keys: Mapping[str, Mapping[str, Any]] | None = None,
) -> Written:
    """Apply offers in order, in one transaction. See `write_rows` for the arguments.

    With `merging`, an archived row wins by default, and a task's path, once known, is kept.
    A writer that keeps adding to the same threads passes the same `tails` each time.
    """
    by_thread = _by_thread(offers)
    new = {} if expected is None else {n: o for n, o in by_thread.items() if not expected.get(n)}
    drafts = Drafts(source, new, merging=merging) if new else None
    with transaction.atomic(), sql.session():
        if len(admitted := _admitted(source, offers)) < len(offers):
            by_thread, drafts = _by_thread(admitted), None
        whole = set(by_thread if whole is None else whole)
        kept = {name: tail for name in by_thread if tails and (tail := tails.take(name))}
        threads = lock_for_saving(source, by_thread.keys(), whole, kept)
        if expected is not None and any(
            expected.get(thread.thread_id, 0) != thread.generation for thread in threads
        ):
            raise Overtaken

        drafted = drafts.store(threads) if drafts else {}
        changes: list[ThreadChange] = []
        for thread in threads:
            if (name := thread.thread_id) in drafted:
                continue
            own = by_thread[name]
            tail = _tail(thread, kept.get(name)) if tails or not thread.generation else None
            if tail and (not thread.generation or all(tail.lacks(row) for row, _ in own)):
                changes.append(Addition(tail, own, merging=merging))
                if tails:
                    transaction.on_commit(partial(tails.keep, tail))
            else:
                changes.append(change := Revising(thread, own, merging=merging))
                if present and name in present:
                    change.mark_missing(present[name])
        _store([change for change in changes if change.changed])
        changes = [*drafted.values(), *changes]
        if keys:  # before the reviews are routed, since a queue may go by one of them
            add_outside_keys([change.history for change in changes], keys)
        return _refresh_statuses(changes, whole)


class Drafts:
    """The rows of new threads, worked out before the archive is locked, with keys below zero.

    Nothing that is stored bears on them, and SQLite has one lock for all writers. So a first read
    holds it only for the inserts, and leaves room for decisions and for another reader.
    """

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


def _by_thread(offers: Sequence[Offer]) -> dict[str, list[Offer]]:
    by_thread = defaultdict(list)
    for offer in offers:
        by_thread[offer[0].thread_id].append(offer)
    return by_thread


def _admitted(source: Source, offers: Sequence[Offer]) -> Sequence[Offer]:
    rows = tombstones.admitted(source, [row for row, _ in offers])
    if len(rows) == len(offers):
        return offers
    admitted = set(map(id, rows))
    return [offer for offer in offers if id(offer[0]) in admitted]


def _tail(thread: Thread, kept: Tail | None) -> Tail:
    if kept is None or version_of(kept.thread) != version_of(thread):
        return Tail(thread)
    kept.thread = thread
    return kept


def _store(touched: list[ThreadChange]) -> None:
    sql.insert(Item, [item for change in touched for item in change.items])
    sql.insert(Write, [write for change in touched for write in change.writes])
    sql.insert(Checkpoint, [row for change in touched for row in change.checkpoint_rows()])
    indexer = Indexer()
    for change in touched:
        change.finish(indexer)
    indexer.save()


def _refresh_statuses(changes: list[ThreadChange], whole: Collection[str]) -> Written:
    touched = [change for change in changes if change.changed]
    due = [c for c in changes if c.thread.thread_id in whole and not c.thread.derived_version]
    refresh_status([change.history for change in due])
    save_threads([change.thread for change in touched if change.thread.thread_id not in whole])
    return Written(
        checkpoints=sum(len(change.checkpoints) for change in touched),
        writes=sum(len(change.writes) for change in touched),
        generations={change.thread.thread_id: change.thread.generation for change in touched},
    )


@transaction.atomic
def copy_thread(*, actor: Actor, source: Source, thread_id: str, target_id: str) -> None:
    """Copy a thread, row for row, to a new ID in the same source.

    A target that exists is refused: mixing two histories would move its live head.
    """
    found = lock_threads(source.threads.with_id(thread_id))
    if not found:
        return
    expected = {target_id: 0}
    try:
        for page in _pages(found[0]):
            copies = [replace(row, thread_id=target_id) for row in page]
            expected |= write_rows(source, copies, whole=(), expected=expected).generations
    except Overtaken:
        raise Conflict(f"Thread {target_id!r} exists already. Copy to a new ID.") from None
    write_rows(source, [], whole=[target_id])
    copy = source.threads.with_id(target_id).get()
    record(Event.THREAD_COPIED, actor=actor, thread=copy, details={"from_thread": found[0].pk})


def _pages(thread: Thread) -> Iterator[Sequence[Row]]:
    rebuilder = Rebuilder(thread)
    yield rebuilder.writes(list(thread.write_set.all()))
    stored = list(thread.checkpoint_set.order_by("checkpoint_id"))
    for start in range(0, len(stored), _PAGE):
        yield list(map(rebuilder.checkpoint, stored[start : start + _PAGE]))
