"""Ageing threads, applying retention, and looking for what was erased."""

import io
import subprocess
from decimal import Decimal
from pathlib import Path

from django.contrib.sessions.models import Session
from django.core.management import call_command
from django.db import connection

from tests.archive.reading import thread
from timetravel.archive.compressing import expand
from timetravel.archive.history import ArchivedHistory
from timetravel.audit.events import SHELL, Event
from timetravel.audit.retention.erasure import erase
from timetravel.audit.retention.rounds import apply_retention
from timetravel.audit.retention.targets import target_of
from timetravel.audit.seals.actions import seal
from timetravel.conf import RetentionConfig, StoreRetention
from timetravel.models import AuditEntry, Thread

TRANSFER = {"amount": Decimal("250.00"), "risk_score": 0.1}
KEY_STAGE = RetentionConfig(preset="standard", thin_after_days=0)
FINAL_STAGE = RetentionConfig(preset="standard", thin_after_days=0, final_after_days=0)


def in_store(action, **more):
    return RetentionConfig(stores={"bank": StoreRetention(action=action, after_days=0)}, **more)


def apply(dry_run=False):
    """The first tally, which in most tests is the only one."""
    seal()
    return apply_retention(actor=SHELL, dry_run=dry_run).tallies[0]


def erase_thread(thread_id="t-1", **options):
    seal()
    found = Thread.objects.filter(digest=Thread.digest_of(thread_id))
    return erase(actor=SHELL, target=target_of(SHELL, found), **options)


def states(found=None):
    found = found or thread()
    history = ArchivedHistory(found)
    return {row.key: history.state(row.key) for row in found.checkpoint_set.all()}


def command(*arguments):
    output = io.StringIO()
    call_command(*map(str, arguments), stdout=output, stderr=output)
    return output.getvalue()


def assert_trail_verifies():
    """The chain, and its seals against both the archive and the stores."""
    assert AuditEntry.objects.filter(event=Event.SEALED).exists()
    command("audit", "seal")
    assert "intact" in command("audit", "verify", "--strict")


def _readable(value):
    if not isinstance(value, bytes | memoryview):
        return str(value).encode(errors="replace")
    compressed = bytes(value[:5]) == b"\x01\x28\xb5\x2f\xfd"
    return expand(value) if compressed else bytes(value)


def _cells():
    with connection.cursor() as cursor:
        for table in connection.introspection.table_names():
            if (table, connection.vendor) == ("timetravel_words", "sqlite"):
                continue  # FTS5 keeps its words in tables of their own
            cursor.execute(f'SELECT * FROM "{table}"')
            yield from ((table, value) for row in cursor.fetchall() for value in row)


def _sessions():
    return {row.session_data: repr(row.get_decoded()) for row in Session.objects.all()}


def tables_with(text):
    """Every value of every table counts, with compression and the sessions' encoding undone."""
    found = {table for table, value in _cells() if text.encode() in _readable(value)}
    return found | {"django_session" for data in _sessions().values() if text in data}


def disguises_of(text):
    """The stored bytes that hold the text in a form that a plain search would miss."""
    packed = [value for _, value in _cells() if isinstance(value, bytes | memoryview)]
    found = [bytes(value)[:60] for value in packed if text.encode() in _readable(value)]
    found = [start for start in found if start.startswith(b"\x01\x28") and len(start) == 60]
    return found + [stored[:80].encode() for stored, data in _sessions().items() if text in data]


def files():
    """The raw bytes of the database: SQLite's file and log, or those of Postgres's relations."""
    if connection.vendor == "sqlite":
        path = Path(connection.settings_dict["NAME"])
        # Closing a second descriptor of the file drops this process's locks, so a child reads it.
        return subprocess.run(
            ["cat", *path.parent.glob(f"{path.name}*")], capture_output=True
        ).stdout
    with connection.cursor() as cursor:
        cursor.execute("CHECKPOINT")
        cursor.execute(
            "SELECT pg_read_binary_file(folder || name, 0, 1e9::bigint, true)"
            " FROM (SELECT 'base/' || oid || '/' AS folder FROM pg_database"
            " WHERE datname = current_database()) AS here, pg_ls_dir(folder) AS name"
        )
        return b"".join(bytes(data or b"") for (data,) in cursor.fetchall())
