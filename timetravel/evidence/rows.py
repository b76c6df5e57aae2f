"""A thread's archived rows, old revisions included, rebuilt from the stored bytes."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from django.db import DatabaseError, InterfaceError

from timetravel.archive.recipes import Rebuilder
from timetravel.archive.writer import Slot, slot_of
from timetravel.formats.rows import CheckpointRow, Key, Row
from timetravel.models import Checkpoint, Revision, Thread, Write

from .leaves import CHECKPOINT, WRITE, Leaf, place_of


@dataclass(frozen=True, slots=True)
class Held:
    """One version of a row. `stored` is unsaved if a later version has replaced it."""

    stored: Checkpoint | Write
    replaced: bool = False

    @property
    def key(self) -> Key:
        return self.stored.key

    @property
    def slot(self) -> Slot:
        return slot_of(self.stored)

    @property
    def digest(self) -> bytes:
        return bytes(self.stored.digest)

    @property
    def gone(self) -> bool:
        return isinstance(self.stored, Checkpoint) and self.stored.gone

    @property
    def leaf(self) -> Leaf:
        kind = CHECKPOINT if isinstance(self.stored, Checkpoint) else WRITE
        return Leaf(kind, place_of(*self.key), self.digest)

    def __str__(self) -> str:
        name = name_of(self.key)
        if isinstance(self.stored, Write):
            return f"the write to {self.stored.channel[:60]!r} at {name}"
        return name


def name_of(key: Key) -> str:
    return f"checkpoint {key.checkpoint_id[:60]}" + (f" of {key.ns[:80]!r}" if key.ns else "")


def leaf_of(row: Row) -> Leaf:
    kind = CHECKPOINT if isinstance(row, CheckpointRow) else WRITE
    return Leaf(kind, place_of(*row.key), row.digest())


class HeldRows:
    """Iterates over the versions of each row from its oldest to its newest."""

    def __init__(self, thread: Thread) -> None:
        self._rebuilder = Rebuilder(thread)
        order = ("checkpoint_id", "ns", "pk")
        checkpoints = thread.checkpoint_set.defer("summary").order_by(*order)
        current = [*map(Held, checkpoints), *map(Held, thread.write_set.order_by(*order))]
        self._held = [*map(_revived, thread.revision_set.order_by("pk")), *current]

    def __iter__(self) -> Iterator[Held]:
        return iter(self._held)

    def rebuild(self, held: Held) -> Row | None:
        """None unless the stored bytes give back a row with the stored digest."""
        row, digest = self._unpack(held)
        if row is None or digest == held.digest:
            return row
        # The archive keeps an empty parent ID and a missing one alike.
        if isinstance(row, CheckpointRow) and row.parent_id is None:
            row = replace(row, parent_id="")
        return row if row.digest() == held.digest else None

    def as_it_is(self, held: Held) -> bytes:
        """What tells one alteration of a row from the next."""
        return self._unpack(held)[1] or bytes(held.stored.stored)

    def _unpack(self, held: Held) -> tuple[Row | None, bytes]:
        row: Row
        try:
            if isinstance(held.stored, Write):
                (row,) = self._rebuilder.writes([held.stored])
            else:
                row = self._rebuilder.checkpoint(held.stored)
            return row, row.digest()
        except (DatabaseError, InterfaceError):
            raise
        except Exception:  # altered bytes can fail at any stage of unpacking
            return None, b""


def _revived(revision: Revision) -> Held:
    stored = Write() if "task_id" in revision.columns else Checkpoint()
    for name in ("ns", "checkpoint_id", "digest", "stored"):
        setattr(stored, name, getattr(revision, name))
    for name in ("parent_id", "task_id", "idx", "task_path", "channel"):
        if name in revision.columns:
            setattr(stored, name, revision.columns[name])
    return Held(stored, replaced=True)
