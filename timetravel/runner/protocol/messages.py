"""The messages between the server and a runner process, and the pipe that carries them.

The runner first says `Hello`, and then does one job at a time:

    server                          runner
    JobRequest          ------>
                        <------     StartRequest, before the first write or node
    Permit              ------>
                        <------     WriteRequest, before each write to a store
    Permit              ------>
                        <------     SavedRows, for each save of an experiment
                        <------     JobDone or JobRaised

A request that gets no `Permit` waits until its process is killed.
"""

import threading
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any, Literal

from timetravel.formats.rows import Row
from timetravel.formats.store_claims import Claimant

from . import codec
from .jobs import GraphSpec
from .specs import Snapshot

# Raise it with any change to a message, or to a class that one carries.
VERSION = 1

Verb = Literal[
    "snapshot",
    "describe",
    "preview",
    "live",
    "preview_fork",
    "fork",
    "case",
    "open_store",
    "trim",
    "close_store",
]


@dataclass(frozen=True, slots=True)
class StoreAccess:
    """An attached store: a SQLite path, or a Postgres URL with its schema."""

    address: str = field(repr=False)
    schema: str = ""


@dataclass(frozen=True, slots=True)
class ArchiveAccess:
    """A `Checkpointer` source, which the run may write to while it has this lease."""

    source: str
    lease: str


# From the server.


@dataclass(frozen=True, slots=True)
class JobRequest:
    """Do a job. The runner loads the graph first, if one is named, and opens only this store."""

    verb: Verb
    spec: GraphSpec | None = None
    arguments: tuple[Any, ...] = field(default=(), repr=False)
    store: StoreAccess | ArchiveAccess | None = None
    claimant: Claimant | None = None  # who a live run is, to others that share its store


@dataclass(frozen=True, slots=True)
class PinRequest:
    """Import the application's code from this snapshot. It has no reply."""

    snapshot: Snapshot


@dataclass(frozen=True, slots=True)
class Permit:
    """The oldest open request to start or to write is granted."""


@dataclass(frozen=True, slots=True)
class Denial:
    """The oldest open request raises. Only a trim is told so, and then rolls back."""


@dataclass(frozen=True, slots=True)
class StopRequest:
    """End the job at the next step boundary."""


@dataclass(frozen=True, slots=True)
class SuspendRequest:
    """Stop after the root graph's current step, so that the run can be continued later."""


@dataclass(frozen=True, slots=True)
class FenceRequest:
    """Kill yourself at this time, by `time.monotonic`. None lifts the fence."""

    deadline: float | None


# From the runner.


@dataclass(frozen=True, slots=True)
class Hello:
    version: int


@dataclass(frozen=True, slots=True)
class StartRequest:
    code: dict[str, Any]  # the version of the graph's code


@dataclass(frozen=True, slots=True)
class WriteRequest:
    pass


@dataclass(frozen=True, slots=True)
class SavedRows:
    """Rows for the archive, each with whether it replaces one that is there."""

    offers: list[tuple[Row, bool]] = field(repr=False)


@dataclass(frozen=True, slots=True)
class JobDone:
    result: Any = field(repr=False)


@dataclass(frozen=True, slots=True)
class JobRaised:
    """`kind` names the exception's class. One of `timetravel.errors` has no traceback."""

    kind: str
    error: str
    traceback: str = ""


class MessagePipe:
    """One end of a socket pair. It is not stdout, so nothing that a node prints gets into it.

    Any thread may send. All methods raise OSError or EOFError once the other end is gone.
    """

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._sending = threading.Lock()

    @property
    def closed(self) -> bool:
        return self._connection.closed

    def send(self, message: object) -> None:
        data = codec.encode(message)
        with self._sending:
            self._connection.send_bytes(data)

    def receive(self, timeout: float | None = None) -> object:
        """The next message, or None if none comes in time."""
        if timeout is None or self._connection.poll(timeout):
            return codec.decode(self._connection.recv_bytes())
        return None

    def close(self) -> None:
        with self._sending:
            self._connection.close()
