"""Runs, whose table is also their queue, and the leases by which processes share work."""

from django.db import models
from django.urls import reverse
from django.utils import timezone

from timetravel import conf

from .fields import AnyJson, EncryptedJson, EncryptedText, OfThread
from .reviews import Decision, Review
from .sources import Source
from .threads import Thread


class Run(OfThread):
    """One job of the executor. This table is the queue."""

    class Kind(models.TextChoices):
        DECISION = "decision"
        PREVIEW = "preview"
        HANDOVER = "handover"  # a decision that the application carries out itself
        EXPERIMENT = "experiment"
        FORK_PREVIEW = "fork_preview"
        OPERATION = "operation"  # a retry, edit, rollback or the like, on a live thread

    class Status(models.TextChoices):
        QUEUED = "queued"
        RUNNING = "running"
        SUCCEEDED = "succeeded"
        FAILED = "failed"
        REFUSED = "refused"
        CANCELLED = "cancelled"
        TIMED_OUT = "timed_out", "Timed out"
        UNKNOWN = "unknown"

    EXPERIMENT_KINDS = (Kind.EXPERIMENT, Kind.FORK_PREVIEW)
    LOCKING = (Status.RUNNING, Status.UNKNOWN)
    ACTIVE = (Status.QUEUED, Status.RUNNING)
    UNSETTLED = (*ACTIVE, Status.UNKNOWN)

    # A live run's request holds only names and IDs, which are needed to end it even with no key.
    ENCRYPTED_ONLY_IF = {"request": {"live": False}}

    kind = models.CharField(max_length=12, choices=Kind)
    # A live run may write to the source, and holds the thread's lock.
    live = models.BooleanField()
    thread = models.ForeignKey(Thread, models.CASCADE, related_name="runs")
    review = models.ForeignKey(Review, models.CASCADE, related_name="runs", null=True)
    decision = models.OneToOneField(Decision, models.CASCADE, null=True)
    graph = models.TextField()
    request = EncryptedJson(default=dict)  # what a preview is to try

    status = models.CharField(max_length=12, choices=Status, default=Status.QUEUED)
    # New each time it is taken, so a worker that lost its lease can never act on the run again.
    lease = models.CharField(max_length=32, default="")
    lease_until = models.DateTimeField(null=True)
    cancel_requested = models.BooleanField(default=False)
    created_at = models.DateTimeField(default=timezone.now)
    # Committed before the first write or node. No step of such a run is started again.
    started_at = models.DateTimeField(null=True)
    finished_at = models.DateTimeField(null=True)

    error = EncryptedText(default="")
    traceback = EncryptedText(default="")
    result = EncryptedJson(default=dict)

    class Meta:
        constraints = [
            models.UniqueConstraint(
                fields=["thread"],
                condition=models.Q(live=True, status__in=["running", "unknown"]),
                name="one_live_run_per_thread",
            )
        ]
        indexes = [models.Index(fields=["status", "id"], name="run_queue")]

    def get_absolute_url(self) -> str:
        return reverse("timetravel:run", args=[self.pk])

    @property
    def active(self) -> bool:
        return self.status in self.ACTIVE

    @property
    def suspended(self) -> bool:
        """Whether it stopped between two steps for a restart, and has not gone on yet."""
        return self.live and "suspended_at" in self.request

    @property
    def overdue(self) -> bool:
        """Whether its nodes have been running for so long that a person should look."""
        if not (self.live and self.started_at and self.status == self.Status.RUNNING):
            return False
        return (timezone.now() - self.started_at).total_seconds() > conf.current().overdue_after

    @property
    def was_settled(self) -> bool:
        """Whether its outcome was unknown, until a person said what they had found."""
        return "settled_by" in self.result


class Lease(models.Model):
    """A duty that one process holds for as long as it keeps renewing it.

    Unlike a lock, it passes on when its holder is frozen. Its times are the database's.
    """

    name = models.TextField(unique=True)
    holder = models.TextField()
    since = models.DateTimeField()
    until = models.DateTimeField()
    details = AnyJson(default=dict)


class Share(models.Model):
    """One part of a large read: the threads whose ID hashes to `number`. It names none of them."""

    source = models.ForeignKey(Source, models.CASCADE, related_name="shares")
    number = models.PositiveIntegerField()
    checkpoints = models.PositiveBigIntegerField()
    # Where the store stood before any share was read. The source gets it once all are done.
    cursor = AnyJson(default=dict)
    done = models.BooleanField(default=False)
    # Some thread could not be archived, so the source's watcher must try it and report it.
    faulty = models.BooleanField(default=False)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["source", "number"], name="one_share_each")]
