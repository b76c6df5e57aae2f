"""What one batch of rows changes in one thread, and locking the threads for that."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import xxhash
from django.db.models import Q
from django.utils import timezone

from timetravel.formats.cipher import is_encrypted
from timetravel.formats.outline import Outline
from timetravel.formats.rows import CheckpointRow, Key, Row, WriteRow
from timetravel.formats.spans import Splitter
from timetravel.models import Checkpoint, Item, Review, Revision, Source, Thinning, Thread, Write

from . import derived, recipes, sql, stories
from .compressing import compress
from .history import CHECKPOINTS, WRITES, ArchivedHistory, rows_at
from .search_index import Indexer
from .write_cache import Tail

# Where a row is within its thread: a checkpoint's key, or that with a write's task and index.
Slot = tuple[Any, ...]
# A row, and whether it replaces the one that is in its place.
Offer = tuple[Row, bool]
# A row to be stored, with its digest and revision.
_New = tuple[Row, bytes, int]
_LONGEST_STEP = 2**24
_WRITE_COLUMNS = ("task_id", "idx", "task_path", "channel")
_THREADS = sql.Table(Thread)
_SOURCES = sql.Table(
    Source,
    only=[
        *("id", "name", "kind", "origin", "graph", "interrupt_before", "interrupt_after"),
        *("index_encrypted", "key_paths", "attached_at", "server_url"),
    ],
)
_SOURCE = f"SELECT {_SOURCES.columns} FROM {_SOURCES.name} WHERE id = %s"
# The thread's other columns change only together with one of these.
_TELLING = (
    *("id", "source_id", "digest", "generation", "head_id", "item_count"),
    *("derived_version", "standing", "graph"),
)
_WAITING = [status.value for status in Review.IN_QUEUE]
_REVIEWED = f"SELECT thread_id FROM timetravel_review WHERE status IN {sql.marks(_WAITING)}"


def slot_of(row: Row | Checkpoint | Write) -> Slot:
    if isinstance(row, (CheckpointRow, Checkpoint)):
        return row.ns, row.checkpoint_id
    return row.ns, row.checkpoint_id, row.task_id, row.idx


def _winners(held: dict[Slot, str], offers: Sequence[Offer]) -> dict[Slot, Row]:
    """The rows to store.

    `held` has the places that are taken, each with its task's path, which is kept if known.
    """
    paths = {slot[:3]: path for slot, path in held.items() if path}
    winners = {}
    for row, replaces in offers:
        slot, path = slot_of(row), ""
        if isinstance(row, WriteRow):
            replaces = replaces or bool(row.task_path and held.get(slot) == "")
            if (path := row.task_path or paths.get(slot[:3], "")) != row.task_path:
                row = replace(row, task_path=path)
        if replaces or slot not in held:
            held[slot], winners[slot] = path, row
    return winners


def _only_pruned(row: Row, old: Checkpoint | Write, batch: Collection[Slot]) -> bool:
    """Whether a row differs only as `prune` leaves it: without the link to its deleted parent.

    The archive still has that parent, and so keeps the link. No prune left a parent that came in
    the same batch.
    """
    return (
        isinstance(row, CheckpointRow)
        and isinstance(old, Checkpoint)
        and not row.parent_id
        and (old.ns, old.parent_id) not in batch
        and replace(row, parent_id=old.parent_id).digest() == bytes(old.digest)
    )


class ThreadChange:
    """One thread's part of a batch. Store `items`, `writes`, `checkpoint_rows()`, then `finish`."""

    def __init__(self, history: ArchivedHistory) -> None:
        self.history, self.thread = history, history.thread
        self.items: list[sql.Columns] = []
        self.writes: list[sql.Columns] = []
        self.checkpoints: list[sql.Columns] = []
        self.changed = False
        self._dirty: set[str] = set()
        self._outlines: list[Outline] = []
        self._new_writes: list[WriteRow] = []
        self._reread_all = False
        if not self.thread.checkpoint_count:
            stories.begin(self.thread)

    def _split(self, new: list[_New], splitter: Splitter) -> None:
        thread = self.thread
        for row, digest, revision in new:
            self._dirty.add(row.checkpoint_id)
            columns = {
                "thread_id": thread.pk,
                "ns": row.ns,
                "checkpoint_id": row.checkpoint_id,
                "revision": revision,
                "digest": digest,
            }
            if isinstance(row, CheckpointRow):
                contents = self.history.contents(row.key)
                spans = contents.spans if contents else None
                stored = recipes.checkpoint_recipe(row, splitter, spans)
                columns |= {"stored": stored, "parent_id": row.parent_id or "", "gone": False}
                self.checkpoints.append(columns)
                thread.encrypted |= any(map(is_encrypted, (row.body, *row.blobs.values())))
                thread.deleted_at = None  # not for a write: a task can outlive its thread
            else:
                columns |= {"stored": recipes.write_recipe(row, splitter), "channel": row.channel}
                columns |= {"task_id": row.task_id, "idx": row.idx, "task_path": row.task_path}
                self.writes.append(columns)
                self._new_writes.append(row)
                thread.encrypted |= is_encrypted(row.value)
        self.items = [
            {"id": Item.key_of(thread.pk, number), "digest": digest, "data": compress(data)}
            for number, digest, data in splitter.new_items
        ]
        splitter.new_items.clear()
        thread.item_count = splitter.next_number
        self.changed = True

    def checkpoint_rows(self) -> Iterator[sql.Columns]:
        """The new checkpoints with their derived columns. Their writes are stored by now."""
        history = self.history
        keys = [Key(row["ns"], row["checkpoint_id"]) for row in self.checkpoints]
        self._outlines = [outline for key in keys if (outline := history.outline(key))]
        self._reread_all = bool(keys) and derived.learn(history, self._outlines)
        history.preload_writes(keys)
        for row, outline in zip(self.checkpoints, self._outlines, strict=True):
            yield row | self._derive(outline)

    def _derive(self, outline: Outline) -> sql.Columns:
        return derived.checkpoint_columns(self.history, outline)

    def finish(self, indexer: Indexer) -> None:
        indexer.add(self.history, self._outlines, self._new_writes)
        self.thread.generation += self._step()
        self.thread.derived_version = 0
        self._refresh({outline.key for outline in self._outlines})

    def _step(self) -> int:
        """How far a thread's generation rises.

        It depends on the rows, so that no generation comes again after a backup is restored.
        """
        if not (generation := self.thread.generation):
            return 1
        digests = b"".join([row["digest"] for row in self.writes + self.checkpoints])
        return 1 + xxhash.xxh3_64_intdigest(digests, generation) % _LONGEST_STEP

    def _refresh(self, done: set[Key]) -> None:
        """A checkpoint's summary depends on its own writes, and on its parent and their writes."""
        affected = Q(checkpoint_id__in=self._dirty) | Q(parent_id__in=self._dirty)
        derived.derive_again(self.history, Q() if self._reread_all else affected, skip=done)
        derived.count_stored(self.thread)


class Addition(ThreadChange):
    """Rows that are all new, above the floor of a tail."""

    def __init__(self, tail: Tail, offers: Sequence[Offer], *, merging: bool) -> None:
        super().__init__(tail)
        self.tail = tail
        if merging:
            keys = {row.key for row, _ in offers if isinstance(row, WriteRow)}
            held = {slot_of(write): write.task_path for key in keys for write in tail.writes(key)}
            rows = _winners(held, offers).values()
        else:
            rows = {slot_of(row): row for row, _ in offers}.values()
        if rows:
            tail.take(rows)
            self._split([(row, row.digest(), 0) for row in rows], tail.splitter)

    def _derive(self, outline: Outline) -> sql.Columns:
        columns = self.tail.columns[outline.key] = super()._derive(outline)
        return columns

    def _refresh(self, done: set[Key]) -> None:
        tail, thread, changes = self.tail, self.thread, []
        # Whether earlier steps have more to tell, so that the new ones do not just add to it all.
        retold = any(not key.ns and key.checkpoint_id < thread.head_id for key in done)
        if self._reread_all and tail.floor is not None:
            derived.derive_again(tail, Q(), skip=tail.columns)
        for key, before in tail.columns.items():
            outline = None if key in done else tail.outline(key)
            due = outline and (self._reread_all or {key[1], outline.parent_id} & self._dirty)
            if outline and due and (columns := self._derive(outline)) != before:
                changes.append(columns | {"thread_id": thread.pk, **key._asdict()})
                thread.tool_errors += (columns["tool_errors"] or 0) - (before["tool_errors"] or 0)
                retold |= columns["turns"] != before["turns"] or outline.parent in done
        sql.update(Checkpoint, changes, key_columns=3)
        if retold:
            derived.count_stored(thread)
            return
        derived.count_new(thread, self._outlines)
        ordered = sorted(done, key=lambda key: key.checkpoint_id)
        stories.add_steps(thread, (tail.columns[key] | {"ns": key.ns} for key in ordered))


class Revising(ThreadChange):
    """Rows that may be held already, in the same form or another."""

    def __init__(self, thread: Thread, offers: Sequence[Offer], *, merging: bool) -> None:
        super().__init__(ArchivedHistory(thread))
        points = {row.checkpoint_id for row, _ in offers if isinstance(row, CheckpointRow)}
        writes = {row.checkpoint_id for row, _ in offers if isinstance(row, WriteRow)}
        stored: list[Checkpoint | Write] = [
            *rows_at(CHECKPOINTS, thread, points),
            *rows_at(WRITES, thread, writes),
        ]
        held = {slot_of(found): found for found in stored}
        if merging:
            live = {slot: old for slot, old in held.items() if not getattr(old, "gone", False)}
            paths = {slot: getattr(old, "task_path", "") for slot, old in live.items()}
            rows = _winners(paths, offers)
        else:
            rows = {slot_of(row): row for row, _ in offers}
        if new := self._sift(rows, held):
            self.history.offer(row for row, _, _ in new if isinstance(row, CheckpointRow))
            self._split(new, recipes.splitter_for(thread))

    def _sift(self, rows: dict[Slot, Row], held: dict[Slot, Checkpoint | Write]) -> list[_New]:
        """The rows that are new or differ."""
        new, replaced, back = [], [], []
        for slot, row in rows.items():
            digest, old = row.digest(), held.get(slot)
            if old is None:
                new.append((row, digest, 0))
            elif bytes(old.digest) != digest and not _only_pruned(row, old, rows):
                new.append((row, digest, old.revision + 1))
                replaced.append(old)
            elif isinstance(old, Checkpoint) and old.gone:
                back.append(old.pk)
        self._retire(replaced)
        if back:
            Checkpoint.objects.filter(pk__in=back).update(gone=False)
            self.changed, self.thread.deleted_at = True, None
        return new

    def _retire(self, rows: list[Checkpoint | Write]) -> None:
        for old in rows:
            names = _WRITE_COLUMNS if isinstance(old, Write) else ("parent_id",)
            Revision.objects.create(
                thread=self.thread,
                ns=old.ns,
                checkpoint_id=old.checkpoint_id,
                revision=old.revision,
                digest=old.digest,
                stored=old.stored,
                columns={name: getattr(old, name) for name in names},
            )
            self._dirty.add(old.checkpoint_id)
            old.delete()

    def mark_missing(self, present: Collection[Slot]) -> None:
        """Keep what the source dropped, but stop counting it towards the live head."""
        thread = self.thread
        stored = thread.checkpoint_set.filter(gone=False).values_list("pk", "ns", "checkpoint_id")
        missing = [pk for pk, *slot in stored if tuple(slot) not in present]
        for start in range(0, len(missing), 1000):
            Checkpoint.objects.filter(pk__in=missing[start : start + 1000]).update(gone=True)
        # A write that vanished from a checkpoint that is still there: a backup was restored.
        slots = thread.write_set.values_list("pk", "ns", "checkpoint_id", "task_id", "idx")
        undone = [
            pk for pk, *slot in slots if tuple(slot[:2]) in present and tuple(slot) not in present
        ]
        self._retire([Write.objects.get(pk=pk) for pk in undone])
        in_source = sum(1 for slot in present if len(slot) == 2)
        if missing and not in_source:
            thread.deleted_at = timezone.now()
        self.changed |= bool(missing or undone)
        held = len(stored) - len(missing) + len(self.checkpoints)
        if withheld := in_source - held:
            Thinning.objects.update_or_create(thread=thread, defaults={"withheld": withheld})
        else:
            Thinning.objects.filter(thread=thread, withheld__gt=0).update(withheld=0)


def _locking(columns: str, where: str) -> str:
    ending = " FOR NO KEY UPDATE" if sql.session().postgres else ""
    return f"SELECT {columns} FROM {_THREADS.name} WHERE {where} ORDER BY id{ending}"


def lock_for_saving(
    source: Source, needed: Collection[str], others: Collection[str], kept: Mapping[str, Tail]
) -> list[Thread]:
    """Make the threads that are missing, and lock them all. Call it within a session."""
    known = bool(kept) and kept.keys() >= {*needed, *others}
    if known and (threads := _lock_remembered(source, kept.values())):
        return threads
    for tail in kept.values():
        tail.source_row, tail.may_have_reviews = None, True
    return _lock_named(source, needed, others, likely=known)


def _lock_remembered(source: Source, tails: Collection[Tail]) -> list[Thread]:
    """The tails' own threads, if the archive still has each as it is remembered."""
    threads = sorted((tail.thread for tail in tails), key=lambda thread: thread.pk)
    marks = sql.marks(keys := [thread.pk for thread in threads])
    # Statements of their own, since one that waited for a lock sees other tables as they were.
    found, reviewed, sources = sql.session().queries(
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
    where = f"source_id = %s AND digest IN {sql.marks(digests)}"
    values = [source.pk, *digests.values()]
    if likely and len(threads := _locked(where, values)) == len(digests):
        return threads
    statement = f"SELECT digest FROM {_THREADS.name} WHERE {where}"
    known = {digest for (digest,) in sql.query(statement, values)}
    if missing := sorted(name for name in needed if digests[name] not in known):
        blank = Thread(source=source)
        usual = {name: getattr(blank, name) for name in _THREADS.names if name != "id"}
        rows = [usual | {"thread_id": name, "digest": digests[name]} for name in missing]
        sql.insert(Thread, rows, ignore_conflicts=True)
    return _locked(where, values)


def _locked(where: str, values: list[Any]) -> list[Thread]:
    found, sources = sql.session().queries(
        (_locking(_THREADS.columns, where), values), (_SOURCE, values[:1])
    )
    if not sources:  # it was removed, so a thread that was just made fails the commit
        return []
    threads, current = list(map(_THREADS.instance, found)), _SOURCES.instance(sources[0])
    for thread in threads:
        thread.source = current
    return threads
