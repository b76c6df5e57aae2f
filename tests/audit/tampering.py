"""What somebody with full access to the archive's database can do."""

from contextlib import contextmanager

from django.db import connection, transaction

from timetravel.audit.log import header_hash, header_of, payload_digest
from timetravel.models import AuditEntry, AuditHead, AuditPayload


@contextmanager
def undone():
    """So that one archive serves for many ways of tampering."""
    with transaction.atomic():
        yield
        transaction.set_rollback(True)


def drop_guards():
    with connection.cursor() as cursor:
        if connection.vendor == "postgresql":
            cursor.execute("DROP FUNCTION timetravel_audit_refuse CASCADE")
            return
        cursor.execute(
            "SELECT name FROM sqlite_master"
            " WHERE type = 'trigger' AND tbl_name LIKE 'timetravel_audit%'"
        )
        for (name,) in cursor.fetchall():
            cursor.execute(f"DROP TRIGGER {name}")


def delete(**which):
    entries = AuditEntry.objects.filter(**which)
    AuditPayload.objects.filter(entry__in=entries).delete()
    entries.delete()


def renumber(old, new):
    AuditEntry.objects.filter(seq=old).update(seq=new)
    AuditPayload.objects.filter(pk=old).update(entry_id=new)


def move_head(seq):
    AuditHead.objects.update(seq=seq, hash=AuditEntry.objects.get(seq=seq).hash)


def rehash(first, last):
    """Makes these entries consistent with whatever they now say."""
    for entry in AuditEntry.objects.filter(seq__range=(first, last)).order_by("seq"):
        if before := AuditEntry.objects.filter(seq=entry.seq - 1).first():
            entry.previous = before.hash
        entry.payload_digest = payload_digest(entry.payload.salt, entry.payload.text)
        entry.hash = header_hash(header_of(entry))
        entry.save()
