"""What sync needs from a store, whichever database it is in."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

from timetravel.errors import SourceError
from timetravel.formats.rows import Row

Cursor = dict[str, Any]


class Damaged(SourceError):
    """Some rows cannot be read, though others may be."""


class Gone(SourceError):
    """The file, the database or the tables are not there."""


class Disturbed(SourceError):
    """The store changed under a read that had no snapshot. Reading again will do."""


@dataclass(frozen=True, slots=True)
class ScanRange:
    """`since` selects the rows changed after the old cursor; None means that all must be read.

    `cursor` is to be saved once they are archived. `may_have_lost` is a sign of deleted rows, and
    `may_be_older` of a backup put in the store's place, whose overwritten rows have come back.
    """

    since: Any
    cursor: Cursor
    unchanged: bool = False
    may_have_lost: bool = False
    may_be_older: bool = False


class Store(ABC):
    """A read-only connection. Every method raises SourceError if the store cannot be read."""

    # A shallow saver overwrites its one checkpoint, so each changed thread is read in full.
    shallow = False
    schema = ""

    @abstractmethod
    def identity(self) -> str:
        """Text that is the same for every address that leads to this store, or to a clone of it."""

    def server(self) -> str:
        """Text that tells a running server from its clones. It may change at a restart."""
        return ""

    @abstractmethod
    def position(self, cursor: Cursor) -> ScanRange: ...

    @abstractmethod
    def changed_threads(self, since: Any) -> Iterator[tuple[str, int]]:
        """Each thread that has changed rows, with how many of them are checkpoints."""

    def was_replaced(self, old: Cursor, new: Cursor) -> bool:
        """Whether other tables took the store's place between two cursors, as in a restore."""
        return False

    def glance(self, running: Sequence[str]) -> list[str]:
        """Threads that changed since the last look, of those that are cheap to find.

        They are to be read with the `since` of the last position. A store whose
        `changed_threads` is cheap itself has no need of this.
        """
        return []

    @abstractmethod
    def census(self) -> Iterator[tuple[str, int]]:
        """Each thread, with its number of checkpoints."""

    @abstractmethod
    def rows(self, thread_ids: Sequence[str], since: Any) -> Generator[Row, None, None]:
        """The threads' changed rows, from one snapshot, a page at a time."""

    @abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def row_order(row: Row) -> tuple[str, str, str]:
    """Keeps a checkpoint beside its writes, so that they usually share a batch."""
    return row.thread_id, row.ns, row.checkpoint_id
