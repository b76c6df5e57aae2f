"""Reviews, comments and receipts as the API shows them, and the bodies that change them."""

from typing import Any

from drf_spectacular.utils import extend_schema_field
from rest_framework import serializers

from timetravel import serializers as shared
from timetravel.accounts.masking import masked
from timetravel.formats.values import plain
from timetravel.models import Comment, Decision, Review

from .bulk import MAX_ITEMS
from .context import ReviewContext
from .history import WorkOutcome, first_approval
from .queries import GENERAL
from .receipts import Receipt
from .validation import NO_ANSWER, Proposal
from .warnings import cautions_of

OUTCOMES = [outcome.value for outcome in WorkOutcome]


class EditsField(serializers.DictField):
    child = shared.AnyField()

    def __init__(self, help_text: str) -> None:
        super().__init__(required=False, allow_null=True, help_text=help_text)


class ReviewSerializer(shared.ModelSerializer[Review]):
    thread_id = serializers.CharField(source="thread.thread_id")
    thread = serializers.IntegerField(source="thread_id")
    source: Any = serializers.CharField(source="thread.source.name")
    value = serializers.SerializerMethodField("get_masked_value")
    response_schema = shared.ValueField(source="interrupt.schema")
    closure = shared.TextOrNullField()
    queue = serializers.SerializerMethodField()
    needs_attention = serializers.BooleanField()
    due_at = shared.TimeField(allow_null=True)
    overdue = serializers.BooleanField()
    holder = serializers.CharField(source="holder_name", allow_null=True)

    class Meta:
        model = Review
        fields: tuple[str, ...] = (
            *("id", "thread_id", "thread", "source", "kind", "value", "response_schema", "title"),
            *("node", "ns", "checkpoint_id", "status", "closure", "asked_at", "queue"),
            *("needs_attention", "backlog", "dismissed", "due_at", "overdue", "escalated"),
            *("holder", "held_until"),
        )

    def to_representation(self, review: Review) -> dict[str, Any]:
        lapsed = {} if review.claimed else {"holder": None, "held_until": None}
        return super().to_representation(review) | lapsed

    @extend_schema_field(shared.AnyField())
    def get_masked_value(self, review: Review) -> Any:
        return plain(masked(review.interrupt.value, review.thread.source))

    def get_queue(self, review: Review) -> str:
        return review.queue or GENERAL


class FirstApprovalSerializer(shared.Serializer):
    by = serializers.CharField(source="actor_name")
    action = serializers.CharField()
    answer = shared.AnyField()
    edits = serializers.DictField()
    argument_edits = serializers.DictField()

    def to_representation(self, approval: Any) -> dict[str, Any]:
        shown, source = super().to_representation(approval), self.context["source"]
        values = ("answer", "edits", "argument_edits")
        return shown | {name: masked(shown[name], source) for name in values}


class ReviewDetailSerializer(ReviewSerializer):
    cautions = serializers.SerializerMethodField()
    first_approval = serializers.SerializerMethodField()

    class Meta(ReviewSerializer.Meta):
        fields = (*ReviewSerializer.Meta.fields, "cautions", "first_approval")

    def get_cautions(self, review: Review) -> list[str]:
        found = cautions_of(ReviewContext(review)) if review.status in Review.WAITING else []
        return list(masked(found, review.thread.source))

    @extend_schema_field(FirstApprovalSerializer(allow_null=True))
    def get_first_approval(self, review: Review) -> Any:
        first, context = first_approval(review), {"source": review.thread.source}
        return first and FirstApprovalSerializer(first, context=context).data


class CommentSerializer(shared.ModelSerializer[Comment]):
    text = shared.MaskedTextField(by="review.thread.source")
    author = serializers.CharField(source="actor_name")
    time = shared.TimeField(source="created_at")

    class Meta:
        model = Comment
        fields = ("id", "text", "author", "time")


class QueueSerializer(shared.Serializer):
    name = serializers.CharField()
    title = serializers.CharField()
    waiting = serializers.IntegerField()
    overdue = serializers.IntegerField()
    own = serializers.BooleanField()


class BulkResultSerializer(shared.Serializer):
    review = serializers.IntegerField(source="review.pk")
    run = shared.IdSerializer(allow_null=True)
    error = shared.TextOrNullField()


class SignatureSerializer(shared.Serializer):
    name = serializers.CharField()
    at = serializers.CharField()
    reason = serializers.CharField()


class AllowedCallSerializer(shared.Serializer):
    name = serializers.CharField()
    args = serializers.DictField()


class CallReceiptSerializer(shared.Serializer):
    tool = serializers.CharField()
    proposed = serializers.DictField()
    verdict = serializers.CharField()
    allowed = AllowedCallSerializer(allow_null=True)
    outcome = serializers.ChoiceField(OUTCOMES)
    earlier = serializers.ListField(child=serializers.ChoiceField(OUTCOMES))
    executed = serializers.DictField(allow_null=True)
    result = shared.AnyField()
    result_by_hand = serializers.BooleanField()


class ReceiptUnfinishedSerializer(shared.Serializer):
    name = serializers.CharField()
    outcome = serializers.ChoiceField(OUTCOMES)


class HistoryEntrySerializer(shared.Serializer):
    did = serializers.CharField()
    by = SignatureSerializer()
    answer = shared.AnyField()
    edits = serializers.DictField()
    results = shared.ObjectListField()
    voided = serializers.BooleanField()
    run = serializers.IntegerField(allow_null=True)
    status = serializers.CharField()
    error = serializers.CharField()
    unfinished = ReceiptUnfinishedSerializer(many=True)
    settled_by = SignatureSerializer(allow_null=True)
    took_effect = serializers.BooleanField(allow_null=True)


class ReceiptSerializer(shared.Serializer):
    run = serializers.IntegerField()
    proposed = shared.AnyField()
    shown = serializers.DictField()
    action = serializers.CharField()
    answer = shared.AnyField()
    edits = serializers.DictField()
    decided_by = SignatureSerializer()
    first_approval = SignatureSerializer(allow_null=True)
    stored = serializers.BooleanField()
    stored_answer = shared.AnyField()
    confirmed = serializers.BooleanField()
    calls = CallReceiptSerializer(many=True)
    status = serializers.CharField()
    ran = shared.StringListField()
    changed_fields = shared.StringListField()
    unfinished = ReceiptUnfinishedSerializer(many=True)
    tried_before = serializers.BooleanField()
    ran_twice = serializers.CharField(allow_null=True)
    history = HistoryEntrySerializer(many=True)

    def to_representation(self, receipt: Receipt) -> dict[str, Any]:
        """The form that bundles have too. A mask may stand for any part, so no field converts."""
        return receipt.as_json()


class QueueListSerializer(shared.OnePageSerializer):
    results = QueueSerializer(many=True)


class BulkResultListSerializer(shared.OnePageSerializer):
    results = BulkResultSerializer(many=True)


class ReceiptListSerializer(shared.OnePageSerializer):
    results = ReceiptSerializer(many=True)


class ProposalBodySerializer(shared.BodySerializer):
    action = serializers.ChoiceField(Decision.Action.values, default="resume")
    answer = shared.AnyField(
        required=False, help_text="The exact resume value. Null counts as one."
    )
    edits = EditsField("Top-level state fields, each with its whole new value.")
    argument_edits = EditsField("The same, for the argument of a paused Send.")


class DecisionBodySerializer(ProposalBodySerializer):
    reason = serializers.CharField(default="", allow_blank=True, allow_null=True)
    checkpoint_id = shared.VerbatimField(
        help_text="If given, 409 unless the review is still at this checkpoint."
    )
    confirm_repeat = serializers.BooleanField(
        default=False, help_text="Accept that a node which failed at this step runs again."
    )


class ClaimBodySerializer(shared.BodySerializer):
    take_over = serializers.BooleanField(
        default=False, help_text="Even if a colleague has claimed it."
    )


class AssignmentBodySerializer(shared.BodySerializer):
    to = serializers.CharField(help_text="A user's name.")


class CommentBodySerializer(shared.BodySerializer):
    text = serializers.CharField()


class BulkDecisionBodySerializer(shared.BodySerializer):
    reviews = serializers.ListField(
        child=serializers.IntegerField(min_value=1, max_value=2**63 - 1), max_length=MAX_ITEMS
    )
    verdict = serializers.ChoiceField(["approve", "reject"])
    reason = serializers.CharField()


def proposal_in(body: dict[str, Any]) -> Proposal:
    """The proposal of a decision's or a preview's validated body."""
    edits = body.get("edits") or {}, body.get("argument_edits") or {}
    return Proposal(body["action"], body.get("answer", NO_ANSWER), *edits)
