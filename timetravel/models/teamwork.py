"""What reviewers leave for each other on a review."""

from django.db import models
from django.utils import timezone

from .fields import AnyText, EncryptedJson, EncryptedText, OfThread
from .operations import Operation
from .reviews import Decision, Review


class Approval(OfThread):
    """The first of two approvals. It holds for exactly this answer, these edits and this state.

    One that has a `recovery` is for going on after a failure, and leads to an `operation`.
    """

    THREAD = "review__thread"

    review = models.ForeignKey(Review, models.CASCADE, related_name="approvals")
    checkpoint_id = AnyText()
    answer = EncryptedJson(default=None)
    edits = EncryptedJson(default=dict)
    argument_edits = EncryptedJson(default=dict)
    recovery = EncryptedJson(default=dict)  # the `results` given by hand, and the position `seen`
    reason = EncryptedText(default="")
    actor = models.CharField(max_length=40)
    actor_name = AnyText()
    # A token counts as the person who made it.
    person = models.CharField(max_length=40)
    idempotency_key = models.CharField(max_length=64, default="")
    created_at = models.DateTimeField(default=timezone.now)

    voided = models.BooleanField(default=False)
    decision = models.OneToOneField(Decision, models.CASCADE, null=True, related_name="approval")
    operation = models.OneToOneField(Operation, models.CASCADE, null=True, related_name="approval")

    class Meta:
        constraints = [
            models.UniqueConstraint(
                fields=["review"],
                condition=models.Q(voided=False, decision=None, operation=None),
                name="one_pending_approval",
            )
        ]


class Comment(models.Model):
    review = models.ForeignKey(Review, models.CASCADE, related_name="comments")
    text = AnyText()
    actor = models.CharField(max_length=40)
    actor_name = AnyText()
    created_at = models.DateTimeField(default=timezone.now)
