"""Taking some checkpoints out of a thread, with all that only they use."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from django.db.models import QuerySet
from django.db.models.functions import Length

from timetravel.formats.rows import Key
from timetravel.models import Checkpoint, LogLine, Revision, Thread, Write

from .recipes import Rebuilder, items_of

_PAGE = 500


@dataclass(frozen=True, slots=True)
class Removal:
    """`size` is the stored bytes of the rows and items, without the search index."""

    thread: Thread
    checkpoints: frozenset[Key]
    writes: int
    size: int
    rows: list[tuple[QuerySet[Any], list[int]]]

    @property
    def listed(self) -> list[list[str]]:
        """For the audit entry, against which the seals are checked."""
        return [list(key) for key in sorted(self.checkpoints)]

    def carry_out(self) -> None:
        """Hold the thread's lock since this was planned, and derive the thread again after."""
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
    """Their writes, revisions and reviews go too, and every item that nothing else uses."""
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
