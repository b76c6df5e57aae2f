"""The digests in seals, the row versions behind them, and LangGraph's own changes to rows."""

import datetime as dt
import hashlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from django.db import DatabaseError, InterfaceError
from django.db.models import QuerySet

from timetravel.archive.changes import Slot, slot_of
from timetravel.archive.recipes import Rebuilder
from timetravel.audit.events import Event
from timetravel.audit.log import details_of, is_whole
from timetravel.audit.signatures import canonical
from timetravel.audit.verification import in_order
from timetravel.formats import channels
from timetravel.formats.cipher import decrypt
from timetravel.formats.decoder import decode
from timetravel.formats.outline import Contents
from timetravel.formats.rows import CheckpointRow, Key, Row, WriteRow
from timetravel.formats.values import Unreadable, same
from timetravel.models import AuditEntry, Checkpoint, Revision, Thread, Write

CHECKPOINT, WRITE = b"c", b"w"
_SIZE = 1 + 8 + 32


class RowDigest(NamedTuple):
    """One leaf of a seal. `digest` covers the row's key too.

    `place` only ties a missing row to a recorded deletion.
    """

    kind: bytes
    place: bytes
    digest: bytes


def place_of(ns: str, checkpoint_id: str) -> bytes:
    return hashlib.sha256(canonical([ns, checkpoint_id])).digest()[:8]


def pack(leaves: set[RowDigest]) -> bytes:
    return b"".join(map(b"".join, sorted(leaves)))


def unpack(packed: bytes | memoryview) -> list[RowDigest]:
    data = bytes(packed)
    pieces = (data[start : start + _SIZE] for start in range(0, len(data), _SIZE))
    return [RowDigest(piece[:1], piece[1:9], piece[9:]) for piece in pieces]


def root_of(thread_id: str, salt: str, packed: bytes | memoryview) -> str:
    """The hash of a seal, for the trail. It is salted, so it tells nothing after an erasure."""
    return hashlib.sha256(canonical([salt, thread_id]) + bytes(packed)).hexdigest()


def leaves_of(threads: list[Thread]) -> dict[int, set[RowDigest]]:
    """The digests of each thread's rows. Revisions are read last, so none is missed."""
    found: dict[int, set[RowDigest]] = {thread.pk: set() for thread in threads}
    columns = ("thread_id", "ns", "checkpoint_id", "digest")

    def add(kind: bytes, key: int, ns: str, checkpoint_id: str, digest: bytes) -> None:
        # Cut or padded, so that one forged digest cannot shift the leaves after it.
        found[key].add(RowDigest(kind, place_of(ns, checkpoint_id), bytes(digest)[:32].ljust(32)))

    for kind, model in ((CHECKPOINT, Checkpoint), (WRITE, Write)):
        for row in model.objects.filter(thread__in=threads).values_list(*columns):
            add(kind, *row)
    revisions = Revision.objects.filter(thread__in=threads)
    for *row, more in revisions.values_list(*columns, "columns"):
        add(WRITE if "task_id" in more else CHECKPOINT, *row)
    return found


@dataclass(frozen=True, slots=True)
class RowVersion:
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
    def leaf(self) -> RowDigest:
        kind = CHECKPOINT if isinstance(self.stored, Checkpoint) else WRITE
        return RowDigest(kind, place_of(*self.key), self.digest)

    def __str__(self) -> str:
        name = name_of(self.key)
        if isinstance(self.stored, Write):
            return f"the write to {self.stored.channel[:60]!r} at {name}"
        return name


def name_of(key: Key) -> str:
    return f"checkpoint {key.checkpoint_id[:60]}" + (f" of {key.ns[:80]!r}" if key.ns else "")


def leaf_of(row: Row) -> RowDigest:
    kind = CHECKPOINT if isinstance(row, CheckpointRow) else WRITE
    return RowDigest(kind, place_of(*row.key), row.digest())


class RowVersions:
    """Every version of a thread's archived rows, each row's from oldest to newest."""

    def __init__(self, thread: Thread) -> None:
        self._rebuilder = Rebuilder(thread)
        order = ("checkpoint_id", "ns", "pk")
        checkpoints = thread.checkpoint_set.defer("summary").order_by(*order)
        current = [
            *map(RowVersion, checkpoints),
            *map(RowVersion, thread.write_set.order_by(*order)),
        ]
        self._versions = [*map(_revived, thread.revision_set.order_by("pk")), *current]

    def __iter__(self) -> Iterator[RowVersion]:
        return iter(self._versions)

    def rebuild(self, version: RowVersion) -> Row | None:
        """The row, or None unless the stored bytes give back one with the stored digest."""
        row, digest = self._unpack(version)
        if row is None or digest == version.digest:
            return row
        # The archive keeps an empty parent ID and a missing one alike.
        if isinstance(row, CheckpointRow) and row.parent_id is None:
            row = replace(row, parent_id="")
        return row if row.digest() == version.digest else None

    def as_it_is(self, version: RowVersion) -> bytes:
        """Bytes that tell one alteration of a row from the next."""
        return self._unpack(version)[1] or bytes(version.stored.stored)

    def _unpack(self, version: RowVersion) -> tuple[Row | None, bytes]:
        row: Row
        try:
            if isinstance(version.stored, Write):
                (row,) = self._rebuilder.writes([version.stored])
            else:
                row = self._rebuilder.checkpoint(version.stored)
            return row, row.digest()
        except (DatabaseError, InterfaceError):
            raise
        except Exception:  # altered bytes can fail at any stage of unpacking
            return None, b""


def _revived(revision: Revision) -> RowVersion:
    stored = Write() if "task_id" in revision.columns else Checkpoint()
    for name in ("ns", "checkpoint_id", "digest", "stored"):
        setattr(stored, name, getattr(revision, name))
    for name in ("parent_id", "task_id", "idx", "task_path", "channel"):
        if name in revision.columns:
            setattr(stored, name, revision.columns[name])
    return RowVersion(stored, replaced=True)


@dataclass(frozen=True, slots=True)
class ChangeContext:
    """What the seals say of the moment at which a row's new version came."""

    # The write's task had stored its result, or the checkpoint had a child.
    finished: bool = False
    task_failed: bool = False
    parent_deleted: bool = False


def is_langgraph_change(old: Row, new: Row, context: ChangeContext) -> bool:
    """Whether LangGraph itself makes this change to a stored row."""
    if isinstance(old, WriteRow) and isinstance(new, WriteRow):
        return _write_may_change(old, new, context)
    assert isinstance(old, CheckpointRow) and isinstance(new, CheckpointRow)
    return _checkpoint_may_change(old, new, context)


def _write_may_change(old: WriteRow, new: WriteRow, context: ChangeContext) -> bool:
    """A task's result is written once. Its question, answers and error change until it has one."""
    if old.channel != new.channel:
        return False
    clear = decrypt(old.value)
    if old.value == new.value or (
        not isinstance(clear, Unreadable) and clear == decrypt(new.value)
    ):
        return old.task_path in ("", new.task_path) or old.idx < 0
    if old.idx >= 0 or old.channel not in channels.CONTROL_WRITES:
        return False
    if old.task_id == channels.NULL_TASK:
        return True  # every `Command(resume=value)` overwrites this, even on a finished thread
    if context.finished:
        return False
    if old.channel != channels.RESUME or context.task_failed:
        return True
    before, after = decode(old.value), decode(new.value)
    if isinstance(before, list) and isinstance(after, list):
        return same(before, after[: len(before)])
    return isinstance(before, Unreadable) and before.sealed


def _checkpoint_may_change(old: CheckpointRow, new: CheckpointRow, context: ChangeContext) -> bool:
    """A head may be saved again with the same state, and `prune` cuts a survivor's parent link."""
    if old.parent_id != new.parent_id and (new.parent_id or not context.parent_deleted):
        return False
    if replace(old, parent_id=new.parent_id) == new:
        return True
    before, after = Contents(old), Contents(new)
    if before.problem or after.problem or _channels(before) != _channels(after):
        return False
    if not context.finished:
        return True
    metadata = same(decode(old.metadata), decode(new.metadata))
    return metadata and same(_routing(before), _routing(after))


def _channels(contents: Contents) -> dict[str, Any]:
    """A value that cannot be read counts by its bytes, so that two of them are not alike."""
    return {
        name: clear if not isinstance(clear := decrypt(value), Unreadable) else value
        for name, value in contents.encoded.items()
    } | {name: ascii(value) for name, value in contents.inline.items()}


def _routing(contents: Contents) -> dict[str, Any]:
    return {name: value for name, value in contents.envelope.items() if name != "channel_values"}


# What the trail says of a thread's rows: which it sealed, and which were deleted on purpose


@dataclass(frozen=True, slots=True)
class SealRecord:
    """The hash that one seal entry recorded for one thread. It is empty if the entry is damaged."""

    seq: int
    source_key: int | None
    root: str


@dataclass(slots=True)
class Deletions:
    """The places of checkpoints that left the archive, and of those that left only the store."""

    pruned: set[bytes] = field(default_factory=set)
    trimmed: set[bytes] = field(default_factory=set)
    emptied_at: dt.datetime | None = None  # when the whole thread was to leave the store

    def take(self, event: str, details: dict[str, Any], at: dt.datetime | None = None) -> None:
        listed = details.get("checkpoints")
        pairs = listed if isinstance(listed, list) else []
        places = {place_of(*pair) for pair in pairs if isinstance(pair, list) and len(pair) == 2}
        if event == Event.THREAD_PRUNED:
            self.pruned |= places
        elif event == Event.STORE_TRIM_PLANNED and isinstance(listed, list):
            self.trimmed |= places
        elif event == Event.STORE_TRIM_PLANNED:
            self.emptied_at = at


def seal_entries(thread: Thread | None = None) -> QuerySet[AuditEntry]:
    """The entries that sealed a thread, or any. The table of seals is not trusted for this."""
    entries = AuditEntry.objects.filter(event=Event.SEALED)
    return entries.filter(payload__text__contains=f'"{thread.pk}":"') if thread else entries


def roots_in(details: Any) -> dict[int, str]:
    roots = details.get("threads") if isinstance(details, dict) else None
    found = roots.items() if isinstance(roots, dict) else ()
    return {int(key): root for key, root in found if key.isdecimal() and len(key) < 19}


def seal_records_in(entries: QuerySet[AuditEntry]) -> dict[int, list[SealRecord]]:
    """What these entries sealed, by thread and oldest first."""
    records = defaultdict(list)
    for entry in in_order(entries):
        whole = is_whole(entry)
        for key, root in roots_in(details_of(entry)).items():
            records[key].append(SealRecord(entry.seq, entry.source_key, root if whole else ""))
    return records


def deletions_of(thread: Thread) -> Deletions:
    deletions, events = Deletions(), [Event.THREAD_PRUNED, Event.STORE_TRIM_PLANNED]
    for entry in in_order(AuditEntry.objects.filter(thread_key=thread.pk, event__in=events)):
        if (details := details_of(entry)) is not None and is_whole(entry):
            deletions.take(entry.event, details, entry.at)
    return deletions


def acknowledged_marks() -> dict[str, int]:
    """The marks of findings, each with the entry that acknowledged it."""
    found: dict[str, int] = {}
    for entry in in_order(AuditEntry.objects.filter(event=Event.ACKNOWLEDGED)):
        marks = (details_of(entry) or {}).get("marks")
        if is_whole(entry) and isinstance(marks, list):
            found |= dict.fromkeys(map(str, marks), entry.seq)
    return found


def may_be_missing(thread_key: int, sealed: SealRecord) -> bool:
    """Whether the thread's erasure, or its source's removal, was recorded after this seal."""
    later = AuditEntry.objects.filter(seq__gt=sealed.seq)
    removals = later.filter(event__in=[Event.SOURCE_REMOVING, Event.SOURCE_REMOVED])
    return (
        later.filter(event=Event.THREAD_ERASED, thread_key=thread_key).exists()
        or removals.filter(source_key=sealed.source_key).exists()
    )
