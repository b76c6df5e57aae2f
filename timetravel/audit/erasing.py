"""Erasing the values in entries. Their headers stay, so the chain still verifies."""

import json

from django.db.models import QuerySet

from timetravel.models import AuditEntry, AuditPayload

from .events import Event

_PAGE = 500


def erase_details(entries: QuerySet[AuditEntry]) -> list[int]:
    """Delete these entries' payloads, and return their numbers.

    The caller must record them, in the same transaction, as `erased_entries` in the details of an
    `Event.THREAD_ERASED`. Verifying accepts no other gap. If an earlier erasure is among the
    entries, the numbers that it accounted for are returned too.
    """
    # A seal holds only numbers and digests, and covers other threads as well.
    payloads = AuditPayload.objects.filter(entry__in=entries.values("pk"))
    payloads = payloads.exclude(entry__event=Event.SEALED)
    numbers = list(payloads.values_list("pk", flat=True))
    erasures = payloads.filter(entry__event=Event.THREAD_ERASED).values_list("text", flat=True)
    earlier = [number for text in erasures for number in erased_by(text)]
    for start in range(0, len(numbers), _PAGE):
        AuditPayload.objects.filter(pk__in=numbers[start : start + _PAGE]).delete()
    return sorted({*numbers, *earlier})


def erased_by(payload: str | bytes) -> list[int]:
    """The entries whose details an erasure's payload accounts for."""
    try:
        return [number for number in json.loads(payload)["erased_entries"] if type(number) is int]
    except (ValueError, KeyError, TypeError, RecursionError):
        return []
