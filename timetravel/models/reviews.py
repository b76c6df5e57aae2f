"""Reviews, the decisions on them, and the steps that were started without a result."""

import datetime as dt
import hashlib
from functools import cached_property
from typing import Self

from django.db import models
from django.db.models import Q
from django.urls import reverse
from django.utils import timezone

from timetravel import conf
from timetravel.formats.rows import Encoded
from timetravel.formats.tasks import Interrupt, read_interrupts

from .fields import (
    AnyJson,
    AnyText,
    AtCheckpoint,
    DerivedJson,
    EncryptedJson,
    EncryptedText,
    OfThread,
)
from .kinds import experiment_kinds, kinds_where
from .sources import Source
from .threads import Thread

_NEVER = dt.datetime.max.replace(tzinfo=dt.UTC)

# Conditions on reviews, for filters and for counts alike.
FOR_REVIEWERS = Q(dismissed=False, for_end_user=False)


def _not_live() -> list[str]:
    """An upload's questions are history, and an experiment's are answered in the experiment."""
    return kinds_where(lambda kind: not kind.live)


def claimed_now() -> Q:
    return ~Q(holder="") & (Q(held_until=None) | Q(held_until__gt=timezone.now()))


def overdue_now() -> Q:
    found, now = Q(pk__in=[]), timezone.now()
    for name, queue in conf.current().queues.items():
        if queue.deadline:
            since = now - dt.timedelta(seconds=queue.deadline)
            found |= Q(queue=name, backlog=False, queued_at__lte=since)
    return found


class ReviewQuerySet(models.QuerySet["Review"]):
    def oldest_first(self) -> Self:
        """In the queue's order, with their threads and sources."""
        return self.select_related("thread__source").order_by("asked_at", "pk")

    def outside_experiments(self) -> Self:
        return self.exclude(thread__source__kind__in=experiment_kinds())

    def pending(self) -> Self:
        """Those at which a live thread waits or is stuck. Counting them reads no thread."""
        found, sources = self.filter(status__in=Review.IN_QUEUE), Source.objects.order_by()
        idle = list(sources.filter(kind__in=_not_live()).values_list("pk", flat=True))
        return found.exclude(thread__in=Thread.objects.filter(source__in=idle)) if idle else found

    def work(self, *, stuck: bool = False) -> Self:
        """Those that wait for a reviewer's answer and, with `stuck`, for a recovery."""
        found = self.filter(FOR_REVIEWERS, status__in=Review.IN_QUEUE if stuck else Review.WAITING)
        return found.exclude(thread__source__kind__in=_not_live())

    def neighbour(self, review: "Review", *, back: bool = False) -> "Review | None":
        """The one after or before `review` in the queue's order, going round at the end."""
        others = self.exclude(pk=review.pk).defer("payload")
        later = Q(asked_at__gt=review.asked_at) | Q(asked_at=review.asked_at, pk__gt=review.pk)
        if back:
            return others.exclude(later).last() or others.last()
        return others.filter(later).first() or others.first()


class Review(AtCheckpoint, models.Model):
    """One question that waits for a person. A new question is a new review."""

    class Kind(models.TextChoices):
        INTERRUPT = "interrupt", "Question"
        BREAKPOINT = "breakpoint", "Breakpoint"

    class Status(models.TextChoices):
        OPEN = "open"
        DECIDED = "decided"
        FAILED = "failed"  # its run failed at this step; answering again may repeat effects
        STUCK = "stuck"  # it was decided, and its run left the thread unfinished
        CLOSED = "closed"  # it stopped waiting without a decision here

    class Closure(models.TextChoices):
        ANSWERED = "answered_elsewhere", "It was answered elsewhere"
        SUPERSEDED = "superseded", "It was superseded by new input"
        MOVED = "moved", "The thread was edited or moved to another checkpoint"
        CHANGED = "changed", "The question changed"
        UNDECLARED = "undeclared", "The breakpoint is no longer declared"
        DELETED = "deleted", "It was deleted at the source"

    class Told(models.IntegerChoices):
        """The last thing that its queue was notified of."""

        NOTHING = 0
        NEW = 1
        OVERDUE = 2

    WAITING = (Status.OPEN, Status.FAILED)  # it can be answered
    TROUBLED = (Status.FAILED, Status.STUCK)  # its thread needs attention
    IN_QUEUE = (*WAITING, Status.STUCK)

    thread = models.ForeignKey(Thread, models.CASCADE, related_name="reviews", db_index=False)
    ns = AnyText()
    checkpoint_id = AnyText()
    task_path = AnyText()  # empty at a breakpoint
    number = models.PositiveIntegerField()
    digest = models.CharField(max_length=64)

    kind = models.CharField(max_length=12, choices=Kind)
    node = AnyText()
    title = AnyText()
    # What it asks for, masked and in brief: see `archive.open_reviews.describe`.
    request = DerivedJson(null=True)
    # The `__interrupt__` write as stored, so an encrypted question stays encrypted.
    codec = AnyText(default="")
    payload = models.BinaryField(default=b"")
    position = models.PositiveIntegerField(default=0)

    status = models.CharField(max_length=10, choices=Status, default=Status.OPEN)
    closure = models.CharField(max_length=20, choices=Closure, default="")
    asked_at = models.DateTimeField()
    opened_at = models.DateTimeField(default=timezone.now)
    trouble_told = models.BooleanField(default=True)  # whether its queue has been notified

    # Derived from the configured queues, whose digest is `routed_by`.
    queue = models.TextField(default="")
    # Each tool call is routed by itself. These are the queues of all of them, the general one too.
    queues = AnyJson(default=list)
    routed_by = models.CharField(max_length=16, default="")
    queued_at = models.DateTimeField(default=timezone.now)
    for_end_user = models.BooleanField(default=False)
    backlog = models.BooleanField(default=False)  # asked before its source was attached

    dismissed = models.BooleanField(default=False)
    told = models.PositiveSmallIntegerField(choices=Told, default=Told.NOTHING)
    escalated = models.BooleanField(default=False)
    default_tried = models.BooleanField(default=False)

    # A claim ends at `held_until`. An assignment has no end.
    holder = models.CharField(max_length=40, default="")
    holder_name = AnyText(default="")
    held_until = models.DateTimeField(null=True)

    objects = ReviewQuerySet.as_manager()

    class Meta:
        constraints = [
            models.UniqueConstraint(
                fields=["thread", "ns", "checkpoint_id", "task_path", "number", "digest"],
                name="one_review_per_question",
            )
        ]
        indexes = [models.Index(fields=["status", "asked_at", "id"], name="review_queue")]

    def get_absolute_url(self) -> str:
        return reverse("timetravel:review", args=[self.pk])

    @property
    def needs_attention(self) -> bool:
        return self.status in self.TROUBLED

    @property
    def claimed(self) -> bool:
        """Whether somebody has claimed it, or is assigned to it."""
        return bool(self.holder) and (self.held_until is None or self.held_until > timezone.now())

    @property
    def policy(self) -> conf.QueueConfig:
        return conf.current().queues.get(self.queue) or conf.QueueConfig()

    @property
    def policies(self) -> dict[str, conf.QueueConfig]:
        """Every configured queue that has a say in it."""
        queues = conf.current().queues
        return {name: queues[name] for name in (self.queue, *self.queues) if name in queues}

    @property
    def queue_title(self) -> str:
        return self.policy.title or self.queue or "General"

    @property
    def due_at(self) -> dt.datetime | None:
        return self.after(self.policy.deadline)

    @property
    def overdue(self) -> bool:
        return self.status in self.IN_QUEUE and (self.due_at or _NEVER) <= timezone.now()

    def after(self, seconds: float) -> dt.datetime | None:
        """When one of its queue's periods ends. None applies to the backlog."""
        applies = seconds and not self.backlog
        return self.queued_at + dt.timedelta(seconds=seconds) if applies else None

    def words_for(self, action: str) -> str:
        """What somebody did who decided it so, to follow their name."""
        resumed = "approved it" if self.kind == self.Kind.BREAKPOINT else "answered"
        return {"save": "saved edits", "reject": "rejected it"}.get(action, resumed)

    @cached_property
    def interrupt(self) -> Interrupt:
        if self.kind == self.Kind.BREAKPOINT:
            return Interrupt(None)
        found = read_interrupts(Encoded(self.codec, bytes(self.payload)))
        return found[min(self.position, len(found) - 1)]


class Asked(OfThread):
    """The fields that decisions, live actions and their first approvals share."""

    edits = EncryptedJson(default=dict)
    reason = EncryptedText(default="")
    actor = models.CharField(max_length=40)
    actor_name = AnyText()
    idempotency_key = models.CharField(max_length=64, default="")

    class Meta:
        abstract = True


class Decision(Asked):
    """A person's answer and edits for one review."""

    class Action(models.TextChoices):
        RESUME = "resume"
        SAVE = "save"
        REJECT = "reject"

    THREAD = "review__thread"

    review = models.ForeignKey(Review, models.CASCADE, related_name="decisions")
    # The checkpoint that the person saw. The review itself moves on with each edit.
    checkpoint_id = AnyText()
    action = models.CharField(max_length=10, choices=Action)
    answer = EncryptedJson(default=None)
    argument_edits = EncryptedJson(default=dict)
    created_at = models.DateTimeField(default=timezone.now)
    # How it was made, and the queue, instructions and warnings that applied then.
    shown = EncryptedJson(default=dict)
    draft = EncryptedJson(default=dict)  # the form as it was typed, for another try
    failure_told = models.BooleanField(default=False)

    class Meta:
        constraints = [
            models.UniqueConstraint(
                fields=["review", "actor", "idempotency_key"],
                condition=~models.Q(idempotency_key=""),
                name="one_decision_per_idempotency_key",
            )
        ]

    @property
    def deciders(self) -> str:
        """The name of who decided, after that of the first approver, if there was one."""
        first = getattr(self, "approval", None)
        return f"{first.actor_name} and {self.actor_name}" if first else str(self.actor_name)

    @property
    def did(self) -> str:
        return self.review.words_for(self.action)


class Attempt(models.Model):
    """A pause whose node was started and left no result, so it may have had its effect.

    It belongs to no thread, and outlives its source: attaching the store again must not offer the
    same payment as new.
    """

    digest = models.CharField(max_length=64, primary_key=True)

    @staticmethod
    def digest_of(review: Review) -> str:
        place = review.thread.digest, *review.key, review.task_path, review.number
        return hashlib.sha256(ascii(place).encode()).hexdigest()
