"""The part of a thread that a branch from one of its checkpoints starts with."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from timetravel.formats import channels
from timetravel.formats.history import inherited_writes, open_levels
from timetravel.formats.rows import CheckpointRow, Key, Row, WriteRow

from .history import ArchivedHistory

# Each rebuilt checkpoint holds a whole state.
_PAGE = 20


def lineage(history: ArchivedHistory, start: Key | None) -> dict[Key, Key]:
    """What came before a checkpoint on its branch, oldest first, each with its enclosing one.

    That is its ancestors, those of the checkpoints around it, and the subgraphs that they called.
    With no checkpoint, it is the whole thread.
    """
    stored = history.thread.checkpoint_set.order_by("checkpoint_id")
    if start:
        stored = stored.filter(checkpoint_id__lte=start.checkpoint_id)
    columns = "ns", "checkpoint_id", "parent_id", "enclosing_ns", "enclosing_id"
    rows = {
        Key(ns, own): (Key(ns, parent), Key(*outer))
        for ns, own, parent, *outer in stored.values_list(*columns)
    }
    levels = open_levels(history, start) if start else []
    kept: set[Key] = set() if start else set(rows)
    for key in levels:
        while key in rows and key not in kept:
            kept.add(key)
            key = rows[key][0]
    followed = {key.ns for key in levels}
    for key, (_, outer) in rows.items():
        if key.ns not in followed and outer in kept and outer != start:
            kept.add(key)
    return {key: outer for key, (_, outer) in rows.items() if key in kept}


def rows_for(
    history: ArchivedHistory, start: Key | None
) -> tuple[list[CheckpointRow], list[WriteRow]]:
    """The fewest rows from which a graph can run on: from a checkpoint, or else from the head."""
    known = lineage(history, start)
    keys = open_levels(history, start) if start else list(history.standing.heads)
    heads = {key.ns: key for key in known} | {key.ns: key for key in keys}
    for head in sorted(heads.values(), key=lambda key: len(key.ns)):
        # A subgraph with `checkpointer=True` has one namespace, and keeps its state between calls.
        if head not in keys and (":" not in head.ns or known[head] in keys):
            keys.append(head)
    for key in list(keys):
        outline = history.outline(key)
        keys += delta_ancestors(history, key) if outline else []
        if outline and outline.sends is None and outline.parent:
            keys.append(outline.parent)
    rows = [row for key in dict.fromkeys(keys) if (row := history.row(key))]
    return rows, [write for row in rows for write in history.writes(row.key)]


def inherited_rows(history: ArchivedHistory, start: Key, thread_id: str) -> Iterator[Sequence[Row]]:
    """The history that a branch shares with its origin, in pages, under the branch's thread ID."""
    keys, levels = list(lineage(history, start)), open_levels(history, start)
    for at in range(0, len(keys), _PAGE):
        page = keys[at : at + _PAGE]
        history.preload_writes(page)
        rows: list[Row] = [row for key in page if (row := history.row(key))]
        rows += [write for key in page for write in inherited_writes(history, levels, key)]
        yield [replace(row, thread_id=thread_id) for row in rows]


def delta_ancestors(history: ArchivedHistory, head: Key) -> list[Key]:
    """Back to a snapshot of each DeltaChannel, whose value would otherwise load as empty."""
    ancestry = history.ancestry(head)
    missing, keys = set(next(ancestry).deltas), []
    while missing and (outline := next(ancestry, None)):
        keys.append(outline.key)
        missing = (missing - outline.fields.keys()) & outline.versions.keys()
    return keys


def turn_metadata(history: ArchivedHistory, head: Key) -> dict[str, Any]:
    """The metadata of the call that made a checkpoint, gathered back to its latest input."""
    found: dict[str, Any] = {}
    for outline in history.ancestry(open_levels(history, head)[-1]):
        found = channels.application_metadata(outline.metadata) | found
        if outline.origin == "input":
            break
    return found
