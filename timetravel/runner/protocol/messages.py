"""The messages between the server and a runner process, and the pipe that carries them.

The runner first says `Hello` and describes its `Interpreter`. Then it does one job at a time:

    server                          runner
    JobRequest          ------>
                        <------     StartRequest, before the first write or node
    Permit              ------>
                        <------     WriteRequest, before each write to a store
    Permit              ------>
                        <------     SavedRows, for each save of an experiment
                        <------     JobDone or JobRaised

A request that gets no `Permit` waits until its process is killed.

A message is one line of JSON, and then the binary values in it. What JSON has no word for is an
object whose "$" names its type: `{"$": "tuple", "value": [1]}`. A dataclass or a named tuple has
its fields there instead. Only the classes that this package's modules define or import can be
named, so decoding runs none of the application's code.
"""

import dataclasses
import json
import math
import pkgutil
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from decimal import Decimal
from functools import cache
from importlib import import_module
from multiprocessing.connection import Connection
from typing import Any, Literal

from timetravel.formats.rows import Row
from timetravel.formats.store_claims import Claimant
from timetravel.formats.values import Typed, Unreadable
from timetravel.runner import protocol

from .jobs import GraphSpec
from .specs import Snapshot

_TYPE = "$"
# Python refuses to write or read a very long integer in decimal.
_MAX_INT_BITS = 64
_COLLECTIONS = (tuple, set, frozenset)
_BUILDERS: dict[str, Callable[[Any], Any]] = {
    "int": lambda digits: int(digits, 16),
    "float": float,
    "Decimal": Decimal,
    "dict": lambda flat: dict(zip(flat[::2], flat[1::2], strict=True)),
    **{kind.__name__: kind for kind in _COLLECTIONS},
}


# Raise it with any change to a message, or to a class that one carries.
VERSION = 2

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
    """An attached store: a SQLite path, or a server's URL with the store's schema."""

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
class Unfit:
    """In place of `Hello`: this interpreter cannot run graphs, and the process ends."""

    reason: str


@dataclass(frozen=True, slots=True)
class StartRequest:
    code: dict[str, Any]  # the version of the graph's code


@dataclass(frozen=True, slots=True)
class WriteRequest:
    """May it write to the store?"""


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
        data = encode(message)
        with self._sending:
            self._connection.send_bytes(data)

    def receive(self, timeout: float | None = None) -> object:
        """The next message, or None if none comes in time."""
        if timeout is None or self._connection.poll(timeout):
            return decode(self._connection.recv_bytes())
        return None

    def close(self) -> None:
        with self._sending:
            self._connection.close()


def encode(message: Any) -> bytes:
    """Raises TypeError for a value that cannot travel. A subclass arrives as its built-in type."""
    encoder = _Encoder()
    text = json.dumps(encoder.tree(message), ensure_ascii=False, separators=(",", ":"))
    # Escaped, two lone surrogates in a row would be read back as one character.
    return b"".join([text.encode(errors="surrogatepass"), b"\n", *encoder.binaries])


def decode(data: bytes) -> Any:
    """Raises ValueError if the data is not a message of this version."""
    end = data.index(b"\n")
    line, binary = data[:end], memoryview(data)[end + 1 :]

    def build(found: dict[str, Any]) -> Any:
        if (name := found.pop(_TYPE, None)) is None:
            return found
        if name == "bytes":
            return bytes(binary[slice(*found["value"])])
        if name in _BUILDERS:
            return _BUILDERS[name](found["value"])
        return _classes()[name](**found)

    try:
        return json.loads(line.decode(errors="surrogatepass"), object_hook=build)
    except (KeyError, TypeError) as error:
        raise ValueError(f"The message has an unknown part: {error}") from None


class _Encoder:
    def __init__(self) -> None:
        self.binaries: list[bytes | bytearray] = []
        self._size = 0

    def tree(self, value: Any) -> Any:
        """The value as JSON data. It has no comprehensions, which would halve the depth allowed."""
        if value is None or isinstance(value, str):
            return value
        if isinstance(value, int):
            return value if value.bit_length() <= _MAX_INT_BITS else _tagged("int", hex(value))
        if isinstance(value, float):
            return value if math.isfinite(value) else _tagged("float", float.__repr__(value))
        if isinstance(value, list):
            return [*map(self.tree, value)]
        if isinstance(value, dict):
            if _TYPE not in value and all(isinstance(key, str) for key in value):
                items = [*map(self.tree, value.values())]
                return dict(zip(value, items, strict=True))
            flat = (part for pair in value.items() for part in pair)
            return _tagged("dict", [*map(self.tree, flat)])
        if isinstance(value, bytes | bytearray):
            self.binaries.append(value)
            self._size += len(value)
            return _tagged("bytes", [self._size - len(value), self._size])
        name = type(value).__name__
        if _classes().get(name) is type(value):
            found = {_TYPE: name}
            for key in _field_names(type(value)):
                found[key] = self.tree(getattr(value, key))
            return found
        for kind in _COLLECTIONS:
            if isinstance(value, kind):
                return _tagged(kind.__name__, [*map(self.tree, value)])
        if isinstance(value, Decimal):
            return _tagged("Decimal", str(value))
        raise TypeError(f"A value of type {name} cannot pass between the server and the runner.")


def _tagged(name: str, value: Any) -> dict[str, Any]:
    return {_TYPE: name, "value": value}


def _field_names(kind: Any) -> list[str]:
    if dataclasses.is_dataclass(kind):
        return [field.name for field in dataclasses.fields(kind)]
    return list(getattr(kind, "_fields", ()))


@cache
def _classes() -> dict[str, type]:
    """The dataclasses and named tuples that may travel, by name."""
    found: dict[str, type] = {"Typed": Typed, "Unreadable": Unreadable}
    for module in pkgutil.iter_modules(protocol.__path__, f"{protocol.__name__}."):
        for kind in vars(import_module(module.name)).values():
            if not isinstance(kind, type):
                continue
            travels = dataclasses.is_dataclass(kind) or _field_names(kind)
            if travels and found.setdefault(kind.__name__, kind) is not kind:
                raise TypeError(f"The protocol has two classes named {kind.__name__}.")
    return found
