"""Live actions, bulk retries and recoveries as the API takes and shows them."""

from functools import partial
from typing import Any

from drf_spectacular.utils import extend_schema_field
from rest_framework import serializers

from timetravel import serializers as shared
from timetravel.accounts.masking import masked
from timetravel.formats.values import plain
from timetravel.models import BulkResult, BulkRetry, Operation, Run
from timetravel.reviews.receipts import masked_result
from timetravel.reviews.serializers import EditsField
from timetravel.runs.serializers import RunStatusSerializer
from timetravel.runs.unfinished import Work, WorkProgress

from . import recovery
from .actions import results_of
from .definitions import ACTIONS

_key_field = partial(serializers.IntegerField, min_value=0, max_value=2**63 - 1)
_error_field = partial(_key_field, min_value=-(2**63), help_text="The `error` of a finding.")
_confirmation = partial(serializers.BooleanField, default=False)
_REPEAT = "Accept that a step which took effect may run again."


class ActionRequestSerializer(shared.BodySerializer):
    action = serializers.CharField(help_text=", ".join(ACTIONS))
    checkpoint_id = shared.VerbatimField(help_text="The checkpoint to roll back to.")
    ns = shared.VerbatimField(
        allow_blank=True, help_text="For an edit: which of several paused subgraphs."
    )
    edits = EditsField(
        "For an edit or a rollback: top-level fields, each with its whole new value."
    )
    experiment = _key_field(required=False, help_text="To adopt: the `id` of its thread.")
    seen = shared.VerbatimField(
        help_text="From a preview. If given, 409 unless the thread is still like that."
    )


class OperateSerializer(ActionRequestSerializer):
    reason = serializers.CharField()
    confirm_stalled = _confirmation(
        help_text="The application is not running this thread any more."
    )
    confirm_repeat = _confirmation(help_text=_REPEAT)


class RetryQuerySerializer(shared.Serializer):
    error = _error_field()
    after = _key_field(default=0, help_text="Only threads with a greater `id`.")


class SeenThreadSerializer(shared.BodySerializer):
    id = _key_field()
    seen = serializers.CharField()


class RetryAllSerializer(shared.BodySerializer):
    error = _error_field()
    threads = SeenThreadSerializer(many=True, help_text="Those to retry, as the GET listed them.")
    reason = serializers.CharField()


class GivenResultSerializer(shared.BodySerializer):
    result = serializers.JSONField(
        required=False, help_text="A tool's output, or the state fields that a node sets."
    )
    error = serializers.CharField(required=False)
    goto = serializers.CharField(
        required=False, help_text="The next node, for a node that returns Command(goto=...)."
    )


class RecoverSerializer(shared.BodySerializer):
    action = serializers.ChoiceField([action.value for action in recovery.ACTIONS])
    results = serializers.DictField(
        child=GivenResultSerializer(),
        required=False,
        help_text="By the `id` of unfinished work. Going on runs whatever has no entry.",
    )
    reason = serializers.CharField()
    seen = shared.VerbatimField(
        help_text="If given, 409 unless the thread is as `unfinished/` showed it."
    )
    confirm_repeat = _confirmation(help_text=_REPEAT)
    confirm_stalled = _confirmation(
        help_text="Where no review is stuck: the application is not running it."
    )


class OperationSerializer(shared.ModelSerializer[Operation]):
    run = RunStatusSerializer()
    edits = serializers.SerializerMethodField()
    results = serializers.SerializerMethodField()
    reason = shared.MaskedTextField()
    experiment = shared.TextOrNullField(source="adopted_name")
    actor = serializers.CharField(source="actor_name")
    first_approved_by = serializers.CharField(source="approved_first.actor_name", allow_null=True)
    time = shared.TimeField(source="run.created_at")

    class Meta:
        model = Operation
        fields = (
            *("run", "action", "checkpoint_id", "ns", "edits", "results", "experiment"),
            *("reason", "actor", "first_approved_by", "time"),
        )

    def get_edits(self, operation: Operation) -> dict[str, Any]:
        return dict(plain(masked(operation.edits, operation.thread.source)))

    def get_results(self, operation: Operation) -> dict[str, Any]:
        source = operation.thread.source
        return {name: masked_result(said, source) for name, said in operation.results.items()}


class ActionPreviewSerializer(shared.Serializer):
    run = shared.IdSerializer()
    seen = serializers.CharField(source="preview.position.seen")
    next = shared.StringListField(source="preview.next")
    undone = shared.StringListField(source="preview.undone")
    changes = shared.ObjectListField()
    warnings = shared.StringListField(source="preview.warnings")
    confirmations = shared.StringListField(source="preview.confirmations")
    two_approvals = serializers.BooleanField()


class RetryCandidateSerializer(shared.Serializer):
    id = serializers.IntegerField(source="thread.pk")
    thread_id = serializers.CharField(source="thread.thread_id")
    seen = serializers.CharField()
    next = shared.StringListField(source="nodes")
    refusal = shared.TextOrNullField(source="obstacle")


class RetryCandidatesSerializer(shared.Serializer):
    error = serializers.CharField()
    count = serializers.IntegerField()
    threads = RetryCandidateSerializer(many=True)


class RetryResultSerializer(shared.ModelSerializer[BulkResult]):
    thread_id = serializers.CharField(source="thread.thread_id")
    status = serializers.ChoiceField([*Run.Status.values, "skipped"])
    error = shared.MaskedTextField(allow_null=True)

    class Meta:
        model = BulkResult
        fields = ("thread", "thread_id", "run", "status", "error")


class BulkRetrySerializer(shared.ModelSerializer[BulkRetry]):
    actor = serializers.CharField(source="actor_name")
    time = shared.TimeField(source="created_at")
    results = serializers.SerializerMethodField()

    class Meta:
        model = BulkRetry
        fields = ("id", "actor", "time", "results")

    @extend_schema_field(RetryResultSerializer(many=True))
    def get_results(self, retry: BulkRetry) -> Any:
        return RetryResultSerializer(results_of(self.context["actor"], retry), many=True).data


class WorkSerializer(shared.Serializer):
    id = serializers.CharField()
    node = serializers.CharField()
    ns = serializers.CharField(source="key.ns")
    tool = shared.TextOrNullField()
    args = serializers.JSONField(allow_null=True)
    progress = serializers.ChoiceField([p.value for p in WorkProgress], source="progress.value")
    error = serializers.CharField(allow_null=True)
    takes_result = serializers.SerializerMethodField()

    def get_takes_result(self, work: Work) -> bool:
        return not work.why_no_result

    def to_representation(self, work: Work) -> dict[str, Any]:
        shown, source = super().to_representation(work), self.context["source"]
        return shown | {"args": masked(work.args, source), "error": masked(work.error, source)}


class RecoveryApprovalSerializer(shared.Serializer):
    by = serializers.CharField(source="actor_name")
    results = serializers.SerializerMethodField()

    def get_results(self, approval: Any) -> dict[str, Any]:
        given = approval.recovery["results"]
        return {name: masked_result(said, self.context["source"]) for name, said in given.items()}


class UnfinishedSerializer(shared.Serializer):
    review = serializers.IntegerField(source="review.pk", allow_null=True)
    work = WorkSerializer(source="position.work", many=True)
    seen = serializers.CharField()
    took_effect = serializers.SerializerMethodField()
    unsettled_run = serializers.IntegerField(source="unsettled.pk", allow_null=True)
    takes_two = serializers.BooleanField()
    first_approval = RecoveryApprovalSerializer(allow_null=True)
    refusal = serializers.SerializerMethodField()

    def get_took_effect(self, found: recovery.Recovery) -> bool:
        return bool(found.position.took_effect)

    def get_refusal(self, found: recovery.Recovery) -> str | None:
        return found.left_to_others or found.why_not_theirs(self.context["actor"]) or None
