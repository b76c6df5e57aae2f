"""Archived threads with their notes, their search index and their log lines.

Derived columns and the index can be rebuilt from the stored bytes. A log line names its thread by
ID, so it can arrive before the thread does.
"""

import datetime as dt
import hashlib
import re
import unicodedata
from functools import lru_cache
from typing import Self

from django.db import models
from django.urls import reverse
from django.utils import timezone
from django.utils.timezone import now

from timetravel import conf
from timetravel.formats.rows import Key

from .fields import AnyJson, AnyText, AtCheckpoint, DerivedJson, EncryptedText, OfThread
from .kinds import experiment_kinds
from .sources import Source


class ThreadQuerySet(models.QuerySet["Thread"]):
    """Queries on indexed columns. `archive.queries` narrows them to what an actor may see."""

    def with_checkpoints(self) -> Self:
        """The threads that can be shown: at first, only a write of one may have arrived."""
        return self.filter(checkpoint_count__gt=0).select_related("source")

    def listed(self) -> Self:
        """What lists, search and counts cover. Experiments have a list of their own."""
        experiments = Source.objects.filter(kind__in=experiment_kinds())
        return self.with_checkpoints().exclude(source__in=experiments)

    def with_id(self, thread_id: str) -> Self:
        return self.filter(digest=Thread.digest_of(thread_id))

    def with_status(self, status: str) -> Self:
        """The threads whose `status` property has this value."""
        pending = models.Q(standing=Thread.Standing.PENDING)
        quiet = models.Q(updated_at__lt=Thread.quiet_since())
        if status == "running":
            return self.filter(pending & ~quiet)
        stored = models.Q(standing=status)
        return self.filter(stored | (pending & quiet) if status == "paused" else stored)


class Thread(models.Model):
    """One LangGraph thread of one source."""

    class Standing(models.TextChoices):
        DONE = "done"
        INTERRUPTED = "interrupted"
        FAILED = "failed"
        PAUSED = "paused"  # at a declared breakpoint
        PENDING = "pending"  # running or stalled, depending on how long ago it was written
        UNREADABLE = "unreadable"

    STATUSES = ("interrupted", "paused", "running", "failed", "done", "unreadable")

    source = models.ForeignKey(Source, models.CASCADE, related_name="threads")
    thread_id = AnyText()
    # Thread IDs can be longer than an index entry, so look-ups go by this.
    digest = models.CharField(max_length=32)
    # The graph that a person chose, where the thread itself does not tell.
    graph = models.TextField(default="")
    deleted_at = models.DateTimeField(null=True)
    item_count = models.PositiveIntegerField(default=0)
    # Rises with every change, so that a reader can tell that another wrote while it was reading.
    generation = models.PositiveBigIntegerField(default=0)

    # Derived. The version is 0 while the thread is only partly written.
    derived_version = models.PositiveSmallIntegerField(default=0)
    standing = models.CharField(max_length=12, choices=Standing, default=Standing.PENDING)
    head_id = AnyText(default="")
    next = AnyJson(default=list)
    keys = AnyJson(default=dict)
    shapes = AnyJson(default=dict)
    checkpoint_count = models.PositiveIntegerField(default=0)
    unreadable_count = models.PositiveIntegerField(default=0)
    encrypted = models.BooleanField(default=False)
    started_at = models.DateTimeField(default=timezone.now)
    updated_at = models.DateTimeField(default=timezone.now)
    # See `archive.stories`. The counts are over every branch.
    story = DerivedJson(null=True)
    turns = models.PositiveIntegerField(default=0)
    tool_errors = models.PositiveIntegerField(default=0)

    objects = ThreadQuerySet.as_manager()

    class Meta:
        constraints = [
            models.UniqueConstraint(fields=["digest", "source"], name="one_thread_per_id")
        ]
        indexes = [
            models.Index(fields=["updated_at", "id"], name="thread_by_time"),
            models.Index(fields=["standing", "updated_at"], name="thread_by_standing"),
        ]

    def get_absolute_url(self) -> str:
        return reverse("timetravel:thread", args=[self.pk])

    @staticmethod
    def digest_of(thread_id: str) -> str:
        return hashlib.sha256(thread_id.encode(errors="surrogatepass")).hexdigest()[:32]

    @staticmethod
    def quiet_since() -> dt.datetime:
        return timezone.now() - dt.timedelta(seconds=conf.current().quiet_period)

    @property
    def head(self) -> Key | None:
        return Key("", self.head_id) if self.head_id else None

    @property
    def deleted(self) -> bool:
        """Whether it was found deleted at its source."""
        return self.deleted_at is not None

    @property
    def complaint_or_none(self) -> "Complaint | None":
        return getattr(self, "complaint", None)

    @property
    def still_at_source(self) -> bool:
        """Whether its application has a copy besides the archive's."""
        return self.source.capabilities.kept_by_application and not self.deleted_at

    @property
    def stalled(self) -> bool:
        """Work is pending, no breakpoint explains it, and nothing was written for a while."""
        return self.standing == self.Standing.PENDING and self.updated_at < self.quiet_since()

    @property
    def status(self) -> str:
        if self.standing == self.Standing.PENDING:
            return "paused" if self.stalled else "running"
        return str(self.standing)


class Item(models.Model):
    """A compressed piece of a value, kept once per thread.

    The key is the thread's key times 2**32 plus the item's number, so a thread's items are one
    range of the primary key and need no other index.
    """

    id = models.BigIntegerField(primary_key=True)
    digest = models.BinaryField()
    data = models.BinaryField()

    @staticmethod
    def key_of(thread_key: int, number: int) -> int:
        return (thread_key << 32) + number


class StoredRow(AtCheckpoint, models.Model):
    """A row of a store. `stored` is the recipe that rebuilds its bytes; `digest` covers those."""

    thread = models.ForeignKey(Thread, models.CASCADE, db_index=False)
    ns = AnyText()
    checkpoint_id = AnyText()
    revision = models.PositiveIntegerField(default=0)
    digest = models.BinaryField()
    stored = models.BinaryField()

    class Meta:
        abstract = True


class Checkpoint(StoredRow):
    """A thread's state after one step."""

    parent_id = AnyText(default="")
    # No longer in the source: pruned, deleted, or replaced by a shallow saver.
    gone = models.BooleanField(default=False)

    # Derived.
    time = models.DateTimeField(null=True)
    step = models.IntegerField(null=True)
    origin = AnyText(default="")
    enclosing_ns = AnyText(default="")
    enclosing_id = AnyText(default="")
    unreadable = models.BooleanField(default=False)
    summary = AnyJson(default=dict)
    # As in `formats.story.Story`. Most steps have no value for some of these.
    story = DerivedJson(null=True)
    turns = models.IntegerField(null=True)
    tool_errors = models.IntegerField(null=True)

    class Meta:
        constraints = [
            models.UniqueConstraint(
                fields=["thread", "checkpoint_id", "ns"], name="one_checkpoint_per_id"
            )
        ]
        indexes = [models.Index(fields=["checkpoint_id"], name="checkpoint_by_id")]


class Write(StoredRow):
    """One output of a task. It names its checkpoint by ID, as it can reach the store first."""

    task_id = AnyText()
    idx = models.BigIntegerField()
    task_path = AnyText(default="")
    channel = AnyText()

    class Meta:
        constraints = [
            models.UniqueConstraint(
                fields=["thread", "checkpoint_id", "ns", "task_id", "idx"],
                name="one_write_per_slot",
            )
        ]


class Revision(StoredRow):
    """What a checkpoint or write was before the source changed it in place or removed it."""

    thread = models.ForeignKey(Thread, models.CASCADE)
    # The row's other columns: a checkpoint's `parent_id`, or a write's task, index and channel.
    columns = AnyJson()
    replaced_at = models.DateTimeField(default=timezone.now)


class Complaint(models.Model):
    """The mark that a customer complained about a thread."""

    thread = models.OneToOneField(Thread, models.CASCADE, primary_key=True)
    reference = AnyText(default="")
    resolved = models.BooleanField(default=False)
    changed_by = AnyText()
    changed_at = models.DateTimeField(default=timezone.now)


class Note(AtCheckpoint, OfThread):
    """What somebody wrote about one step, or about the thread if it has no checkpoint ID."""

    thread = models.ForeignKey(Thread, models.CASCADE, related_name="notes")
    ns = AnyText(default="")
    checkpoint_id = AnyText(default="")
    text = EncryptedText()
    actor = models.CharField(max_length=40)
    actor_name = AnyText()
    created_at = models.DateTimeField(default=timezone.now)
    changed_at = models.DateTimeField(null=True)  # when it was last corrected, or withdrawn
    withdrawn_by = AnyText(default="")  # a name. The text of a withdrawn note is empty.

    @property
    def version(self) -> str:
        """A text that differs after each change."""
        return self.changed_at.isoformat() if self.changed_at else ""


class LogImport(models.Model):
    """One import of a file, by which its lines can be taken out again."""

    filename = AnyText()
    source_name = AnyText(default="")
    timezone = AnyText(default="")  # as it was given
    actor_key = models.CharField(max_length=40)
    actor_name = AnyText()
    imported_at = models.DateTimeField(default=now)  # `timezone` is a field here
    undone_at = models.DateTimeField(null=True)
    undone_by = AnyText(default="")


class LogLine(models.Model):
    """One record of an application's log."""

    # Identifies the line, so that sending or importing it again adds nothing.
    digest = models.CharField(max_length=32, unique=True)
    time = models.DateTimeField()
    level = models.PositiveSmallIntegerField()  # as in `logging`; 0 if the line did not say
    logger = AnyText(default="")
    message = AnyText()
    traceback = AnyText(default="")
    fields = AnyJson(default=dict)

    # The name of the source, where the sender gave one: two sources may share a thread ID.
    source_name = AnyText(default="")
    thread_id = AnyText(default="")
    thread_digest = models.CharField(max_length=32, default="")  # empty with no thread ID
    # The checkpoint from which the logging task started.
    checkpoint_id = AnyText(default="")
    ns = AnyText(default="")
    node = AnyText(default="")
    task_id = AnyText(default="")
    # The import that added it, or that last corrected its time. Null for a line that was sent.
    imported = models.ForeignKey(LogImport, models.SET_NULL, null=True, related_name="lines")

    class Meta:
        indexes = [
            models.Index(fields=["thread_digest", "time"], name="log_by_thread"),
            models.Index(fields=["checkpoint_id"], name="log_by_checkpoint"),
        ]


class LogKey(models.Model):
    """A field of a line that may be a business key. `digest` is `Tag.key_digest(name, value)`."""

    line = models.ForeignKey(LogLine, models.CASCADE, related_name="keys")
    digest = models.BigIntegerField(db_index=True)


def _digest(*parts: str) -> int:
    text = "\x00".join(parts).encode(errors="surrogatepass")
    return int.from_bytes(hashlib.sha256(text).digest()[:8], signed=True)


@lru_cache(maxsize=1024)
def _bare(name: str) -> str:
    path = name.casefold().split(".")
    return re.sub(r"[\W_]", "", "".join(path[-2:] if path[-1] == "id" else path[-1:]))


class Tag(models.Model):
    """Something to find a thread by, with the checkpoint at which it first shows."""

    class Kind(models.TextChoices):
        KEY = "key"
        NODE = "node"
        ERROR = "error"  # its name is the tool's, if the error came as a tool's result
        TOOL = "tool"
        FAILED_TOOL = "failed"
        FINDING = "finding"

    thread = models.ForeignKey(Thread, models.CASCADE, related_name="tags", db_index=False)
    kind = models.CharField(max_length=8, choices=Kind)
    name = AnyText(default="")
    value = AnyText()
    digest = models.BigIntegerField()  # of the name and value
    value_digest = models.BigIntegerField(db_index=True)
    ns = AnyText(default="")
    checkpoint_id = AnyText(default="")

    class Meta:
        constraints = [models.UniqueConstraint(fields=["thread", "digest"], name="one_tag_each")]
        indexes = [models.Index(fields=["digest"], name="tag_by_digest")]

    @staticmethod
    def digest_of(kind: str, name: str, value: object) -> int:
        """A tag's hash. A key matches in any case, and `order.id` and `orderId` mean `order_id`."""
        text = str(value)
        if kind == Tag.Kind.KEY:
            text = unicodedata.normalize("NFKC", text).strip().casefold()
        return _digest(kind, _bare(name), text)

    @staticmethod
    def key_digest(name: str, value: object) -> int:
        return Tag.digest_of(Tag.Kind.KEY, name, value)


class Passage(models.Model):
    """A stretch of text in the full-text index, from a thread or from a log line.

    The index itself is of the database's own kind: see `archive.fulltext`.
    """

    thread = models.ForeignKey(Thread, models.CASCADE, null=True, db_index=False)
    line = models.ForeignKey(LogLine, models.CASCADE, null=True, db_index=False)
    ns = AnyText(default="")
    checkpoint_id = AnyText(default="")
    place = AnyText(default="")  # the field, "error" or "question"
    digest = models.BigIntegerField()
    text = models.BinaryField()  # compressed
    # On Postgres, the folded words that its index is made from.
    words = models.TextField(null=True)  # noqa: DJ001

    class Meta:
        indexes = [
            models.Index(fields=["thread", "digest"], name="passage_by_thread"),
            models.Index(
                fields=["line"], condition=models.Q(line__isnull=False), name="passage_by_line"
            ),
        ]
