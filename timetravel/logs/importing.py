"""Importing a file, for the command and the upload page alike."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import IO

from timetravel.access.permissions import Permission, require_somewhere
from timetravel.audit.actors import Actor
from timetravel.errors import Invalid
from timetravel.formats.wording import counted

from .files import open_text
from .reading import read_file
from .scoping import pushable
from .storing import Stored, store_lines
from .times import Clock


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
    """Raises `Invalid` if the file has records and not one can be read."""
    require_somewhere(actor, Permission.PUSH)
    if source and not pushable(actor).filter(name=source).exists():
        raise Invalid(f"No source is named {source[:100]!r}.", field="source")
    clock = Clock(timezone, date_order)
    with open_text(file, encoding) as text:
        stored = store_lines(
            actor=actor,
            entries=read_file(text, clock),
            source_name=source,
            filename=filename,
            progress=progress,
        )
    if stored.bad and not (stored.added or stored.known):
        first = stored.bad_lines[0]
        raise Invalid(f"No line of {filename} can be read. Line {first.number}: {first.reason}.")
    summary = (
        f"{filename}: {counted(stored.added, 'line')} added, "
        f"{stored.known:,} already held, {stored.bad:,} bad."
    )
    return Imported(stored, summary, _notes(stored, clock, timezone))


def _notes(stored: Stored, clock: Clock, timezone: str) -> list[str]:
    notes = []
    if clock.assumed and not timezone:
        notes.append(f"UTC was assumed for {counted(clock.assumed, 'line')} with no time zone.")
    if stored.unnamed:
        lines = counted(stored.unnamed, "line")
        notes.append(f"{lines} named no thread or checkpoint, and can link only by business key.")
    return notes
