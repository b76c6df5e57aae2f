"""Removing checkpoints from a thread, for retention and for the Checkpointer's own deletions.

Whatever only they use goes too, and whatever a remaining checkpoint needs stays.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

from django.db import transaction
from django.db.models import QuerySet
from django.db.models.functions import Length

from timetravel.audit.events import Actor, Event
from timetravel.audit.log import record
from timetravel.errors import Conflict
from timetravel.formats import channels
from timetravel.formats.decoder import decode
from timetravel.formats.outline import Outline
from timetravel.formats.rows import Key
from timetravel.models import Checkpoint, LogLine, Revision, Source, Thread, Write

from .erasure import erase_rows, record_erasure, require_removable
from .history import ArchivedHistory
from .recipes import Rebuilder, items_of, metadata_in
from .status import derive_whole, lock_threads

_PAGE = 500
Metadata = dict[Key, dict[str, Any]]


@dataclass(frozen=True, slots=True)
class Removal:
    """The rows and items to remove. `size` is their stored bytes, without the search index."""

    thread: Thread
    checkpoints: frozenset[Key]
    writes: int
    size: int
    rows: list[tuple[QuerySet[Any], list[int]]]

    @property
    def listed(self) -> list[list[str]]:
        """What is removed, for the audit entry against which the seals are checked."""
        return [list(key) for key in sorted(self.checkpoints)]

    def carry_out(self) -> None:
        """Delete it all, under the lock that it was planned in. Derive the thread again after."""
        thread = self.thread
        ids = sorted({key.checkpoint_id for key in self.checkpoints})
        # A line that names only its checkpoint would otherwise be lost to the thread's erasure.
        placed = LogLine.objects.filter(thread_id="", source_name__in=["", thread.source.name])
        for start in range(0, len(ids), _PAGE):
            lines = placed.filter(checkpoint_id__in=ids[start : start + _PAGE])
            lines.update(thread_id=thread.thread_id, thread_digest=thread.digest)
        for rows, keys in self.rows:
            for start in range(0, len(keys), _PAGE):
                rows.filter(pk__in=keys[start : start + _PAGE]).delete()


def plan_removal(thread: Thread, doomed: Collection[Key]) -> Removal:
    """Plan to remove checkpoints, their writes, revisions and reviews, and items left unused."""
    doomed = frozenset(doomed)
    staying: list[Checkpoint | Write | Revision] = []
    rows: list[tuple[QuerySet[Any], list[int]]] = []
    size = 0
    for model in (Write, Checkpoint, Revision):
        stored, keys = model.objects.filter(thread=thread), []
        for row in stored.iterator():
            if row.key in doomed:
                keys.append(row.pk)
                size += len(row.stored)
            else:
                staying.append(row)
        rows.append((stored, keys))
    reviews = thread.reviews.values_list("pk", *Key._fields)
    rows.append((thread.reviews.all(), [pk for pk, *place in reviews if Key(*place) in doomed]))
    used = Rebuilder(thread).items_used(staying)
    sizes = items_of(thread).values_list("pk", Length("data"))
    unused = {key: length for key, length in sizes if key not in used}
    rows.append((items_of(thread), list(unused)))
    return Removal(thread, doomed, len(rows[0][1]), size + sum(unused.values()), rows)


def read_metadata(recipe: bytes | memoryview) -> dict[str, Any]:
    metadata = decode(metadata_in(recipe))
    return metadata if isinstance(metadata, dict) else {}


def metadata_of(thread: Thread) -> Metadata:
    stored = thread.checkpoint_set.values_list("ns", "checkpoint_id", "stored")
    return {Key(ns, checkpoint_id): read_metadata(recipe) for ns, checkpoint_id, recipe in stored}


def delta_names(stored: Metadata) -> set[str]:
    """The thread's DeltaChannels. Not every checkpoint names them, so all are asked."""
    counters = (found.get("counters_since_delta_snapshot") for found in stored.values())
    return {name for counted in counters if isinstance(counted, dict) for name in counted}


def with_required_ancestors(thread: Thread, wanted: Iterable[Key]) -> set[Key]:
    """These checkpoints and all that they need, so that every one that stays has whole values."""
    stored, history = metadata_of(thread), ArchivedHistory(thread)
    names = delta_names(stored)
    # LangGraph.js marks a thread that has DeltaChannels, but need not name them.
    unnamed = not names and any("delta_writes_versioned" in found for found in stored.values())
    kept: set[Key] = set()
    queue = list(wanted)
    while queue:
        if (key := queue.pop()) in kept or key not in stored:
            continue
        kept.add(key)
        if outline := history.outline(key):
            queue += [outline.enclosing] if outline.enclosing and ":" in key.ns else []
            if outline.parent and (unnamed or _needs_parent(history, outline, names)):
                history.expect_walk(outline.parent)
                queue.append(outline.parent)
    return kept


def _needs_parent(history: ArchivedHistory, outline: Outline, deltas: set[str]) -> bool:
    assert outline.parent
    if outline.problem or (deltas - outline.fields.keys()) & outline.versions.keys():
        return True
    # Before format 4, a Postgres checkpoint's Sends are among its parent's writes.
    return outline.sends is None and any(
        write.channel == channels.SENDS for write in history.writes(outline.parent)
    )


@transaction.atomic
def delete_threads(*, actor: Actor, threads: QuerySet[Thread]) -> None:
    """Delete whole threads. No tombstone is left: the rows have nowhere to come back from."""
    erasures = [(thread, erase_rows(thread, None)) for thread in lock_threads(threads)]
    for thread, erased in erasures:
        record_erasure(actor, thread, "deleted by its application", erased)


@transaction.atomic
def keep_latest(*, actor: Actor, threads: QuerySet[Thread]) -> None:
    """Keep each namespace's head, and the ancestors from which its DeltaChannels are rebuilt."""
    removals = []
    for thread in lock_threads(threads):
        stored = metadata_of(thread)
        heads = {key.ns: key for key in sorted(stored)}.values()
        needed = _delta_ancestors(thread, heads, stored)
        removals.append((thread, stored.keys() - {*heads, *needed}))
    _remove_all(actor, removals, "pruned by its application")


def delete_for_runs(*, actor: Actor, source: Source, run_ids: Collection[str]) -> None:
    """Delete these runs' checkpoints. Run IDs have no index, so it reads all metadata."""
    recipes = Checkpoint.objects.filter(thread__source=source).values_list("thread_id", "stored")
    keys = {key for key, recipe in recipes.iterator() if _is_of(read_metadata(recipe), run_ids)}
    with transaction.atomic():
        removals = []
        for thread in lock_threads(Thread.objects.filter(pk__in=keys)):
            stored = metadata_of(thread)
            doomed = {key for key, found in stored.items() if _is_of(found, run_ids)}
            if doomed & _delta_ancestors(thread, stored.keys() - doomed, stored):
                raise Conflict(
                    f"Later checkpoints of thread {thread.thread_id!r} rebuild a DeltaChannel "
                    "from these runs. Delete the later runs too, or the whole thread."
                )
            removals.append((thread, doomed))
        _remove_all(actor, removals, "its application deleted their runs")


def _is_of(metadata: dict[str, Any], run_ids: Collection[str]) -> bool:
    return "run_id" in metadata and str(metadata["run_id"]) in run_ids


def _delta_ancestors(thread: Thread, kept: Iterable[Key], stored: Metadata) -> set[Key]:
    names = delta_names(stored)
    history, needed = ArchivedHistory(thread), set()
    for key in kept if names else ():
        missing = names
        for outline in history.ancestry(key):
            if outline.key != key:
                needed.add(outline.key)
            if not outline.problem:  # one that cannot be read proves no snapshot
                missing = (missing - outline.fields.keys()) & outline.versions.keys()
            if not missing:
                break
    return needed


def _remove_all(actor: Actor, removals: list[tuple[Thread, set[Key]]], reason: str) -> None:
    erasures, prunings = [], []
    for thread, doomed in removals:
        if doomed and len(doomed) == thread.checkpoint_count:
            erasures.append((thread, erase_rows(thread, None)))
        elif doomed:
            require_removable(thread)
            prunings.append(removal := plan_removal(thread, doomed))
            removal.carry_out()
            derive_whole(thread)
    for thread, erased in erasures:
        record_erasure(actor, thread, reason, erased)
    for removal in prunings:
        details = {"reason": reason, "checkpoints": removal.listed}
        record(Event.THREAD_PRUNED, actor=actor, thread=removal.thread, details=details)
