"""The one writer. Sync, uploads, pushes and the Checkpointer all put their rows through it."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import cast

from django.db import connection, transaction

from timetravel.formats.rows import Row
from timetravel.models import Checkpoint, Item, Source, Thread, Write

from . import bulk, direct, tombstones
from .changes import Addition, Change, Offer, Revising
from .changes import Slot as Slot
from .changes import slot_of as slot_of
from .indexing import Indexer
from .settling import save_threads, settle
from .tails import Tail, Tails, version_of

_THREADS = direct.Table(Thread)
_SOURCES = direct.Table(Source, defer=["secret", "cursor", "error", "progress", "report"])


class Overtaken(Exception):
    """Another writer changed a thread after these rows were read, so they may be the older."""


@dataclass(slots=True)
class Written:
    checkpoints: int = 0
    writes: int = 0
    # Every thread that changed, with its new generation.
    generations: dict[str, int] = field(default_factory=dict)


def read_generations(source: Source, thread_ids: Iterable[str]) -> dict[str, int]:
    """Take these before reading a store, and pass them to `write_rows` as `expected`."""
    threads = source.threads.filter(digest__in=list(map(Thread.digest_of, thread_ids)))
    return dict(threads.values_list("thread_id", "generation"))


def write_rows(
    source: Source,
    rows: Iterable[Row],
    *,
    whole: Collection[str] | None = None,
    expected: Mapping[str, int] | None = None,
    present: Mapping[str, Collection[Slot]] | None = None,
) -> Written:
    """Archive rows. Those that it already holds change nothing, so a repeat is harmless.

    Rows that were thinned away or erased are dropped.
    `whole` names the threads that are now up to date; by default, all that have rows here. Only
    those get a status and reviews, or a question answered long ago could be asked again.
    `present` gives, for threads that were read in full, every slot that the source still has.
    """
    offers = [(row, True) for row in rows]
    return write_offers(source, offers, whole=whole, expected=expected, present=present)


def write_offers(
    source: Source,
    offers: Sequence[Offer],
    *,
    whole: Collection[str] | None = None,
    expected: Mapping[str, int] | None = None,
    present: Mapping[str, Collection[Slot]] | None = None,
    merging: bool = False,
    tails: Tails | None = None,
) -> Written:
    """As `write_rows`. With `merging`, a row that is held wins unless the offer says otherwise.

    A writer that keeps adding to the same threads passes the same `tails` each time.
    """
    with transaction.atomic(), direct.session():
        by_thread: dict[str, list[Offer]] = defaultdict(list)
        for offer in _admitted(source, offers):
            by_thread[offer[0].thread_id].append(offer)
        whole = set(by_thread if whole is None else whole)
        kept = {name: tail for name in by_thread if tails and (tail := tails.take(name))}
        threads = _lock(source, by_thread.keys(), whole, likely=kept.keys() >= by_thread.keys())
        if expected is not None and any(
            expected.get(thread.thread_id, 0) != thread.generation for thread in threads
        ):
            raise Overtaken

        changes: list[Change] = []
        for thread in threads:
            name, own = thread.thread_id, by_thread[thread.thread_id]
            tail = _tail(thread, kept.get(name)) if tails or not thread.generation else None
            if tail and (not thread.generation or all(tail.lacks(row) for row, _ in own)):
                changes.append(Addition(tail, own, merging=merging))
                if tails:
                    transaction.on_commit(partial(tails.keep, tail))
            else:
                changes.append(change := Revising(thread, own, merging=merging))
                if present and name in present:
                    change.mark_missing(present[name])
        return _store(changes, whole)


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


def _store(changes: list[Change], whole: Collection[str]) -> Written:
    touched = [change for change in changes if change.changed]
    bulk.insert(Item, [item for change in touched for item in change.items])
    bulk.insert(Write, [write for change in touched for write in change.writes])
    bulk.insert(Checkpoint, [row for change in touched for row in change.checkpoint_rows()])
    indexer = Indexer()
    for change in touched:
        change.finish(indexer)
    indexer.save()

    due = [c for c in changes if c.thread.thread_id in whole and not c.thread.derived_version]
    settle([change.history for change in due])
    save_threads([change.thread for change in touched if change.thread.thread_id not in whole])
    return Written(
        checkpoints=sum(len(change.checkpoints) for change in touched),
        writes=sum(len(change.writes) for change in touched),
        generations={change.thread.thread_id: change.thread.generation for change in touched},
    )


def _lock(
    source: Source, needed: Collection[str], others: Collection[str], *, likely: bool
) -> list[Thread]:
    """As `lock_threads`, after making those that are needed, unless they `likely` exist."""
    digests = {thread_id: Thread.digest_of(thread_id) for thread_id in {*needed, *others}}
    if not digests:
        return []
    where = f"WHERE source_id = %s AND digest IN {direct.marks(digests)}"
    values = [source.pk, *digests.values()]
    if likely and len(threads := _locked(where, values)) == len(digests):
        return threads
    known = {row[0] for row in direct.query(f"SELECT digest FROM {_THREADS.name} {where}", values)}
    if missing := sorted(name for name in needed if digests[name] not in known):
        blank = Thread(source=source)
        usual = {name: getattr(blank, name) for name in _THREADS.names if name != "id"}
        rows = [usual | {"thread_id": name, "digest": digests[name]} for name in missing]
        bulk.insert(Thread, rows, ignore_conflicts=True)
    return _locked(where, values)


def _locked(where: str, values: list[object]) -> list[Thread]:
    thread, source, width = _THREADS.name, _SOURCES.name, len(_THREADS.names)
    found = direct.query(
        f"SELECT {_THREADS.columns}, {_SOURCES.columns} FROM {thread}"
        f" JOIN {source} ON {source}.id = source_id {where} ORDER BY {thread}.id"
        + (f" FOR NO KEY UPDATE OF {thread}" if connection.vendor == "postgresql" else ""),
        values,
    )
    threads = [_THREADS.instance(row[:width]) for row in found]
    current = _SOURCES.instance(found[0][width:]) if found else None
    for locked in threads:
        locked.source = cast(Source, current)
    return threads
