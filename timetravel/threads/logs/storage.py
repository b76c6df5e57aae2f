"""Storing log lines and indexing them. Every line comes in through `store_lines`."""

import datetime as dt
import hashlib
import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

from django.db import IntegrityError, transaction
from django.db.models import QuerySet

from timetravel import models
from timetravel.accounts.masking import masks_for
from timetravel.accounts.permissions import Permission, may, require_somewhere, visible
from timetravel.archive import fulltext, sql, tombstones
from timetravel.archive.mask_versions import stamp_of
from timetravel.archive.search_index import MAX_KEY_CHARS
from timetravel.audit.events import Actor
from timetravel.errors import Forbidden
from timetravel.formats.masks import Masks
from timetravel.formats.values import MASK
from timetravel.models import LogImport, LogLine, MaskStamp, Source, Tombstone
from timetravel.models.kinds import experiment_kinds

from .entries import BadLine, LogEntry
from .fields import key_names

_PAGE = 500
MAX_REPORTED = 100
_BATCH_LINES = 500
_BATCH_CHARS = 2**21
_MAX_KEYS = 50
_COLUMNS = [column.name for column in fields(LogEntry) if column.name not in ("uid", "shown_time")]


@dataclass(slots=True)
class StoreResult:
    added: int = 0
    known: int = 0
    corrected: int = 0  # of those known, the lines that another time zone moved
    bad: int = 0
    # Lines that were read, and that have neither a thread ID nor a checkpoint ID.
    unnamed: int = 0
    bad_lines: list[BadLine] = field(default_factory=list)  # the first MAX_REPORTED


@dataclass(frozen=True, slots=True)
class _IdentifiedLine:
    entry: LogEntry
    # Its digest, and then those that it has if it was stored with another source.
    digests: list[str]
    # Where a zone was given, older archives know it by the time that this made of it.
    former_digests: list[str]
    size: int


def store_lines(
    *,
    actor: Actor,
    entries: Iterable[LogEntry | BadLine],
    source_name: str = "",
    corrects: bool = False,
    imported: LogImport | None = None,
    stored: StoreResult | None = None,
    progress: Callable[[int], object] = lambda count: None,
) -> StoreResult:
    """Store the lines that are new, in short transactions, and count them in `stored`.

    `corrects` says that the sender gave a time zone, to which lines that are already stored are
    moved.
    """
    entries = _permitted(actor, entries, source_name)
    stored = stored or StoreResult()
    sources = _other_sources(actor, imported)
    for batch in _batches(_identified(entries, source_name, sources, stored)):
        added, corrected = _save(batch, corrects, imported)
        stored.added += added
        stored.known += len(batch) - added
        stored.corrected += corrected
        progress(len(batch))
    stored.bad_lines.sort(key=lambda bad: bad.number)
    return stored


def pushable(actor: Actor) -> QuerySet[Source]:
    """The sources to which the actor may send lines."""
    sources = Source.objects.exclude(kind__in=experiment_kinds())
    return visible(actor, sources, "pk", Permission.PUSH)


def key_digests(fields: dict[str, Any]) -> list[int]:
    """The business keys that a line's fields may be."""
    digests = (
        models.Tag.key_digest(name, value)
        for path, value in _scalars(fields)
        for name in key_names(path)
        if len(value) <= MAX_KEY_CHARS
    )
    return list(dict.fromkeys(digests))[:_MAX_KEYS]


def index_lines_again() -> None:
    """Index every line by the current masks. The old stamps go last, in case it is cut short."""
    last = 0
    while True:
        with transaction.atomic():
            lines = LogLine.objects.select_for_update().filter(pk__gt=last).order_by("pk")
            if not (page := list(lines[:_PAGE])):
                break
            fulltext.remove(models.Passage.objects.filter(line__in=page))
            _index_lines(page)
        last = page[-1].pk
    MaskStamp.objects.filter(thread=None).exclude(rules=stamp_of(None)).delete()


def _permitted(
    actor: Actor, entries: Iterable[LogEntry | BadLine], source_name: str
) -> Iterable[LogEntry | BadLine]:
    """Keep lines to the sources that their sender may push to.

    A line with no source can show beside any source's thread, so few may send one.
    """
    require_somewhere(actor, Permission.PUSH)
    if may(actor, Permission.PUSH):
        return entries
    names = sorted({source.name for source in pushable(actor)} | _promised(actor))
    if source_name and source_name not in names:
        raise Forbidden(f"You may not push to a source named {source_name!r}.")
    return _within(entries, names, source_name or (names[0] if len(names) == 1 else ""))


def _promised(actor: Actor) -> set[str]:
    """The sources that a token names. Its first push may make one, after its first logs."""
    kind, _, key = actor.key.partition(":")
    scopes = models.TokenScope.objects.filter(token=int(key)) if kind == "token" else []
    return {scope.name for scope in scopes}


def _within(
    entries: Iterable[LogEntry | BadLine], names: list[str], usual: str
) -> Iterator[LogEntry | BadLine]:
    for number, entry in enumerate(entries, 1):
        if isinstance(entry, BadLine):
            yield entry
        elif (name := entry.source_name or usual) in names:
            yield replace(entry, source_name=name)
        else:
            yield BadLine(number, f"it must name one of your sources: {', '.join(names)}")


def _other_sources(actor: Actor, imported: LogImport | None) -> list[str]:
    """Where a file's lines may be held already. A line with no source shows in every source."""
    if imported is None or not may(actor, Permission.PUSH):
        return []
    if imported.source_name:
        return [""]
    named = LogImport.objects.filter(undone_at=None).exclude(source_name="")
    return list(named.values_list("source_name", flat=True).distinct())


def _identified(
    entries: Iterable[LogEntry | BadLine],
    source_name: str,
    other_sources: list[str],
    stored: StoreResult,
) -> Iterator[_IdentifiedLine]:
    """Give each line its digests: of its content, and of how many like it came before.

    A time without a zone counts as it was written, so that another zone makes no new line.
    """
    seen: Counter[bytes] = Counter()
    for entry in entries:
        if isinstance(entry, BadLine):
            stored.bad += 1
            if stored.bad <= MAX_REPORTED:
                stored.bad_lines.append(entry)
            continue
        sources = [entry.source_name] if entry.source_name else [source_name, *other_sources]
        entry = replace(entry, source_name=sources[0])
        if not (entry.thread_id or entry.checkpoint_id):
            stored.unnamed += 1
        times = dict.fromkeys([entry.shown_time or entry.time, entry.time])
        texts = [_content(entry, time, source) for time in times for source in sources]
        contents = [hashlib.sha256(text.encode()).digest()[:16] for text in texts]
        seen[contents[0]] += 1
        digests = [hashlib.sha256(b"%d:%b" % (seen[contents[0]], c)).hexdigest() for c in contents]
        digests = [digest[:32] for digest in digests]
        own, former = digests[: len(sources)], digests[len(sources) :]
        yield _IdentifiedLine(entry, own, former, len(texts[0]))


def _content(entry: LogEntry, time: dt.datetime, source_name: str) -> str:
    columns = _columns(entry) | {"time": time, "source_name": source_name}
    return json.dumps([entry.uid, columns], sort_keys=True, default=str)


def _batches(lines: Iterable[_IdentifiedLine]) -> Iterator[list[_IdentifiedLine]]:
    batch: list[_IdentifiedLine] = []
    chars = 0
    for line in lines:
        batch.append(line)
        chars += line.size
        if len(batch) == _BATCH_LINES or chars > _BATCH_CHARS:
            yield batch
            batch, chars = [], 0
    if batch:
        yield batch


def _save(
    batch: list[_IdentifiedLine], corrects: bool, imported: LogImport | None
) -> tuple[int, int]:
    """Save a batch. It tries again if, on Postgres, another request stores the same lines."""
    for _ in range(5):
        try:
            return _save_new(batch, corrects, imported)
        except IntegrityError:
            continue
    return _save_new(batch, corrects, imported)


@transaction.atomic
def _save_new(
    batch: list[_IdentifiedLine], corrects: bool, imported: LogImport | None
) -> tuple[int, int]:
    """Returns how many lines it added, and how many it corrected."""
    digests = [digest for line in batch for digest in (*line.digests, *line.former_digests)]
    found = LogLine.objects.only("digest", "time", "source_name", "imported")
    held = found.in_bulk(digests, field_name="digest")
    erased = _erased(batch)
    new, moved = [], []
    for line in batch:
        entry = line.entry
        if row := _stored_as(line, held):
            if corrects and entry.shown_time and row.time != entry.time:
                row.time, row.imported_id = entry.time, imported.pk if imported else row.imported_id
                moved.append(row)
        elif line.digests[0] not in erased:
            thread = entry.thread_id and models.Thread.digest_of(entry.thread_id)
            columns = {"digest": line.digests[0], "thread_digest": thread, "imported": imported}
            new.append(LogLine(**columns, **_columns(entry)))
    LogLine.objects.bulk_update(moved, ["time", "imported"])
    lines = LogLine.objects.bulk_create(new)
    # A line with a thread ID needs no key to find its thread.
    keyed = [
        (line, key) for line in lines if not line.thread_id for key in key_digests(line.fields)
    ]
    sql.insert(models.LogKey, [{"line_id": line.pk, "digest": key} for line, key in keyed])
    _index_lines(lines)
    return len(lines), len(moved)


def _stored_as(line: _IdentifiedLine, held: dict[str, LogLine]) -> LogLine | None:
    """The row that is this line, and not its like that was written whole hours later."""
    rows = [held[digest] for digest in line.digests if digest in held]
    former = (held[digest] for digest in line.former_digests if digest in held)
    on_time = [row for row in (*rows, *former) if row.time == line.entry.time]
    return next(iter(on_time or rows), None)


def _erased(batch: list[_IdentifiedLine]) -> set[str]:
    """The lines that were erased, and late ones from a checkpoint that was."""
    marks = [
        (digest, line.digests[0])
        for line in batch
        for digest in (*line.digests, *line.former_digests)
    ]
    marks += [
        (Tombstone.digest_of(entry.thread_id, ns, entry.checkpoint_id), line.digests[0])
        for line in batch
        if (entry := line.entry).thread_id and entry.checkpoint_id
        for ns in {entry.ns, ""}
    ]
    stones = tombstones.find({mark for mark, _ in marks})
    buried = {stone.digest for stone in stones if stone.kind == Tombstone.Kind.ERASED}
    return {digest for mark, digest in marks if mark in buried}


def _columns(entry: LogEntry) -> dict[str, Any]:
    return {name: getattr(entry, name) for name in _COLUMNS}


def _index_lines(lines: Sequence[LogLine]) -> None:
    """Make lines findable. A line need not name its source, so every source's masks apply."""
    masks, stamp = masks_for(None), stamp_of(None)
    fulltext.add_lines((line, _searchable(line, masks)) for line in lines)
    if lines and not MaskStamp.objects.filter(thread=None, rules=stamp).exists():
        MaskStamp.objects.create(rules=stamp)


def _searchable(line: LogLine, masks: Masks) -> str:
    message = masks.text(line.message)
    values = [value for _, value in _scalars(masks.value(line.fields)) if value not in message]
    return "\n".join(filter(None, [line.logger, message, masks.text(line.traceback), *values]))


def _scalars(fields: dict[str, Any]) -> list[tuple[str, str]]:
    """The fields that can be searched for: not flags, and not masked values."""
    return [(n, str(v)) for n, v in fields.items() if type(v) in (str, int, float) and v != MASK]
