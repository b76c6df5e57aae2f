"""Deleting some of a thread's checkpoints, for a source whose only copy is the archive."""

from collections.abc import Collection, Iterable
from typing import Any

from django.db import transaction
from django.db.models import QuerySet

from timetravel.audit.actors import Actor
from timetravel.audit.chain import record
from timetravel.audit.events import Event
from timetravel.errors import Conflict
from timetravel.formats.decoding import decode
from timetravel.formats.rows import Key
from timetravel.models import Checkpoint, Source, Thread

from .erasing import delete_rows, require_settled
from .history import ArchivedHistory
from .recipes import Rebuilder, items_of, metadata_in
from .settling import derive_whole, lock_threads

_PAGE = 500


@transaction.atomic
def delete_threads(*, actor: Actor, threads: QuerySet[Thread]) -> None:
    locked = lock_threads(threads)
    for thread in locked:
        delete_rows(thread)
    for thread in locked:
        details = {"reason": "deleted by its application"}
        record(Event.THREAD_ERASED, actor=actor, thread=thread, details=details)


@transaction.atomic
def keep_latest(*, actor: Actor, threads: QuerySet[Thread]) -> None:
    """Keep each namespace's head, and the ancestors from which its DeltaChannels are rebuilt."""
    removals = []
    for thread in lock_threads(threads):
        stored = _metadata(thread)
        heads = {key.ns: key for key in sorted(stored)}.values()
        needed = _delta_ancestors(thread, heads, stored)
        removals.append((thread, stored.keys() - {*heads, *needed}))
    _remove_all(actor, removals, "pruned by its application")


def delete_for_runs(*, actor: Actor, source: Source, run_ids: Collection[str]) -> None:
    """Run IDs have no index, so this reads the metadata of the whole source, holding no lock."""
    recipes = Checkpoint.objects.filter(thread__source=source).values_list("thread_id", "stored")
    keys = {key for key, recipe in recipes.iterator() if _is_of(_read(recipe), run_ids)}
    with transaction.atomic():
        removals = []
        for thread in lock_threads(Thread.objects.filter(pk__in=keys)):
            stored = _metadata(thread)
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


def _read(recipe: bytes | memoryview) -> dict[str, Any]:
    metadata = decode(metadata_in(recipe))
    return metadata if isinstance(metadata, dict) else {}


def _metadata(thread: Thread) -> dict[Key, dict[str, Any]]:
    stored = thread.checkpoint_set.values_list("ns", "checkpoint_id", "stored")
    return {Key(ns, checkpoint_id): _read(recipe) for ns, checkpoint_id, recipe in stored}


def _delta_ancestors(
    thread: Thread, kept: Iterable[Key], stored: dict[Key, dict[str, Any]]
) -> set[Key]:
    """Not every checkpoint names its DeltaChannels, so the names come from the whole thread."""
    counters = (found.get("counters_since_delta_snapshot") for found in stored.values())
    names = {name for counted in counters if isinstance(counted, dict) for name in counted}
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
    removals = [(thread, doomed) for thread, doomed in removals if doomed]
    events = [_remove(thread, doomed) for thread, doomed in removals]
    for event, (thread, doomed) in zip(events, removals, strict=True):
        details = {"reason": reason, "checkpoints": len(doomed)}
        record(event, actor=actor, thread=thread, details=details)


def _remove(thread: Thread, doomed: set[Key]) -> Event:
    """Their writes, revisions and reviews go too, and every item that nothing else uses."""
    if len(doomed) == thread.checkpoint_count:
        delete_rows(thread)
        return Event.THREAD_ERASED
    require_settled(thread)
    for rows in (thread.checkpoint_set, thread.write_set, thread.reviews):
        places = rows.values_list("pk", "ns", "checkpoint_id")
        _delete(rows.all(), [pk for pk, *place in places if Key(*place) in doomed])
    thread.revision_set.all().delete()
    used = Rebuilder(thread).items_used([*thread.checkpoint_set.all(), *thread.write_set.all()])
    _delete(items_of(thread), [*set(items_of(thread).values_list("pk", flat=True)) - used])

    derive_whole(thread)
    return Event.THREAD_PRUNED


def _delete(rows: QuerySet[Any], keys: list[int]) -> None:
    for start in range(0, len(keys), _PAGE):
        rows.filter(pk__in=keys[start : start + _PAGE]).delete()
