"""What ties a thread's rows to the trail. All of it goes when the thread is erased."""

from django.db import models
from django.utils import timezone

from .fields import AnyJson, AnyText, EncryptedJson, OfThread
from .threads import Thread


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
