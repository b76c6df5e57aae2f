"""Exporting the trail as signed JSON Lines, or as CSV for spreadsheets."""

import codecs
import csv
import hashlib
import io
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from django.db import transaction
from django.db.models import QuerySet
from django.utils import timezone

from timetravel.accounts.masking import masked_text
from timetravel.accounts.permissions import Permission, may, require_somewhere, visible
from timetravel.errors import Invalid
from timetravel.models import AuditEntry, AuditPayload, Thread

from .events import Actor, Event
from .log import erased_by, payload_digest, read_payload, record
from .signatures import Line, canonical, dump_line, public_key, signed
from .trail import Selection, TrailReader, describe, threads_with_id
from .verification import closing_line, export_lines, in_order, line_of
from .visits import MAX_REASON

FORMATS = {"jsonl": "application/x-ndjson", "csv": "text/csv; charset=utf-8"}
_COLUMNS = (
    *("seq", "time_utc", "person", "actor", "event", "action", "source", "thread_id"),
    *("thread", "review", "run", "reason", "details", "hash"),
)
# Excel holds 32,767 UTF-16 units in a cell, and spills the rest into the next rows.
_MAX_CELL_CHARS = 16_000
_FORMULA = re.compile(r"[\t\r\n]|[\s\ufeff\u200b]*[-=+@\uff0d\uff1d\uff0b\uff20]")
_CONTROLS = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f]")


class Export:
    """An export of the trail. Iterate for its bytes.

    Making one records it, so it holds its own entry. `reveal` is the reason for one without masks.
    """

    def __init__(
        self, *, actor: Actor, selection: Selection, form: str, reveal: str | None
    ) -> None:
        unmasked, filters = reveal is not None, selection.filters
        require_somewhere(actor, Permission.AUDIT)
        if form not in FORMATS:
            raise Invalid("The format must be jsonl or csv.", field="format")
        self.count, self._form, self._filters = 0, form, filters
        self._entries = visible(actor, selection.entries, "source_key", Permission.AUDIT)
        self._reader = TrailReader(unmasked=unmasked)
        self._whole = may(actor, Permission.AUDIT) and not filters
        if unmasked:
            require_somewhere(actor, Permission.UNMASK)
            self._entries = visible(actor, self._entries, "source_key", Permission.UNMASK)
            self._whole &= may(actor, Permission.UNMASK)
        if form == "jsonl":
            public_key()  # a key that cannot be read must fail now, not at the last line
        _record(actor, filters, {"what": "audit trail", "format": form}, reveal)

    @property
    def file_name(self) -> str:
        return f"audit-{'trail' if self._whole else 'extract'}-{timezone.localdate()}.{self._form}"

    def __iter__(self) -> Iterator[bytes]:
        if self._form == "csv":
            yield codecs.BOM_UTF8 + _csv_row(_COLUMNS)  # without it, Excel guesses the encoding
            for entry in in_order(self._entries.filter(seq__lte=closing_line()["head"])):
                self.count += 1
                yield _csv_row(_cells(entry, self._reader))
            return
        about = self._reader.masked("", self._filters, None)
        lines = export_lines() if self._whole else extract_lines(self._entries, about)
        for line in signed_lines(lines, self._reader):
            if "seq" in line:
                self.count += 1
            yield dump_line(line)


@transaction.atomic
def _record(
    actor: Actor, filters: dict[str, str], details: dict[str, Any], reveal: str | None
) -> None:
    """Record the export. It names a thread by its key, so that an erasure leaves no ID behind."""
    named, threads = dict(filters), []
    if thread_id := named.pop("thread_id", None):
        found = threads_with_id(thread_id).select_related("source")
        threads = list(visible(actor, found, "source", Permission.AUDIT))
        named["threads"] = ", ".join(str(thread.pk) for thread in threads) or "none"
    details |= {"filters": named} if named else {}
    thread = threads[0] if len(threads) == 1 else None
    record_export(actor, thread, details, reveal)


def record_export(
    actor: Actor, thread: Thread | None, details: dict[str, Any], reveal: str | None
) -> None:
    if reveal is not None:
        if not 0 < len(reveal := reveal.strip()) <= MAX_REASON:
            asked = f"Say why this has to be unmasked, in 1 to {MAX_REASON} characters."
            raise Invalid(asked, field="reveal")
        why = {"reason": masked_text(reveal)}
        record(Event.UNMASKED, actor=actor, thread=thread, details=why | details)
    record(Event.EXPORTED, actor=actor, thread=thread, details=details | {"masked": not reveal})


def extract_lines(entries: QuerySet[AuditEntry], about: dict[str, Any]) -> Iterator[Line]:
    """The lines of a part of the trail.

    Each erased entry names its erasure, which may be absent.
    """
    closing, erasures = closing_line(), dict[int, int]()
    yield {"extract": about}
    for line in map(line_of, in_order(entries.filter(seq__lte=closing["head"]))):
        if line["payload"] is None and "locked" not in line and line["seq"] not in erasures:
            erasures = _erasures()
        if line["payload"] is None and line["seq"] in erasures:
            line["erased_by"] = erasures[line["seq"]]
        yield line
    yield closing


def _erasures() -> dict[int, int]:
    payloads = AuditPayload.objects.filter(entry__event=Event.THREAD_ERASED)
    found = payloads.values_list("pk", "text")
    return {number: seq for seq, text in found for number in erased_by(text) if number < seq}


def signed_lines(lines: Iterable[Line], reader: TrailReader) -> Iterator[Line]:
    """Mask the lines and sign the last. A payload with a secret is withheld, with its salt."""
    content = hashlib.sha256()
    for line in lines:
        if "head" in line:
            yield signed(line | {"lines": content.hexdigest()})
            continue
        if "locked" in line:
            line["masked"] = reader.masked(line["event"], line.pop("locked"), line["source_key"])
        elif line.get("payload") is not None:
            details = read_payload(line["payload"])
            shown = reader.masked(line["event"], details, line["source_key"])
            if json.dumps(shown) != json.dumps(details):
                # Withholding must not launder a payload that was altered: an empty one fails.
                whole = payload_digest(line["salt"], line["payload"]) == line["payload_digest"]
                line |= {"salt": None, "payload": None if whole else "", "masked": shown}
        content.update(canonical(line))
        yield line


def _cells(entry: AuditEntry, reader: TrailReader) -> list[Any]:
    details = reader.details(entry)
    rest = dict(details or {})
    rest.pop("actor", None)
    source, thread_id, reason = (rest.pop(name, "") for name in ("source", "thread_id", "reason"))
    text = json.dumps(rest, ensure_ascii=False) if rest else "" if details else "(erased)"
    return [
        *(entry.seq, f"{entry.at:%Y-%m-%d %H:%M:%S}", reader.person(entry, details), entry.actor),
        *(entry.event, describe(entry.event, details or {}), source, thread_id),
        *(entry.thread_key, entry.review_key, entry.run_key, reason, text, entry.hash),
    ]


def _csv_row(cells: Iterable[Any]) -> bytes:
    row = io.StringIO()
    csv.writer(row, quoting=csv.QUOTE_ALL).writerow(map(_cell, cells))
    return row.getvalue().encode(errors="backslashreplace")


def _cell(value: Any) -> str:
    """A cell's text. What a spreadsheet would run as a formula gets an apostrophe in front."""
    text = _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], "" if value is None else str(value))
    if len(text) > _MAX_CELL_CHARS:
        text = f"{text[:_MAX_CELL_CHARS]}… (cut: the JSON Lines export has all of it)"
    return f"'{text}" if _FORMULA.match(text) else text
