"""Deleting some of a thread's checkpoints, for a source whose only copy is the archive."""

from collections.abc import Collection, Iterable
from typing import Any

from django.db import transaction
from django.db.models import QuerySet

from timetravel.audit.actors import Actor
from timetravel.audit.chain import record
from timetravel.audit.events import Event
from timetravel.errors import Conflict
from timetravel.formats.rows import Key
from timetravel.models import Checkpoint, Source, Thread

from .erasing import erase_rows, record_erasure, require_removable
from .history import ArchivedHistory
from .needs import Metadata, delta_names, metadata_of, read_metadata
from .removing import plan_removal
from .settling import derive_whole, lock_threads


@transaction.atomic
def delete_threads(*, actor: Actor, threads: QuerySet[Thread]) -> None:
    """No tombstone is left: the rows have nowhere to come back from."""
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
    """Run IDs have no index, so this reads the metadata of the whole source, holding no lock."""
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
