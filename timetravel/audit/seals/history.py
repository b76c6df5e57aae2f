"""What the trail says about a thread's rows: which it sealed, and which were deleted on purpose."""

import datetime as dt
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from django.db.models import QuerySet

from timetravel.audit.events import Event
from timetravel.audit.log import details_of, is_whole
from timetravel.audit.verification import in_order
from timetravel.models import AuditEntry, Thread

from .digests import place_of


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
