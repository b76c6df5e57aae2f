"""Importing a log file, undoing an import, and removing a source's lines.

Unlike an erasure, taking lines out leaves no tombstone, so the file can be imported again.
"""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from itertools import islice
from typing import IO, Any

from django.db import transaction
from django.db.models import Count, Q, QuerySet
from django.utils import timezone

from timetravel.accounts.permissions import Permission, may, require_somewhere, visible
from timetravel.archive import fulltext
from timetravel.archive.erasure import held_lines
from timetravel.audit.events import Actor, Event
from timetravel.audit.log import record
from timetravel.errors import Conflict, Forbidden, Invalid
from timetravel.formats.english import counted
from timetravel.models import LogImport, LogLine, Passage, Source, Thread

from .entries import BadLine, LogEntry
from .files import open_text
from .links import lines_of, threads_of
from .readers import read_file
from .storage import StoreResult, pushable, store_lines
from .times import Clock
from .zones import ZoneCheck, describe_miss

_FIELDS_NAMED = 8
_PAGE = 500


@dataclass(frozen=True, slots=True)
class Imported:
    stored: StoreResult
    summary: str
    notes: list[str]  # what was assumed, or may be a surprise


def import_file(
    *,
    actor: Actor,
    file: IO[bytes],
    filename: str,
    source: str = "",
    timezone: str = "",
    date_order: str = "",
    encoding: str = "",
    progress: Callable[[int], object] = lambda count: None,
) -> Imported:
    """Store a file's lines. If it has no message or misses its threads, nothing is stored."""
    require_somewhere(actor, Permission.PUSH)
    if source and not pushable(actor).filter(name=source).exists():
        raise Invalid(f"No source is named {source[:100]!r}.", field="source")
    if not (source or may(actor, Permission.PUSH)) and pushable(actor).count() == 1:
        source = pushable(actor).get().name
    clock, zones = Clock(timezone, date_order), ZoneCheck(actor, source)
    with open_text(file, encoding) as text:
        _survey(read_file(text, clock), filename, zones)
        notes = _check_zone(zones, clock)
        listed = LogImport.objects.create(
            filename=filename,
            source_name=source,
            timezone=timezone.strip(),
            actor_key=actor.key,
            actor_name=actor.name,
        )
        stored = StoreResult()
        try:
            store_lines(
                actor=actor,
                entries=read_file(text, clock),
                source_name=source,
                corrects=clock.has_zone,
                imported=listed,
                stored=stored,
                progress=progress,
            )
        finally:
            _finish(actor, listed, stored)
    if stored.bad and not (stored.added or stored.known):
        raise _unreadable(filename, stored.bad_lines[0])
    summary = (
        f"{filename}: {counted(stored.added, 'line')} added, "
        f"{stored.known:,} already held, {stored.bad:,} bad."
    )
    return Imported(stored, summary, notes + _notes(stored))


def imports_for(actor: Actor) -> QuerySet[Any]:
    """The imports that the actor may list, newest first, each with its `line_count`."""
    # A token that only sends lines has no business with what others sent.
    require_somewhere(actor, Permission.PUSH)
    require_somewhere(actor, Permission.VIEW)
    imports = LogImport.objects.annotate(line_count=Count("lines")).order_by("-pk")
    if _manages_all(actor):
        return imports
    return imports.filter(Q(source_name__in=_managed(actor)) | Q(actor_key=actor.key))


def undo_import(*, actor: Actor, key: int) -> int:
    """Delete the lines that an import added or corrected. If that is cut short, do it again."""
    with transaction.atomic():
        found = imports_for(actor).get(pk=key)
        imported = LogImport.objects.select_for_update().get(pk=found.pk)
        lines = imported.lines.all()
        keys = set(lines.values_list("pk", flat=True))
        if imported.undone_at and not keys:
            raise Conflict(f"The import of {imported.filename} is already undone.")
        if not _manages_all(actor) and lines.exclude(source_name__in=_managed(actor)).exists():
            raise Forbidden("Some of its lines belong to a source that you may not push to.")
        if keys & held_lines(Q()):
            raise Conflict(
                f"Some lines of {imported.filename} belong to a thread under a legal hold. "
                "Nothing was undone."
            )
        if not imported.undone_at:
            imported.undone_at, imported.undone_by = timezone.now(), actor.name
            imported.save()
            details = {"import": imported.pk, "file": imported.filename, "log_lines": len(keys)}
            source = Source.objects.filter(name=imported.source_name).first()
            record(Event.LOGS_IMPORT_UNDONE, actor=actor, source=source, details=details)
    return _delete(sorted(keys))


def remove_lines_of(source: Source) -> int:
    """Delete the lines that name a source, and those that only its threads show.

    Call it while the source still has its threads.
    """
    family = Source.objects.filter(Q(pk=source.pk) | Q(origin=source))
    names = list(family.values_list("name", flat=True))
    keys = set(LogLine.objects.filter(source_name__in=names).values_list("pk", flat=True))
    if LogLine.objects.filter(source_name="").exists():
        threads = Thread.objects.filter(source__in=family)
        others = Thread.objects.exclude(source__in=family)
        keys |= _unshared(_shown_by(threads) - keys, others) - held_lines(Q())
    count = _delete(sorted(keys))
    LogImport.objects.filter(source_name__in=names).delete()
    return count


def _survey(entries: Iterable[LogEntry | BadLine], filename: str, zones: ZoneCheck) -> None:
    """Reads the whole file before any of it is stored."""
    first: LogEntry | None = None
    first_bad: BadLine | None = None
    has_message = False
    for entry in entries:
        if isinstance(entry, BadLine):
            first_bad = first_bad or entry
            continue
        first = first or entry
        has_message = has_message or bool(entry.message or entry.traceback)
        zones.note(entry)
    if first is None and first_bad:
        raise _unreadable(filename, first_bad)
    if first is None:
        raise Invalid(f"{filename} has no lines.")
    if not has_message:
        names = ", ".join(name[:40] for name in list(first.fields)[:_FIELDS_NAMED])
        advice = f' Of its fields ({names}), name the one that holds the text "message".'
        raise Invalid(f"No line of {filename} has a message.{advice if names else ''}")


def _unreadable(filename: str, first: BadLine) -> Invalid:
    return Invalid(f"No line of {filename} can be read. Line {first.number}: {first.reason}.")


def _check_zone(zones: ZoneCheck, clock: Clock) -> list[str]:
    """Notes about the time zone. Whoever gave one is only told if it seems wrong."""
    if clock.has_zone:
        if offset := zones.missed_by():
            return [
                f"In {clock.zone_name}, the lines are {describe_miss(offset)}. "
                "If that zone is wrong, import the file again with the right one."
            ]
        return []
    zones.refuse_if_missed()
    if not zones.unzoned:
        return []
    note = f"UTC was assumed for {counted(zones.unzoned, 'line')} with no time zone."
    if not zones.compared:
        note += (
            " No thread of theirs is archived to check that against."
            " If it is wrong, import the file again with its zone."
        )
    return [note]


@transaction.atomic
def _finish(actor: Actor, listed: LogImport, stored: StoreResult) -> None:
    """Record the import, even one that was cut short. It stays listed if it has lines."""
    details = {"file": listed.filename, "added": stored.added, "known": stored.known}
    details |= {"bad": stored.bad, "corrected": stored.corrected}
    if stored.added or stored.corrected:
        details["import"] = listed.pk
    else:
        listed.delete()
    if stored.added or stored.known:
        record(Event.LOGS_IMPORTED, actor=actor, details=details)


def _notes(stored: StoreResult) -> list[str]:
    notes = []
    if stored.corrected:
        notes.append(f"The time of {counted(stored.corrected, 'line')} already held was corrected.")
    if stored.unnamed:
        lines = counted(stored.unnamed, "line")
        notes.append(f"{lines} named no thread or checkpoint, and can link only by business key.")
    return notes


def _manages_all(actor: Actor) -> bool:
    return may(actor, Permission.PUSH) and may(actor, Permission.VIEW)


def _managed(actor: Actor) -> list[str]:
    return list(visible(actor, pushable(actor), "pk").values_list("name", flat=True))


def _shown_by(threads: QuerySet[Thread]) -> set[int]:
    return {
        key
        for thread in threads.select_related("source").iterator()
        for key in lines_of(thread).values_list("pk", flat=True)
    }


def _unshared(keys: set[int], others: QuerySet[Thread]) -> set[int]:
    sharing = set[int]()
    for page in _pages(keys):
        showing = others.filter(threads_of(LogLine.objects.filter(pk__in=page)))
        sharing.update(showing.values_list("pk", flat=True))
    shared = (_shown_by(others.filter(pk__in=page)) for page in _pages(sharing))
    return keys.difference(*shared)


def _delete(keys: Collection[int]) -> int:
    """Delete lines in short transactions, so that other writers need not wait."""
    for page in _pages(keys):
        with transaction.atomic():
            lines = LogLine.objects.filter(pk__in=page)
            list(lines.select_for_update().order_by("pk").values("pk"))
            fulltext.remove(Passage.objects.filter(line__in=page))
            lines.delete()
    return len(keys)


def _pages(keys: Iterable[int]) -> Iterable[list[int]]:
    remaining = iter(keys)
    return iter(lambda: list(islice(remaining, _PAGE)), [])
