"""The audit trail, and the rows that tie a thread to it and go when the thread is erased."""

from django.db import models
from django.utils import timezone

from .fields import AnyJson, AnyText, EncryptedJson, OfThread
from .threads import Thread


class AuditEntry(models.Model):
    """One link of the hash chain. It holds only numbers and digests, and is never erased.

    Its subjects are plain integers, since it outlives the rows that it is about.
    """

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
    """An entry's details, which an erasure deletes."""

    entry = models.OneToOneField(
        AuditEntry, models.PROTECT, primary_key=True, related_name="payload"
    )
    salt = models.CharField(max_length=32)
    text = models.TextField()  # JSON, exactly as it was hashed


class AuditHead(models.Model):
    """The newest entry, in one row. Appending locks it, which keeps the chain linear."""

    seq = models.BigIntegerField()
    hash = models.CharField(max_length=64)


class Seal(models.Model):
    """The digests of the rows that one entry sealed. The entry holds only their salted hash."""

    thread = models.ForeignKey(Thread, models.CASCADE, related_name="seals", db_index=False)
    seq = models.BigIntegerField()
    salt = models.CharField(max_length=32)
    leaves = models.BinaryField()

    class Meta:
        constraints = [models.UniqueConstraint(fields=["thread", "seq"], name="one_seal_per_entry")]


class Watermark(models.Model):
    """The generations up to which a thread was sealed, and searched for outside actions."""

    thread = models.OneToOneField(Thread, models.CASCADE, primary_key=True)
    sealed = models.PositiveBigIntegerField(default=0)
    noticed = models.PositiveBigIntegerField(default=0)


class OutsideAction(models.Model):
    """A resume or an edit that was not made through the dashboard."""

    class Kind(models.TextChoices):
        RESUME = "resume", "Resumed outside the dashboard"
        EDIT = "edit", "Edited outside the dashboard"
        FORK = "fork", "Forked outside the dashboard"

    thread = models.ForeignKey(Thread, models.CASCADE, related_name="outside_actions")
    kind = models.CharField(max_length=10, choices=Kind)
    # Where the thread was paused, or the checkpoint that the edit made.
    ns = AnyText()
    checkpoint_id = AnyText()
    review_key = models.BigIntegerField(null=True)


class ImportedBundle(OfThread):
    """What a bundle holds besides rows and logs. Its entries never join this trail."""

    thread = models.OneToOneField(Thread, models.CASCADE, primary_key=True)
    manifest = AnyJson()
    receipts = EncryptedJson(default=list)
    entries = EncryptedJson(default=list)
    key_checked = models.BooleanField()
    imported_at = models.DateTimeField(default=timezone.now)
