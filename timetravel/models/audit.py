"""The audit trail and its seals, legal holds, and what is remembered of removed rows."""

import datetime as dt
import hashlib

from django.db import models
from django.utils import timezone
from django.utils.crypto import salted_hmac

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


class Hold(models.Model):
    """A legal hold. While a thread has one, nothing of it or of its experiments is removed."""

    thread = models.ForeignKey(Thread, models.CASCADE, related_name="holds")
    reason = AnyText()
    actor = models.CharField(max_length=40)
    actor_name = AnyText()
    placed_at = models.DateTimeField(default=timezone.now)


class Tombstone(models.Model):
    """A checkpoint, with its writes, or a log line that is not to be taken in again.

    It belongs to no source, so that it also holds for a copy of the store. A checkpoint's ID is
    random, so the digest does not let anyone test a guess at the thread's ID.
    """

    class Kind(models.TextChoices):
        THINNED = "thinned"
        ERASED = "erased"
        DELETED = "deleted"  # by the application, whose own store may bring it back

    digest = models.CharField(max_length=32, primary_key=True)
    kind = models.CharField(max_length=8, choices=Kind)
    # Set on the last checkpoint of a gap: the gap's length, and the checkpoint before it.
    length = models.PositiveIntegerField(default=0)
    after_id = AnyText(default="")

    @staticmethod
    def digest_of(thread_id: str, ns: str, checkpoint_id: str) -> str:
        return hashlib.sha256(ascii((thread_id, ns, checkpoint_id)).encode()).hexdigest()[:32]


class RecentErasure(models.Model):
    """A keyed digest of an ID that was erased on request, by which a repeat is told from a typo.

    With the secret key a guess could be tested against it, so it is soon forgotten.
    """

    KEPT = dt.timedelta(days=7)

    digest = models.CharField(max_length=64, primary_key=True)
    at = models.DateTimeField(default=timezone.now)

    @staticmethod
    def digest_of(thread_id: str) -> str:
        return salted_hmac("timetravel.erasure", ascii(thread_id), algorithm="sha256").hexdigest()

    @classmethod
    def note(cls, thread_id: str) -> None:
        cls(digest=cls.digest_of(thread_id)).save()

    @classmethod
    def has(cls, thread_id: str) -> bool:
        return cls.objects.filter(digest=cls.digest_of(thread_id)).exists()

    @classmethod
    def forget_old(cls) -> None:
        cls.objects.filter(at__lt=timezone.now() - cls.KEPT).delete()


class Deletion(models.Model):
    """What is to become of a thread that left its store, where the source follows deletions."""

    class State(models.TextChoices):
        DUE = "due"  # it is erased as soon as no hold or run keeps it
        RESTORED = "restored", "The store seems to have been restored from a backup, or replaced."
        MASS = "mass", "That is unusually many at once."
        KEPT = "kept"

    WAITING = (State.RESTORED, State.MASS)

    thread = models.OneToOneField(Thread, models.CASCADE, primary_key=True)
    # The thread's own, at the time. If it has come back since, this row no longer counts.
    deleted_at = models.DateTimeField()
    state = models.CharField(max_length=8, choices=State)


class Thinning(models.Model):
    """What a thread has lost to retention or to an erasure, and when that was last looked at."""

    class Stage(models.TextChoices):
        KEY = "key", "its first, last and key checkpoints"
        FINAL = "final", "its final state"

    thread = models.OneToOneField(Thread, models.CASCADE, primary_key=True)
    stage = models.CharField(max_length=8, choices=Stage, default="")
    generation = models.PositiveBigIntegerField(default=0)
    checked_at = models.DateTimeField(null=True)
    removed = models.PositiveIntegerField(default=0)
    removed_at = models.DateTimeField(null=True)
    # Checkpoints that the store still has and that tombstones keep out. A census adds them.
    withheld = models.PositiveIntegerField(default=0)


class FormerKey(models.Model):
    """A business key that no archived checkpoint carries: only removed ones did, or a server's own
    tables do. Erasure must find the thread by it too."""

    thread = models.ForeignKey(Thread, models.CASCADE, related_name="former_keys")
    name = AnyText()
    value = AnyText()
    digest = models.BigIntegerField(db_index=True)  # `Tag.key_digest(name, value)`


class Trim(models.Model):
    """The last time that timetravel set out to remove a thread's rows from its store."""

    class Action(models.TextChoices):
        TRIM = "trim"
        DELETE = "delete"

    class State(models.TextChoices):
        PLANNED = "planned"  # committed before the store is touched
        DONE = "done"
        FAILED = "failed"

    thread = models.OneToOneField(Thread, models.CASCADE, primary_key=True)
    action = models.CharField(max_length=8, choices=Action)
    state = models.CharField(max_length=8, choices=State)
    head_id = AnyText()
    error = AnyText(default="")
    at = models.DateTimeField(default=timezone.now)


class Round(models.Model):
    """The last round of one periodic job. Of several servers, the one that updates it runs it."""

    job = models.CharField(max_length=20, primary_key=True)
    started_at = models.DateTimeField(null=True)
    finished_at = models.DateTimeField(null=True)
    report = AnyJson(default=dict)  # numbers only, since erasure does not look here
