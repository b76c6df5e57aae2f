"""The trail in the database, as the lines that an export holds."""

from collections.abc import Iterator

from django.db.models import Max, QuerySet

from timetravel.errors import Invalid
from timetravel.models import AuditEntry, AuditHead

from .chain import header_of, payload_of
from .lines import Line

_PAGE = 500


def in_order(entries: QuerySet[AuditEntry]) -> Iterator[AuditEntry]:
    """Oldest first, a page at a time, so that a slow reader holds nothing open."""
    entries = entries.select_related("payload").order_by("seq")
    page = list(entries[:_PAGE])
    while page:
        yield from page
        page = list(entries.filter(seq__gt=page[-1].seq)[:_PAGE]) if len(page) == _PAGE else []


def line_of(entry: AuditEntry) -> Line:
    """Details that cannot be decrypted here are `locked`, which no line of a file can be."""
    line = header_of(entry) | {"hash": entry.hash, "salt": None, "payload": None}
    if (payload := payload_of(entry)) is None:
        return line
    if payload.stand_in:
        return line | {"locked": payload.stand_in}
    return line | {"salt": entry.payload.salt, "payload": payload.text}


def closing_line() -> Line:
    if (head := AuditHead.objects.first()) is None:
        raise Invalid("The trail's head was deleted from the database.")
    return {"head": head.seq, "hash": head.hash}


def export_lines() -> Iterator[Line]:
    """Every entry as stored, then the head, without which a file cut short would look whole."""
    unread, gaps = AuditEntry.objects.all(), True
    # An erasure may commit meanwhile, and then the entry that accounts for its gaps is needed too.
    while gaps:
        # Read before the head, this is past it only if somebody moved the head back.
        last = AuditEntry.objects.aggregate(last=Max("seq"))["last"] or 0
        closing, gaps = closing_line(), False
        last = max(last, closing["head"])
        for line in map(line_of, in_order(unread.filter(seq__lte=last))):
            gaps |= line["payload"] is None and "locked" not in line
            yield line
        unread = AuditEntry.objects.filter(seq__gt=last)
    yield closing
