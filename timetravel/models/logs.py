"""Business logs. A line names its thread by ID, so it can arrive before the thread does."""

from django.db import models
from django.utils.timezone import now

from .fields import AnyJson, AnyText


class LogImport(models.Model):
    """One import of a file, by which its lines can be taken out again."""

    filename = AnyText()
    source_name = AnyText(default="")
    timezone = AnyText(default="")  # as it was given
    actor_key = models.CharField(max_length=40)
    actor_name = AnyText()
    imported_at = models.DateTimeField(default=now)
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
