"""What every kind of store provides: a `Backend` that describes it, and a `Store` to read it."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from timetravel.errors import Invalid, SourceError
from timetravel.formats.rows import Row
from timetravel.models import Source
from timetravel.models.kinds import Capabilities

Cursor = dict[str, Any]
# A scan is followed by a rest this many times as long as it took. See `watcher`.
REST_FACTOR = 16


class Damaged(SourceError):
    """Some rows cannot be read, though others may be."""


class Gone(SourceError):
    """The file, the database or the tables are not there."""


class Disturbed(SourceError):
    """The store changed under a read that had no snapshot. Reading again will do."""


class Diverged(SourceError):
    """A thread has lost rows, so reading only its changes will not do. It is read in full."""


@dataclass(frozen=True, slots=True)
class ScanRange:
    """The rows that changed after a cursor.

    `since` selects them; None means that all must be read. `cursor` is to be saved once they are
    archived. `may_have_lost` is a sign of deleted rows, and `may_be_older` of a backup put in the
    store's place, whose overwritten rows have come back.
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
    # False for a store that cannot count checkpoints, or may not tell of every change. It gives 1
    # as each thread's count, and its threads are read one by one.
    exact = True
    schema = ""
    # The name of the server whose own tables are beside the checkpoints, if one's are.
    owner = ""
    # What to name its source, if the store knows better than its address.
    default_name = ""
    # The most seconds between two glances, however long the last one took.
    longest_pause = float("inf")

    @abstractmethod
    def identity(self) -> str:
        """Text that is the same for every address that leads to this store, or to a clone of it."""

    def server(self) -> str:
        """Text that tells a running server from its clones. It may change at a restart."""
        return ""

    @abstractmethod
    def scan_range(self, cursor: Cursor) -> ScanRange:
        """What has to be read to catch up from `cursor`, which is empty at first."""

    @abstractmethod
    def changed_threads(self, since: Any) -> Iterator[tuple[str, int]]:
        """Each thread that has changed rows, with how many of them are checkpoints."""

    def is_scanning(self, since: Any) -> bool:
        """Wait a moment for a scan that runs in the background. While true, glances go on."""
        return False

    def suspect_threads(self, since: Any) -> list[str]:
        """Those that `changed_threads` left out, because they may also have lost rows."""
        return []

    def loses_writes(self) -> bool:
        """Whether writes expire apart from their checkpoint. A lost one then shows no restore."""
        return False

    def was_replaced(self, old: Cursor, new: Cursor) -> bool:
        """Whether other tables took the store's place between two cursors, as in a restore."""
        return False

    def rest_after(self, scan_seconds: float) -> float:
        """How long to leave the store alone after a scan that took so long."""
        return scan_seconds * REST_FACTOR

    def glance(self, running: Sequence[str]) -> list[str]:
        """Threads that changed since the last look, of those that are cheap to find.

        They are to be read with the `since` of the last scan range. A store whose
        `changed_threads` is cheap itself has no need of this.
        """
        return []

    @abstractmethod
    def census(self) -> Iterator[tuple[str, int]]:
        """Each thread, with its number of checkpoints."""

    @abstractmethod
    def rows(self, thread_ids: Sequence[str], since: Any) -> Generator[Row, None, None]:
        """The threads' changed rows, from one snapshot, a page at a time."""

    def outside_keys(self, thread_ids: Sequence[str]) -> dict[str, dict[str, Any]]:
        """The threads' business keys that its `owner` keeps outside their checkpoints."""
        return {}

    def breakpoints_of(self, run_id: str) -> dict[str, Any] | None:
        """The breakpoints that one of its `owner`'s runs was given, or None if it does not tell."""
        return None

    def close(self) -> None:  # noqa: B027
        """Disconnect, if a connection is kept between reads."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


@dataclass(frozen=True, slots=True)
class Address:
    """Where a store is.

    `target` is an absolute path, or a URL that may hold a password; `shown` never holds one.
    """

    backend: "Backend"
    target: str = field(repr=False)
    shown: str
    default_name: str

    def open(self, schema: str = "") -> Store:
        return self.backend.open(self.target, schema)

    def with_headers(self, headers: Mapping[str, str]) -> "Address":
        if headers:
            raise Invalid("Only an Agent Server's address takes a key or headers.", field="headers")
        return self

    def of(self, source: Source) -> "Address":
        """The address, with what else a source that is attached there keeps for reaching it."""
        return self

    def columns(self) -> dict[str, str]:
        """That, as the columns of a source."""
        return {}


class Backend(ABC):
    """One kind of store. Other code asks for its capabilities, and never for its kind."""

    # What `Source.kind` holds, in up to 20 characters.
    kind: str
    capabilities: Capabilities
    # What an address looks like, in words that follow "Give".
    address_help: str
    # It is reached over the network, so its address may hold a password, and a clone on another
    # server has its identity.
    is_server: bool

    @abstractmethod
    def parse(self, text: str) -> Address | None:
        """The address that a person typed, or None if it is not of this kind."""

    def place(self, shown: str) -> str:
        """Where an address leads, whichever role connects."""
        return shown

    @abstractmethod
    def open(self, target: str, schema: str) -> Store: ...


def row_order(row: Row) -> tuple[str, str, str]:
    """The sort key that keeps a checkpoint beside its writes, so that they share a batch."""
    return row.thread_id, row.ns, row.checkpoint_id
