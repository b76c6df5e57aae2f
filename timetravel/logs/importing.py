"""Importing a file, for the command and the upload page alike."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import IO

from django.db import transaction

from timetravel.access.permissions import Permission, may, require_somewhere
from timetravel.audit.actors import Actor
from timetravel.audit.chain import record
from timetravel.audit.events import Event
from timetravel.errors import Invalid
from timetravel.formats.wording import counted
from timetravel.models import LogImport

from .entries import BadLine, Entry
from .files import open_text
from .reading import read_file
from .scoping import pushable
from .storing import Stored, store_lines
from .times import Clock
from .zones import ZoneCheck, describe_miss

_FIELDS_NAMED = 8


@dataclass(frozen=True, slots=True)
class Imported:
    stored: Stored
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
    """Raises `Invalid`, and stores nothing, if the file has no message or misses its threads."""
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
        stored = Stored()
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


def _survey(entries: Iterable[Entry | BadLine], filename: str, zones: ZoneCheck) -> None:
    """Reads the whole file before any of it is stored."""
    first: Entry | None = None
    first_bad: BadLine | None = None
    has_message = False
    for entry in entries:
        if isinstance(entry, BadLine):
            first_bad = first_bad or entry
            continue
        first = first or entry
        has_message = has_message or bool(entry.message or entry.traceback)
        zones.note(entry)
    if first is None:
        raise (
            _unreadable(filename, first_bad) if first_bad else Invalid(f"{filename} has no lines.")
        )
    if not has_message:
        names = ", ".join(name[:40] for name in list(first.fields)[:_FIELDS_NAMED])
        advice = f' Of its fields ({names}), name the one that holds the text "message".'
        raise Invalid(f"No line of {filename} has a message.{advice if names else ''}")


def _unreadable(filename: str, first: BadLine) -> Invalid:
    return Invalid(f"No line of {filename} can be read. Line {first.number}: {first.reason}.")


def _check_zone(zones: ZoneCheck, clock: Clock) -> list[str]:
    """Whoever gives a zone has the last word, and is only told if it seems wrong."""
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
def _finish(actor: Actor, listed: LogImport, stored: Stored) -> None:
    """One audit entry, even for an import that was cut short. It is listed if it has lines."""
    details = {"file": listed.filename, "added": stored.added, "known": stored.known}
    details |= {"bad": stored.bad, "corrected": stored.corrected}
    if stored.added or stored.corrected:
        details["import"] = listed.pk
    else:
        listed.delete()
    if stored.added or stored.known:
        record(Event.LOGS_IMPORTED, actor=actor, details=details)


def _notes(stored: Stored) -> list[str]:
    notes = []
    if stored.corrected:
        notes.append(f"The time of {counted(stored.corrected, 'line')} already held was corrected.")
    if stored.unnamed:
        lines = counted(stored.unnamed, "line")
        notes.append(f"{lines} named no thread or checkpoint, and can link only by business key.")
    return notes
