"""What colleagues leave for each other: first approvals and comments."""

from typing import Self

from django.db import models
from django.utils import timezone

from .fields import AnyJson, AnyText, EncryptedJson, EncryptedText, EncryptingQuerySet, OfThread
from .reviews import Asked, Decision, Review
from .runs import Operation
from .threads import Thread


class ApprovalQuerySet(EncryptingQuerySet["Approval"]):
    def pending(self) -> Self:
        """Those that are neither seconded nor voided."""
        return self.filter(voided=False, decision=None, operation=None)


class Approval(Asked):
    """The first of two approvals. It counts for exactly this answer, these edits and this state.

    One that has a `recovery` is for going on after a failure, and leads to an `operation`.
    """

    THREAD = "review__thread"

    review = models.ForeignKey(Review, models.CASCADE, related_name="approvals")
    checkpoint_id = AnyText()
    action = models.CharField(max_length=10, choices=Decision.Action, default="resume")
    answer = EncryptedJson(default=None)
    argument_edits = EncryptedJson(default=dict)
    recovery = EncryptedJson(default=dict)  # the `results` given by hand, and the position `seen`
    # A token counts as the person who made it.
    person = models.CharField(max_length=40)
    created_at = models.DateTimeField(default=timezone.now)

    voided = models.BooleanField(default=False)
    decision = models.OneToOneField(Decision, models.CASCADE, null=True, related_name="approval")
    operation = models.OneToOneField(Operation, models.CASCADE, null=True, related_name="approval")

    objects = ApprovalQuerySet.as_manager()  # type: ignore[misc]

    class Meta:
        constraints = [
            models.UniqueConstraint(
                fields=["review"],
                condition=models.Q(voided=False, decision=None, operation=None),
                name="one_pending_approval",
            )
        ]


class OperationApproval(Asked):
    """The first of two approvals of a live action. Its fields mean what an `Operation`'s do."""

    thread = models.ForeignKey(Thread, models.CASCADE, related_name="operation_approvals")
    action = models.CharField(max_length=10, choices=Operation.Action)
    ns = AnyText(default="")
    checkpoint_id = AnyText()
    adopted = models.ForeignKey(Thread, models.SET_NULL, null=True, related_name="+")
    results = EncryptedJson(default=dict)
    seen = models.CharField(max_length=32)
    confirmed = AnyJson(default=list)  # such as "confirm_stalled"
    person = models.CharField(max_length=40)
    created_at = models.DateTimeField(default=timezone.now)

    voided = models.BooleanField(default=False)
    operation = models.OneToOneField(
        Operation, models.CASCADE, null=True, related_name="own_approval"
    )

    class Meta:
        constraints = [
            models.UniqueConstraint(
                fields=["thread"],
                condition=models.Q(voided=False, operation=None),
                name="one_pending_operation_approval",
            )
        ]


class Comment(OfThread):
    """A remark on a review, for colleagues."""

    THREAD = "review__thread"

    review = models.ForeignKey(Review, models.CASCADE, related_name="comments")
    text = EncryptedText()
    actor = models.CharField(max_length=40)
    actor_name = AnyText()
    created_at = models.DateTimeField(default=timezone.now)
