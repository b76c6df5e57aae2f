"""Taking the locks of the threads that a save is about to change."""

from collections.abc import Collection, Mapping
from typing import Any

from timetravel.models import Review, Source, Thread

from . import bulk, direct
from .sessions import session
from .tails import Tail

_THREADS = direct.Table(Thread)
_SOURCES = direct.Table(
    Source,
    only=[
        *("id", "name", "kind", "origin", "graph", "interrupt_before", "interrupt_after"),
        *("index_encrypted", "key_paths", "attached_at"),
    ],
)
_SOURCE = f"SELECT {_SOURCES.columns} FROM {_SOURCES.name} WHERE id = %s"
# The thread's other columns change only together with one of these.
_TELLING = (
    *("id", "source_id", "digest", "generation", "head_id", "item_count"),
    *("derived_version", "standing", "graph"),
)
_WAITING = [status.value for status in Review.IN_QUEUE]
_REVIEWED = f"SELECT thread_id FROM timetravel_review WHERE status IN {direct.marks(_WAITING)}"


def _locking(columns: str, where: str) -> str:
    ending = " FOR NO KEY UPDATE" if session().postgres else ""
    return f"SELECT {columns} FROM {_THREADS.name} WHERE {where} ORDER BY id{ending}"


def lock_for_saving(
    source: Source, needed: Collection[str], others: Collection[str], kept: Mapping[str, Tail]
) -> list[Thread]:
    """As `lock_threads`, after making those that are needed. Call it within a session."""
    known = bool(kept) and kept.keys() >= {*needed, *others}
    if known and (threads := _lock_remembered(source, kept.values())):
        return threads
    for tail in kept.values():
        tail.source_row, tail.may_have_reviews = None, True
    return _lock_named(source, needed, others, likely=known)


def _lock_remembered(source: Source, tails: Collection[Tail]) -> list[Thread]:
    """The tails' own threads, if the archive still has each as it is remembered."""
    threads = sorted((tail.thread for tail in tails), key=lambda thread: thread.pk)
    marks = direct.marks(keys := [thread.pk for thread in threads])
    # Statements of their own, since one that waited for a lock sees other tables as they were.
    found, reviewed, sources = session().queries(
        (_locking(", ".join(_TELLING), f"id IN {marks} AND deleted_at IS NULL"), keys),
        (f"{_REVIEWED} AND thread_id IN {marks}", [*_WAITING, *keys]),
        (_SOURCE, [source.pk]),
    )
    remembered = [tuple([getattr(thread, name) for name in _TELLING]) for thread in threads]
    if found != remembered or any(thread.source_id != source.pk for thread in threads):
        return []
    for tail in tails:
        tail.may_have_reviews = (tail.thread.pk,) in reviewed
        if tail.source_row != sources[0]:
            tail.source_row, tail.thread.source = sources[0], _SOURCES.instance(sources[0])
    return threads


def _lock_named(
    source: Source, needed: Collection[str], others: Collection[str], *, likely: bool
) -> list[Thread]:
    digests = {thread_id: Thread.digest_of(thread_id) for thread_id in {*needed, *others}}
    if not digests:
        return []
    where = f"source_id = %s AND digest IN {direct.marks(digests)}"
    values = [source.pk, *digests.values()]
    if likely and len(threads := _locked(where, values)) == len(digests):
        return threads
    statement = f"SELECT digest FROM {_THREADS.name} WHERE {where}"
    known = {digest for (digest,) in direct.query(statement, values)}
    if missing := sorted(name for name in needed if digests[name] not in known):
        blank = Thread(source=source)
        usual = {name: getattr(blank, name) for name in _THREADS.names if name != "id"}
        rows = [usual | {"thread_id": name, "digest": digests[name]} for name in missing]
        bulk.insert(Thread, rows, ignore_conflicts=True)
    return _locked(where, values)


def _locked(where: str, values: list[Any]) -> list[Thread]:
    found, sources = session().queries(
        (_locking(_THREADS.columns, where), values), (_SOURCE, values[:1])
    )
    if not sources:  # it was removed, so a thread that was just made fails the commit
        return []
    threads, current = list(map(_THREADS.instance, found)), _SOURCES.instance(sources[0])
    for thread in threads:
        thread.source = current
    return threads
