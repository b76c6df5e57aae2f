"""Live actions, which the tables and the API call operations."""

from typing import Any

from django.db import models
from django.urls import reverse
from django.utils import timezone
from django.utils.text import Truncator

from timetravel.formats.rows import Key

from .fields import AnyJson, AnyText, EncryptedJson
from .reviews import Asked
from .runs import Run
from .threads import Thread


class Operation(Asked):
    """What a person asked to be done to a live thread, or to be previewed."""

    class Action(models.TextChoices):
        RETRY = "retry", "Retry the failed step"
        CONTINUE = "continue", "Continue the run"
        EDIT = "edit", "Edit the state"
        ROLLBACK = "rollback", "Roll back"
        ADOPT = "adopt", "Adopt the result"
        RESULT = "result", "Go on with a result given by hand"
        END = "end", "End the run"

    RUNS_NODES = (Action.RETRY, Action.CONTINUE, Action.RESULT)
    ONLY_TO_RECOVER = (Action.RESULT, Action.END)
    _DONE = {
        "retry": "retried",
        "continue": "continued",
        "edit": "edited",
        "rollback": "rolled back",
        "adopt": "adopted",
        "result": "gave a result by hand",
        "end": "ended the run",
    }

    run = models.OneToOneField(Run, models.CASCADE, related_name="operation")
    thread = models.ForeignKey(Thread, models.CASCADE, related_name="operations")
    action = models.CharField(max_length=10, choices=Action)
    # A rollback's target, an experiment's last checkpoint, or else the head that is acted on.
    ns = AnyText(default="")
    checkpoint_id = AnyText()
    # The experiment's thread. Its name is kept, since it can be deleted once it is adopted.
    adopted = models.ForeignKey(Thread, models.SET_NULL, null=True, related_name="+")
    adopted_name = AnyText(default="")
    # What a person gave in place of unfinished tool calls and nodes, by `unfinished.Work.id`.
    results = EncryptedJson(default=dict)
    # Those that are to run or, for a rollback, that had been started since its target.
    nodes = AnyJson(default=list)
    # A fingerprint of the live heads and their writes, as the person saw them.
    seen = models.CharField(max_length=32)
    confirm_stalled = models.BooleanField(default=False)
    confirm_repeat = models.BooleanField(default=False)

    class Meta:
        constraints = [
            models.UniqueConstraint(
                fields=["thread", "actor", "idempotency_key"],
                condition=~models.Q(idempotency_key=""),
                name="one_operation_per_idempotency_key",
            )
        ]

    def get_absolute_url(self) -> str:
        return reverse("timetravel:operation", args=[self.run_id])

    @property
    def key(self) -> Key:
        return Key(self.ns, self.checkpoint_id)

    @property
    def approved_first(self) -> Any:
        """The first of two approvals, if it took two: one on its review, or else its own."""
        return getattr(self, "approval", None) or getattr(self, "own_approval", None)

    @property
    def done(self) -> str:
        return self._DONE[self.action]

    @property
    def summary(self) -> str:
        """What was done, with an experiment's name, and the run's status unless it worked."""
        words = [self.done]
        if self.adopted_name:
            words.append(f"“{Truncator(self.adopted_name).chars(40)}”")
        if self.run.status != Run.Status.SUCCEEDED:
            words.append(f"({self.run.get_status_display().lower()})")
        return " ".join(words)


class BulkRetry(models.Model):
    """One request to retry every thread that has failed with one error."""

    error = models.BigIntegerField()  # the digest of its tag
    actor = models.CharField(max_length=40)
    actor_name = AnyText()
    idempotency_key = models.CharField(max_length=64, default="")
    created_at = models.DateTimeField(default=timezone.now)

    class Meta:
        constraints = [
            models.UniqueConstraint(
                fields=["actor", "idempotency_key"],
                condition=~models.Q(idempotency_key=""),
                name="one_bulk_retry_per_idempotency_key",
            )
        ]

    def get_absolute_url(self) -> str:
        return reverse("timetravel:bulk-retry", args=[self.pk])


class BulkResult(models.Model):
    """A thread's run in a bulk retry, or why it got none."""

    bulk = models.ForeignKey(BulkRetry, models.CASCADE, related_name="results", db_index=False)
    thread = models.ForeignKey(Thread, models.CASCADE, related_name="+")
    run = models.ForeignKey(Run, models.CASCADE, null=True, related_name="+")
    refusal = AnyText(default="")

    class Meta:
        constraints = [
            models.UniqueConstraint(fields=["bulk", "thread"], name="one_bulk_result_per_thread")
        ]

    @property
    def status(self) -> str:
        return self.run.status if self.run else "skipped"

    @property
    def error(self) -> str:
        return self.run.error if self.run else self.refusal
