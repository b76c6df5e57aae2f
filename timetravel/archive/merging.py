"""Taking rows from a saver's calls, where a row that is already held often wins."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from timetravel.formats.rows import CheckpointRow, Key, Row, WriteRow
from timetravel.models import Checkpoint, Source, Thread, Write

from .writer import Overtaken, Slot, Written, slot_of, write_rows

# A row, and whether it replaces the one that is in its place.
Offer = tuple[Row, bool]


def merge_rows(
    source: Source, offers: Sequence[Offer], *, whole: Collection[str] | None = None
) -> Written:
    """Apply offers in order, in one transaction. A task's path, once known, is kept."""
    named = {row.thread_id for row, _ in offers}
    whole = named if whole is None else whole
    threads = source.threads.filter(digest__in=list(map(Thread.digest_of, {*named, *whole})))
    while True:
        found = list(threads.values_list("pk", "thread_id", "generation"))
        held = _held({key: thread_id for key, thread_id, _ in found}, offers)
        expected = {thread_id: generation for _, thread_id, generation in found}
        with suppress(Overtaken):  # another writer came between, so look again at what is held
            return write_rows(source, _winners(held, offers), whole=whole, expected=expected)


def _winners(held: dict[Slot, str], offers: Sequence[Offer]) -> list[Row]:
    paths = {slot[:4]: path for slot, path in held.items() if path}
    winners: list[Row] = []
    for row, replaces in offers:
        slot = (row.thread_id, *slot_of(row))
        path = ""
        if isinstance(row, WriteRow):
            replaces = replaces or bool(row.task_path and held.get(slot) == "")
            path = row.task_path or paths.get(slot[:4], "")
            row = replace(row, task_path=path)
        if replaces or slot not in held:
            held[slot] = path
            winners.append(row)
    return winners


def _held(names: dict[int, str], offers: Sequence[Offer]) -> dict[Slot, str]:
    """The places that are taken, each led by its thread's ID, with a write's task path."""
    held: dict[Slot, str] = {}
    columns: tuple[Any, ...] = ("thread_id", *Key._fields)
    if ids := {row.checkpoint_id for row, _ in offers if isinstance(row, WriteRow)}:
        writes = Write.objects.filter(thread__in=names, checkpoint_id__in=ids)
        for key, *slot, path in writes.values_list(*columns, "task_id", "idx", "task_path"):
            held[names[key], *slot] = path
    yielding = (row for row, replaces in offers if not replaces)
    if ids := {row.checkpoint_id for row in yielding if isinstance(row, CheckpointRow)}:
        live = Checkpoint.objects.filter(thread__in=names, checkpoint_id__in=ids, gone=False)
        held |= {(names[key], *slot): "" for key, *slot in live.values_list(*columns)}
    return held
