"""The one writer. Sync, uploads, pushes and the Checkpointer all put their rows through it."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from django.db import transaction
from django.db.models import Q
from django.utils import timezone

from timetravel.formats.cipher import is_encrypted
from timetravel.formats.outline import Outline
from timetravel.formats.rows import CheckpointRow, Key, Row, WriteRow
from timetravel.models import Checkpoint, Item, Revision, Source, Thread, Write
from timetravel.models.retention import Thinning, Trim

from . import bulk, deriving, recipes, tombstones
from .history import ArchivedHistory, NewHistory
from .indexing import Indexer
from .settling import lock_threads, save_threads, settle

# Where a row is within its thread: a checkpoint's key, or that with a write's task and index.
Slot = tuple[Any, ...]


class Overtaken(Exception):
    """Another writer changed a thread after these rows were read, so they may be the older."""


@dataclass(slots=True)
class Written:
    checkpoints: int = 0
    writes: int = 0
    # Every thread that changed, with its new generation.
    generations: dict[str, int] = field(default_factory=dict)


def slot_of(row: Row | Checkpoint | Write) -> Slot:
    if isinstance(row, CheckpointRow | Checkpoint):
        return row.ns, row.checkpoint_id
    return row.ns, row.checkpoint_id, row.task_id, row.idx


def read_generations(source: Source, thread_ids: Iterable[str]) -> dict[str, int]:
    """Take these before reading a store, and pass them to `write_rows` as `expected`."""
    threads = source.threads.filter(digest__in=list(map(Thread.digest_of, thread_ids)))
    return dict(threads.values_list("thread_id", "generation"))


@transaction.atomic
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
    by_thread: dict[str, dict[Slot, Row]] = defaultdict(dict)
    for row in tombstones.admitted(source, list(rows)):
        by_thread[row.thread_id][slot_of(row)] = row
    whole = set(by_thread if whole is None else whole)
    threads = _lock(source, by_thread.keys(), whole)
    if expected is not None and any(
        expected.get(thread.thread_id, 0) != thread.generation for thread in threads
    ):
        raise Overtaken

    changes = [_Change(thread, by_thread[thread.thread_id]) for thread in threads]
    for change in changes:
        if present and change.thread.thread_id in present and not change.fresh:
            change.mark_missing(present[change.thread.thread_id])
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


def _lock(source: Source, needed: Collection[str], others: Collection[str]) -> list[Thread]:
    digests = {thread_id: Thread.digest_of(thread_id) for thread_id in {*needed, *others}}
    wanted = source.threads.filter(digest__in=digests.values())
    known = set(wanted.values_list("digest", flat=True))
    Thread.objects.bulk_create(
        (
            Thread(source=source, thread_id=thread_id, digest=digests[thread_id])
            for thread_id in sorted(needed)
            if digests[thread_id] not in known
        ),
        ignore_conflicts=True,
    )
    return lock_threads(wanted)


class _Change:
    """What a batch changes in one thread."""

    def __init__(self, thread: Thread, rows: dict[Slot, Row]) -> None:
        self.thread = thread
        self.fresh = thread.generation == 0
        self.history = (
            NewHistory(thread, [*rows.values()]) if self.fresh else ArchivedHistory(thread)
        )
        self.items: list[dict[str, Any]] = []
        self.writes: list[dict[str, Any]] = []
        self.checkpoints: list[dict[str, Any]] = []
        self.changed = False
        self._dirty: set[str] = set()
        self._outlines: list[Outline] = []
        self._new_writes: list[WriteRow] = []
        self._reread_all = False
        if new := self._sift(rows):
            self._split(new)

    def _sift(self, rows: dict[Slot, Row]) -> list[tuple[Row, bytes, int]]:
        """The rows that are new or differ, each with its digest and revision."""
        held: dict[Slot, Checkpoint | Write] = {}
        for model, kind in () if self.fresh else ((Checkpoint, CheckpointRow), (Write, WriteRow)):
            ids = {row.checkpoint_id for row in rows.values() if isinstance(row, kind)}
            stored = model.objects.filter(thread=self.thread, checkpoint_id__in=ids)
            held |= {slot_of(found): found for found in stored}
        new, replaced, back = [], [], []
        for slot, row in rows.items():
            digest, old = row.digest(), held.get(slot)
            if old is None:
                new.append((row, digest, 0))
            elif bytes(old.digest) != digest and not self._only_trimmed(row, old):
                new.append((row, digest, old.revision + 1))
                replaced.append(old)
            elif isinstance(old, Checkpoint) and old.gone:
                back.append(old.pk)
        self._retire(replaced)
        if back:
            Checkpoint.objects.filter(pk__in=back).update(gone=False)
        self.changed |= bool(new or back)
        # A task that outlives its thread's deletion can still leave a write.
        if back or any(isinstance(row, CheckpointRow) for row, _, _ in new):
            self.thread.deleted_at = None
        return new

    def _only_trimmed(self, row: Row, old: Checkpoint | Write) -> bool:
        """A trim unlinks the checkpoint that it keeps. The archive still has the parent."""
        return (
            isinstance(row, CheckpointRow)
            and isinstance(old, Checkpoint)
            and not row.parent_id
            and replace(row, parent_id=old.parent_id).digest() == bytes(old.digest)
            and Trim.objects.filter(thread=self.thread).exists()
        )

    def _retire(self, rows: list[Checkpoint | Write]) -> None:
        for old in rows:
            names = ("task_id", "idx", "task_path", "channel")
            Revision.objects.create(
                thread=self.thread,
                ns=old.ns,
                checkpoint_id=old.checkpoint_id,
                revision=old.revision,
                digest=old.digest,
                stored=old.stored,
                columns={
                    name: getattr(old, name)
                    for name in (names if isinstance(old, Write) else ("parent_id",))
                },
            )
            self._dirty.add(old.checkpoint_id)
            old.delete()

    def _split(self, new: list[tuple[Row, bytes, int]]) -> None:
        thread, splitter = self.thread, recipes.splitter_for(self.thread)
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
                self.history.offer([row])
                stored = recipes.checkpoint_recipe(row, splitter)
                columns |= {"stored": stored, "parent_id": row.parent_id or "", "gone": False}
                self.checkpoints.append(columns)
                thread.encrypted |= any(map(is_encrypted, (row.body, *row.blobs.values())))
            else:
                columns |= {"stored": recipes.write_recipe(row, splitter), "channel": row.channel}
                columns |= {"task_id": row.task_id, "idx": row.idx, "task_path": row.task_path}
                self.writes.append(columns)
                self._new_writes.append(row)
                thread.encrypted |= is_encrypted(row.value)
        self.items = [
            {"id": Item.key_of(thread.pk, number), "digest": digest, "data": recipes.compress(data)}
            for number, digest, data in splitter.new_items
        ]
        thread.item_count = splitter.next_number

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
        deleted = bool(missing) and not any(len(slot) == 2 for slot in present)
        if deleted:
            thread.deleted_at = timezone.now()
        self.changed |= bool(missing or undone)
        held = len(stored) - len(missing) + len(self.checkpoints)
        if withheld := sum(len(slot) == 2 for slot in present) - held:
            Thinning.objects.update_or_create(thread=thread, defaults={"withheld": withheld})
        else:
            Thinning.objects.filter(thread=thread, withheld__gt=0).update(withheld=0)

    def checkpoint_rows(self) -> list[dict[str, Any]]:
        """The new checkpoints with their derived columns. Their writes are stored by now."""
        history = self.history
        keys = [Key(row["ns"], row["checkpoint_id"]) for row in self.checkpoints]
        self._outlines = [outline for key in keys if (outline := history.outline(key))]
        self._reread_all = deriving.learn(history, self._outlines)
        history.preload_writes(keys)
        return [
            row | deriving.checkpoint_columns(history, outline)
            for row, outline in zip(self.checkpoints, self._outlines, strict=True)
        ]

    def finish(self, indexer: Indexer) -> None:
        thread = self.thread
        indexer.add(self.history, self._outlines, self._new_writes)
        thread.generation += 1
        thread.derived_version = 0
        if self.fresh:
            deriving.count_new(thread, self._outlines)
            return
        # A checkpoint's summary depends on its own writes, and on its parent and their writes.
        affected = Q(checkpoint_id__in=self._dirty) | Q(parent_id__in=self._dirty)
        done = {outline.key for outline in self._outlines}
        deriving.derive_again(self.history, Q() if self._reread_all else affected, skip=done)
        deriving.count_stored(thread)
