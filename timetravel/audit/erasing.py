from django.db.models import QuerySet

from timetravel.models import AuditEntry


def erase_details(entries: QuerySet[AuditEntry]) -> list[int]:
    """Delete these entries' payloads, and return their numbers.

    The caller must record them, in the same transaction, as `erased_entries` in the details of an
    `Event.THREAD_ERASED`. Verifying accepts no other gap.
    """
    raise NotImplementedError
