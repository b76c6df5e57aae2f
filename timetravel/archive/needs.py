"""Which other checkpoints a checkpoint cannot be read or continued without."""

from collections.abc import Iterable
from typing import Any

from timetravel.formats import channels
from timetravel.formats.decoding import decode
from timetravel.formats.outline import Outline
from timetravel.formats.rows import Key
from timetravel.models import Thread

from .history import ArchivedHistory
from .recipes import metadata_in

Metadata = dict[Key, dict[str, Any]]


def read_metadata(recipe: bytes | memoryview) -> dict[str, Any]:
    metadata = decode(metadata_in(recipe))
    return metadata if isinstance(metadata, dict) else {}


def metadata_of(thread: Thread) -> Metadata:
    stored = thread.checkpoint_set.values_list("ns", "checkpoint_id", "stored")
    return {Key(ns, checkpoint_id): read_metadata(recipe) for ns, checkpoint_id, recipe in stored}


def delta_names(stored: Metadata) -> set[str]:
    """Not every checkpoint names its DeltaChannels, so the names come from the whole thread."""
    counters = (found.get("counters_since_delta_snapshot") for found in stored.values())
    return {name for counted in counters if isinstance(counted, dict) for name in counted}


def with_needs(thread: Thread, wanted: Iterable[Key]) -> set[Key]:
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
