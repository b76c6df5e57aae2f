"""The one way in for log lines."""

import hashlib
import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, fields, replace
from typing import Any

from django.db import IntegrityError, transaction

from timetravel.archive import bulk, tombstones
from timetravel.archive.indexing import MAX_KEY_CHARS
from timetravel.audit.actors import Actor
from timetravel.audit.chain import record
from timetravel.audit.events import Event
from timetravel.models import LogKey, LogLine, Tag, Thread
from timetravel.models.retention import Tombstone

from .entries import BadLine, Entry
from .indexing import index_lines, scalars
from .names import key_names
from .scoping import permitted

MAX_REPORTED = 100
_BATCH_LINES = 500
_BATCH_CHARS = 2**21
_MAX_KEYS = 50
_COLUMNS = [column.name for column in fields(Entry) if column.name != "uid"]


@dataclass(slots=True)
class Stored:
    added: int = 0
    known: int = 0
    bad: int = 0
    # Lines that were read, and that have neither a thread ID nor a checkpoint ID.
    unnamed: int = 0
    bad_lines: list[BadLine] = field(default_factory=list)  # the first MAX_REPORTED


def store_lines(
    *,
    actor: Actor,
    entries: Iterable[Entry | BadLine],
    source_name: str = "",
    filename: str | None = None,
    progress: Callable[[int], object] = lambda count: None,
) -> Stored:
    """Commits in short batches. A file's import gets one audit entry, even if it is cut short."""
    entries = permitted(actor, entries, source_name)
    stored = Stored()
    try:
        for batch in _batches(_identified(entries, source_name, stored)):
            added = _save(batch)
            stored.added += added
            stored.known += len(batch) - added
            progress(len(batch))
    finally:
        if filename is not None and (stored.added or stored.known):
            counts = {"added": stored.added, "known": stored.known, "bad": stored.bad}
            record(Event.LOGS_IMPORTED, actor=actor, details={"file": filename} | counts)
    return stored


def _identified(
    entries: Iterable[Entry | BadLine], source_name: str, stored: Stored
) -> Iterator[tuple[str, Entry, int]]:
    """A line is known by its content, and by how many just like it came before in this file."""
    seen: Counter[bytes] = Counter()
    for entry in entries:
        if isinstance(entry, BadLine):
            stored.bad += 1
            if stored.bad <= MAX_REPORTED:
                stored.bad_lines.append(entry)
            continue
        if source_name and not entry.source_name:
            entry = replace(entry, source_name=source_name)
        stored.unnamed += not (entry.thread_id or entry.checkpoint_id)
        text = json.dumps([entry.uid, _columns(entry)], sort_keys=True, default=str)
        content = hashlib.sha256(text.encode()).digest()[:16]
        seen[content] += 1
        digest = hashlib.sha256(b"%d:%b" % (seen[content], content)).hexdigest()[:32]
        yield digest, entry, len(text)


def _batches(lines: Iterable[tuple[str, Entry, int]]) -> Iterator[dict[str, Entry]]:
    batch: dict[str, Entry] = {}
    chars = 0
    for digest, entry, size in lines:
        batch[digest] = entry
        chars += size
        if len(batch) == _BATCH_LINES or chars > _BATCH_CHARS:
            yield batch
            batch, chars = {}, 0
    if batch:
        yield batch


def _save(batch: dict[str, Entry]) -> int:
    """On Postgres, another request may store the same lines between the look and the write."""
    for _ in range(5):
        try:
            return _save_new(batch)
        except IntegrityError:
            continue
    return _save_new(batch)


@transaction.atomic
def _save_new(batch: dict[str, Entry]) -> int:
    held = set(LogLine.objects.filter(digest__in=batch).values_list("digest", flat=True))
    held |= _erased(batch)
    lines = LogLine.objects.bulk_create(
        LogLine(
            digest=digest,
            thread_digest=entry.thread_id and Thread.digest_of(entry.thread_id),
            **_columns(entry),
        )
        for digest, entry in batch.items()
        if digest not in held
    )
    bulk.insert(LogKey, [{"line_id": line.pk, "digest": d} for line in lines for d in _keys(line)])
    index_lines(lines)
    return len(lines)


def _erased(batch: dict[str, Entry]) -> set[str]:
    """The lines that were erased, and late ones from a checkpoint that was."""
    marks = [(digest, digest) for digest in batch]
    marks += [
        (Tombstone.digest_of(entry.thread_id, ns, entry.checkpoint_id), digest)
        for digest, entry in batch.items()
        if entry.thread_id and entry.checkpoint_id
        for ns in {entry.ns, ""}
    ]
    stones = tombstones.find({mark for mark, _ in marks})
    buried = {stone.digest for stone in stones if stone.kind == Tombstone.Kind.ERASED}
    return {digest for mark, digest in marks if mark in buried}


def _columns(entry: Entry) -> dict[str, Any]:
    return {name: getattr(entry, name) for name in _COLUMNS}


def _keys(line: LogLine) -> list[int]:
    """A line with a thread ID needs no key to find its thread."""
    digests = (
        Tag.key_digest(name, value)
        for path, value in ([] if line.thread_id else scalars(line.fields))
        for name in key_names(path)
        if len(value) <= MAX_KEY_CHARS
    )
    return list(dict.fromkeys(digests))[:_MAX_KEYS]
