"""The chain holds only numbers and digests, so it still verifies once a payload is erased."""

from django.db import models


class AuditEntry(models.Model):
    """Subjects are plain integers: an entry outlives the rows that it is about."""

    seq = models.BigIntegerField(primary_key=True)
    version = models.PositiveSmallIntegerField()
    at = models.DateTimeField()
    event = models.CharField(max_length=40)
    actor = models.CharField(max_length=40)
    source_key = models.BigIntegerField(null=True)
    thread_key = models.BigIntegerField(null=True, db_index=True)
    review_key = models.BigIntegerField(null=True)
    run_key = models.BigIntegerField(null=True)
    payload_digest = models.CharField(max_length=64)
    previous = models.CharField(max_length=64)
    hash = models.CharField(max_length=64)

    class Meta:
        indexes = [
            models.Index(fields=["event", "seq"], name="audit_by_event"),
            models.Index(fields=["actor", "seq"], name="audit_by_actor"),
            models.Index(fields=["at"], name="audit_by_time"),
        ]


class AuditPayload(models.Model):
    entry = models.OneToOneField(
        AuditEntry, models.PROTECT, primary_key=True, related_name="payload"
    )
    salt = models.CharField(max_length=32)
    text = models.TextField()  # JSON, exactly as it was hashed


class AuditHead(models.Model):
    """One row. Appending locks it, which keeps the chain linear."""

    seq = models.BigIntegerField()
    hash = models.CharField(max_length=64)
