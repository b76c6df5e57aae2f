"""Taking turns, for rules that span rows and so cannot be constraints."""

from collections.abc import Iterator
from contextlib import contextmanager

from django.db import connection, transaction

_ADVISORY_LOCK = 0x74745F616363


@contextmanager
def in_turn() -> Iterator[None]:
    """A transaction that overlaps no other of its kind. SQLite has one writer anyway."""
    with transaction.atomic():
        if connection.vendor == "postgresql":
            with connection.cursor() as cursor:
                cursor.execute("SELECT pg_advisory_xact_lock(%s)", [_ADVISORY_LOCK])
        yield
