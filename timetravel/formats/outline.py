"""A checkpoint's structure, read without decoding the state that it holds."""

import datetime as dt
import uuid
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import xxhash

from . import channels, spans
from .channels import is_trigger
from .cipher import decrypt, is_encrypted
from .decoder import decode
from .rows import LEAVES, CheckpointRow, Encoded, Key
from .spans import MAX_ROUTING_BYTES
from .values import Unreadable, plain, unwrap

_GREGORIAN_EPOCH = dt.datetime(1582, 10, 15, tzinfo=dt.timezone.utc)
_PLAIN_CODECS = ("msgpack", "json", "null", "bytes", "bytearray")
# The key of a `Listing` in a checkpoint's envelope.
LISTING = "timetravel_listing"


@dataclass(frozen=True, slots=True)
class Listing:
    """What runs next, as a server's API lists it. Only a row that was made from JSON has one.

    Each task has its ID, its node, and its place among the Sends, or None. `partial` marks a graph
    that the server does not know, and so shows with only the fields and nodes of the outer one.
    `before` and `after` are the breakpoints that the run was given which stopped here.
    `past` is only in an experiment's job: the nodes of each step that led here, if all are known.
    """

    tasks: list[tuple[str, str, int | None]]
    partial: bool = False
    before: list[str] = field(default_factory=list)
    after: list[str] = field(default_factory=list)
    past: list[list[str]] | None = None

    @classmethod
    def load(cls, data: Any) -> "Listing | None":
        match data:
            case {"tasks": list(tasks), "before": list(before), "after": list(after)}:
                sound = [task for task in tasks if isinstance(task, list) and len(task) == 3]
                listed = [(str(a), str(b), at if type(at) is int else None) for a, b, at in sound]
                sides = [*map(str, before)], [*map(str, after)]
                return cls(listed, bool(data.get("partial")), *sides, data.get("past"))
        return None


@dataclass(slots=True)
class Outline:
    """A checkpoint's structure. `fields` has a fingerprint of each stored field's value."""

    key: Key
    parent_id: str | None
    metadata: dict[str, Any]
    time: dt.datetime | None = None
    size: int = 0  # of the stored state, in bytes
    version: int = 0
    versions: dict[str, int] = field(default_factory=dict)
    seen: dict[str, dict[str, int]] = field(default_factory=dict)
    triggers: dict[str, Any] = field(default_factory=dict)
    # None where a checkpoint before format 4 leaves its Sends in its parent's writes.
    sends: list[Any] | None = None
    fields: dict[str, int] = field(default_factory=dict)
    deltas: frozenset[str] = frozenset()
    listing: Listing | None = None
    # Set if what runs next cannot be told; `flaw` is also set if only some state is unreadable.
    problem: Unreadable | None = None
    flaw: Unreadable | None = None
    encrypts_metadata: bool = False
    parent: Key | None = field(init=False)
    # The scalars that the application put into its config.
    given: dict[str, Any] = field(init=False)

    def __post_init__(self) -> None:
        self.parent = Key(self.key.ns, self.parent_id) if self.parent_id else None
        self.given = channels.application_metadata(self.metadata)
        if self.listing or channels.has_servers_own(self.metadata):
            self.given = {k: v for k, v in self.given.items() if not channels.is_servers_own(k, v)}

    @property
    def step(self) -> int | None:
        step = self.metadata.get("step")
        return step if type(step) is int and abs(step) < 2**31 else None

    @property
    def origin(self) -> str:
        """What LangGraph calls the checkpoint's `source`: input, loop, update or fork."""
        origin = self.metadata.get("source")
        return origin[:20] if isinstance(origin, str) else ""

    @property
    def is_our_edit(self) -> bool:
        return self.origin == "update" and channels.RUN_TAG in self.metadata

    @property
    def enclosing(self) -> Key | None:
        """The checkpoint whose task called this subgraph."""
        ns, parents = self.key.ns, _mapping(self.metadata.get("parents"))
        if not parents:
            return None
        path = channels.graph_path(ns)
        # A `checkpointer=True` subgraph drops the task IDs from its namespace.
        outer = [
            name
            for name in parents
            if ns.startswith(f"{name}|")
            or (ns and not name)
            or (":" not in ns and path.startswith(f"{channels.graph_path(name)}|"))
        ]
        nearest = max(outer, key=len, default=None)
        return None if nearest is None else Key(nearest, str(parents[nearest]))


class Contents:
    """A checkpoint's envelope, with each channel's value decoded only on request."""

    def __init__(self, row: CheckpointRow) -> None:
        self.encoded: dict[str, Encoded] = {}
        # Where the channels lie in the body, if that is msgpack in the clear.
        self.spans: list[spans.MapEntry] | None = None
        envelope = self._open(row.body)
        if not isinstance(envelope, dict | Unreadable):
            envelope = Unreadable("not a checkpoint: it is a single value, not a record")
        self.problem = envelope if isinstance(envelope, Unreadable) else None
        self.envelope = _mapping(envelope)
        self.inline = _mapping(self.envelope.get("channel_values"))
        for name, blob in row.blobs.items():
            if blob.codec != "empty":
                self.encoded[name] = blob
                self.inline.pop(name, None)  # a delta snapshot leaves a marker there

    def _open(self, stored: Encoded) -> Any:
        body = decrypt(stored)
        if isinstance(body, Unreadable):
            return body
        if body.codec != "msgpack":
            return decode(body)
        try:
            whole, entries = spans.channel_spans(body.data)
        except (ValueError, IndexError):
            return decode(body)
        self.spans = entries if body is stored else None
        for name, start, end in entries:
            self.encoded[str(name)] = Encoded("msgpack", body.data[start:end])
        rest = body.data[: whole.start] + b"\x80" + body.data[whole.end :]
        return decode(Encoded("msgpack", rest))

    @property
    def names(self) -> list[str]:
        return [*self.inline, *self.encoded]

    def value(self, name: str) -> Any:
        return decode(self.encoded[name]) if name in self.encoded else self.inline.get(name)

    def fingerprint(self, name: str) -> int:
        if name not in self.encoded:
            return _fingerprint(self.inline[name])
        clear = decrypt(self.encoded[name])  # the same value encrypts differently each time
        return xxhash.xxh3_64_intdigest(
            (self.encoded[name] if isinstance(clear, Unreadable) else clear).data
        )


def _open_metadata(row: CheckpointRow) -> tuple[dict[str, Any], Unreadable | None]:
    found = decode(row.metadata) if row.metadata.data else None
    if found is None or isinstance(found, dict):
        return _mapping(found), None
    reason = found.reason if isinstance(found, Unreadable) else "not a record"
    return {}, Unreadable(f"missing its metadata, which is {reason}")


def has_encrypted_metadata(row: CheckpointRow) -> bool:
    """Whether it is encrypted as a whole, or each value by itself as MongoDB's saver does."""
    metadata = row.metadata
    if metadata.codec != LEAVES:
        return is_encrypted(metadata)
    for leaf in _mapping(decode(Encoded("msgpack", metadata.data))).values():
        match leaf:
            case [str(codec), bytes(data)] if is_encrypted(Encoded(codec, data)):
                return True
    return False


def read_outline(row: CheckpointRow, contents: Contents | None = None) -> Outline:
    contents, (metadata, bad_metadata) = contents or Contents(row), _open_metadata(row)
    envelope = contents.envelope
    time = _time(envelope.get("ts")) or _time_in_id(row.checkpoint_id)
    outline = partial(Outline, row.key, row.parent_id or None, metadata, time)
    outline = partial(outline, encrypts_metadata=has_encrypted_metadata(row))
    if contents.problem:
        return outline(problem=contents.problem, flaw=contents.problem)

    version = envelope["v"] if type(envelope.get("v")) is int else 1
    versions = _counters(envelope.get("channel_versions"))
    if listing := Listing.load(envelope.get(LISTING)):
        versions = dict.fromkeys(contents.names, 0)
    seen = {
        node: _counters(counters)
        for node, counters in _mapping(envelope.get("versions_seen")).items()
        if node not in channels.NOT_NODES
    }

    def left_by_node(name: str) -> bool:
        """Before format 3, a node that ran left its name in a channel of that name."""
        maybe = name in seen or metadata.get("source") != "loop"
        return bool(maybe and contents.value(name) == name)

    routing = [len(blob.data) for name, blob in contents.encoded.items() if is_trigger(name)]
    if sum(routing) > MAX_ROUTING_BYTES:
        too_big = Unreadable(f"routed by channels of more than {MAX_ROUTING_BYTES >> 20} MiB")
        return outline(problem=too_big, flaw=too_big)

    triggers: dict[str, Any] = {}
    fields: dict[str, int] = {}
    for name in contents.names:
        if name == channels.START:
            triggers[name] = None
        elif is_trigger(name) or (version < 3 and left_by_node(name)):
            triggers[name] = contents.value(name)
        elif name == channels.ROOT and isinstance(root := contents.value(name), dict):
            fields |= {str(key): _fingerprint(value) for key, value in root.items()}
        elif channels.is_state(name):
            fields[name] = contents.fingerprint(name)

    counted = _mapping(metadata.get("counters_since_delta_snapshot"))
    deltas = frozenset(name for name in counted if name in versions and name not in fields)
    sends = contents.value(channels.SENDS) or envelope.get("pending_sends")
    problem = _first_unreadable([*triggers.values(), sends])
    odd = [name for name, blob in row.blobs.items() if blob.codec not in _PLAIN_CODECS]
    return outline(
        size=row.size,
        version=version,
        versions=versions,
        seen=seen,
        triggers=triggers,
        sends=None if version < 4 and row.body.codec == "jsonb" and not sends else _sends(sends),
        fields=fields,
        deltas=deltas,
        listing=listing,
        problem=problem,
        flaw=problem or bad_metadata or _first_unreadable(map(contents.value, odd)),
    )


def changed_fields(before: Outline | None, after: Outline) -> list[str]:
    """The state fields whose value differs from the parent's."""
    old = before.fields if before else {}
    deltas = after.deltas | (before.deltas if before else frozenset())
    changed = []
    for name in {*old, *after.fields, *deltas}:
        if name in deltas:
            differs = after.versions.get(name) != (before.versions.get(name) if before else None)
        else:
            differs = old.get(name) != after.fields.get(name)
        if differs:
            changed.append(name)
    return sorted(changed)


def _first_unreadable(values: Iterable[Any]) -> Unreadable | None:
    for value in values:
        if isinstance(value, Unreadable):
            return value
    return None


def _sends(stored: Any) -> list[Any]:
    sends = unwrap(stored)
    if not isinstance(sends, list):
        return []
    if len(sends) == 2 and all(isinstance(half, list) for half in sends):
        return list(sends[1])  # some LangGraph.js releases store [seen, sends]
    return sends


def _mapping(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        return {}
    for key in value:
        if type(key) is not str:
            return {str(key): item for key, item in value.items()}
    return value.copy()


def _counters(versions: Any) -> dict[str, int]:
    """Each channel's version as a number. It is stored as one, or as text that starts with one."""
    counters = {}
    for name, version in versions.items() if isinstance(versions, dict) else ():
        digits = str(version).partition(".")[0]
        counters[str(name)] = int(digits) if digits.isdecimal() and len(digits) < 100 else 0
    return counters


def _fingerprint(value: Any) -> int:
    return xxhash.xxh3_64_intdigest(ascii(value).encode())


def _time(text: Any) -> dt.datetime | None:
    try:
        time = dt.datetime.fromisoformat(text)
        return _plausible(
            time.astimezone(dt.timezone.utc)
            if time.tzinfo
            else time.replace(tzinfo=dt.timezone.utc)
        )
    except (ValueError, TypeError, OverflowError):
        return None


def _time_in_id(checkpoint_id: str) -> dt.datetime | None:
    """A version 6 UUID holds its time, which is readable even when the checkpoint is not."""
    try:
        number = uuid.UUID(checkpoint_id).int
    except ValueError:
        return None
    if (number >> 76) & 0xF != 6:
        return None
    ticks = (number >> 80) << 12 | (number >> 64) & 0xFFF
    return _plausible(_GREGORIAN_EPOCH + dt.timedelta(microseconds=ticks // 10))


def _plausible(time: dt.datetime) -> dt.datetime | None:
    return time if 1970 <= time.year < 9000 else None


def plain_metadata(row: CheckpointRow) -> dict[str, Any]:
    """A checkpoint's metadata as JSON would hold it, however its saver encodes it."""
    found: dict[str, Any] = plain(_open_metadata(row)[0])
    return found
