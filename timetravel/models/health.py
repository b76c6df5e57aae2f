"""Rollups for the health page. They hold numbers and node names, never a thread's ID or values."""

from django.db import models
from django.utils import timezone

from .fields import AnyJson, AnyText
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
