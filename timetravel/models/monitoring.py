"""Health rollups, the outbox and the feed.

Rollups hold numbers and node names, never a thread's ID or values.
"""

import uuid
from typing import Self

from django.db import models
from django.utils import timezone

from .fields import AnyJson, AnyText, EncryptedJson, OfThread
from .reviews import Review
from .runs import Run
from .sources import Source
from .threads import Thread


class Bucket(models.Model):
    """One measure of one source over a stretch of time, in seconds since 1970."""

    source = models.ForeignKey(Source, models.CASCADE, related_name="+", db_index=False)
    measure = models.CharField(max_length=20)
    label = AnyText(default="")  # a node or an outcome
    span = models.PositiveIntegerField()  # 0 for all time
    start = models.BigIntegerField()

    # Of events: a `formats.measures.Tally`.
    count = models.BigIntegerField(default=0)
    total = models.FloatField(default=0)
    bins = AnyJson(default=list)
    # Of a level, which is sampled.
    peak = models.FloatField(default=0)
    last = models.FloatField(default=0)
    sampled_at = models.FloatField(default=0)

    class Meta:
        constraints = [
            models.UniqueConstraint(
                fields=["source", "span", "start", "measure", "label"], name="one_bucket_each"
            )
        ]
        indexes = [models.Index(fields=["measure", "source"], name="bucket_by_measure")]


class ThreadCount(models.Model):
    """A thread's size, and how far its rows have been counted."""

    thread = models.OneToOneField(Thread, models.CASCADE, primary_key=True, related_name="counted")
    source = models.ForeignKey(Source, models.CASCADE, related_name="+", db_index=False)
    size = models.BigIntegerField()
    generation = models.PositiveBigIntegerField()
    last_checkpoint = models.BigIntegerField()
    last_write = models.BigIntegerField()

    class Meta:
        indexes = [
            models.Index(fields=["source", "size"], name="count_by_source"),
            models.Index(fields=["size"], name="count_by_size"),
        ]


class Survey(models.Model):
    """One row: whose turn it is to count, and where the last turn ended."""

    turn = models.PositiveBigIntegerField(default=0)
    due_at = models.DateTimeField(default=timezone.now)
    ended_at = models.DateTimeField(null=True)
    behind = models.BooleanField(default=False)
    cursors = AnyJson(default=dict)


class Alarm(models.Model):
    """A threshold that is crossed, or was lately."""

    source = models.ForeignKey(Source, models.CASCADE, related_name="+", db_index=False)
    name = models.CharField(max_length=20)
    raised_at = models.DateTimeField(null=True)
    # Since when the figure has disagreed with `raised_at`.
    turning_since = models.DateTimeField(null=True)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["source", "name"], name="one_alarm_each")]


class FeedEntry(models.Model):
    """News for the application that owns a thread."""

    class Kind(models.TextChoices):
        OUTCOME = "run.ended"
        DECISION = "decision.handed_over"

    uid = models.UUIDField(default=uuid.uuid4)
    kind = models.CharField(max_length=30, choices=Kind)
    thread = models.ForeignKey(Thread, models.CASCADE, related_name="+")
    run = models.ForeignKey(Run, models.CASCADE, related_name="feed_entries")
    # JSON. It is sealed if the thread is encrypted.
    data = models.TextField()
    sealed = models.BooleanField(default=False)
    # Given after the commit: keys are not in commit order, so a cursor over them would skip.
    position = models.BigIntegerField(null=True, unique=True)
    created_at = models.DateTimeField(default=timezone.now, db_index=True)


class FeedHead(models.Model):
    """One row, locked while entries are given their positions."""

    position = models.BigIntegerField(default=0)
    expired_through = models.BigIntegerField(default=0)


class DeliveryQuerySet(models.QuerySet["Delivery"]):
    def due(self) -> Self:
        return self.filter(status=Delivery.Status.WAITING, due_at__lte=timezone.now())

    def failing(self) -> Self:
        return self.exclude(error="")


class Delivery(models.Model):
    """One message for one recipient. This table is the outbox."""

    class Status(models.TextChoices):
        WAITING = "waiting"
        SENT = "sent"
        FAILED = "failed"  # it is out of attempts

    uid = models.UUIDField(default=uuid.uuid4)
    endpoint = AnyText()  # its table in `[delivery]`: "channels.NAME" or "applications.SOURCE"
    mailbox = AnyText(default="")
    kind = models.CharField(max_length=30)
    thread = models.ForeignKey(Thread, models.CASCADE, null=True, related_name="+")
    review = models.ForeignKey(Review, models.CASCADE, null=True, related_name="+")
    entry = models.ForeignKey(FeedEntry, models.CASCADE, null=True, related_name="deliveries")
    data = AnyJson(default=dict)  # of a notification

    status = models.CharField(max_length=10, choices=Status, default=Status.WAITING)
    attempts = models.PositiveIntegerField(default=0)
    # A sender moves this on before it sends, so the message comes due again if the sender dies.
    due_at = models.DateTimeField(default=timezone.now)
    error = AnyText(default="")
    created_at = models.DateTimeField(default=timezone.now)
    sent_at = models.DateTimeField(null=True)

    objects = DeliveryQuerySet.as_manager()

    class Meta:
        indexes = [models.Index(fields=["status", "due_at"], name="delivery_due")]

    @property
    def badge(self) -> tuple[str, str]:
        """The CSS class and the words of its status."""
        if self.status == self.Status.SENT:
            return "done", "sent"
        if self.status == self.Status.FAILED:
            return "failed", "given up"
        return ("paused", "will be retried") if self.error else ("running", "sending")


class Handover(OfThread):
    """What the application has said of a decision that it took."""

    THREAD = "run__thread"

    run = models.OneToOneField(Run, models.CASCADE, related_name="handover")
    heard_at = models.DateTimeField(default=timezone.now)
    report = EncryptedJson(default=dict)
