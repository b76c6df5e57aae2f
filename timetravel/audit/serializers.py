"""The API's bodies and replies for the audit trail, retention, legal holds and erasure."""

from functools import cached_property
from typing import Any

from rest_framework import serializers

from timetravel import serializers as shared
from timetravel.models import AuditEntry, Hold

from .events import Event
from .export import FORMATS
from .retention.compaction import Compacted
from .retention.erasure import Erased
from .retention.rounds import BATCH
from .seals.verification import SealProblem
from .trail import TrailReader


class AuditEntrySerializer(shared.ModelSerializer[AuditEntry]):
    thread = serializers.IntegerField(source="thread_key", allow_null=True)
    review = serializers.IntegerField(source="review_key", allow_null=True)
    run = serializers.IntegerField(source="run_key", allow_null=True)
    details = serializers.SerializerMethodField()

    class Meta:
        model = AuditEntry
        fields = (
            *("seq", "at", "event", "actor", "previous", "hash"),
            *("thread", "review", "run", "details"),
        )

    @cached_property
    def _reader(self) -> TrailReader:
        return TrailReader()

    def get_details(self, entry: AuditEntry) -> dict[str, Any] | None:
        return self._reader.details(entry)


class AuditExportSerializer(shared.BodySerializer):
    """The filters of `GET audit/`, and the export's own options."""

    event = serializers.ChoiceField(Event.values, required=False)
    thread_id = shared.VerbatimField()
    thread = serializers.IntegerField(required=False)
    person = serializers.CharField(required=False)
    since = serializers.CharField(required=False)
    until = serializers.CharField(required=False)
    format = serializers.ChoiceField(list(FORMATS), default="jsonl")
    reveal = serializers.CharField(required=False, help_text="The reason to mask nothing.")


class SignedHeadSerializer(shared.Serializer):
    head = serializers.IntegerField()
    hash = serializers.CharField()
    at = shared.TimeField()
    key = serializers.CharField()
    signature = serializers.CharField()


class SealProblemSerializer(shared.Serializer):
    id = serializers.CharField()
    entry = serializers.IntegerField()
    text = serializers.CharField()
    in_archive = serializers.BooleanField()
    acknowledged_in = serializers.IntegerField(allow_null=True)

    def to_representation(self, problem: SealProblem) -> dict[str, Any]:
        return problem.as_json()  # as a bundle's manifest has it


class SealReportSerializer(shared.Serializer):
    intact = serializers.IntegerField()
    unsealed = serializers.IntegerField()
    revised = serializers.IntegerField()
    deleted = serializers.IntegerField()
    unchecked = shared.StringListField()
    findings = SealProblemSerializer(many=True)
    left_store = SealProblemSerializer(many=True)
    acknowledged = SealProblemSerializer(many=True)


class AcknowledgementSerializer(shared.BodySerializer):
    findings = shared.StringListField(help_text="Their IDs.")
    reason = serializers.CharField()


class AcknowledgedSerializer(shared.Serializer):
    entry = serializers.IntegerField()


class BundleOptionsSerializer(shared.BodySerializer):
    reveal = serializers.CharField(required=False, help_text="The reason to hold the stored bytes.")


class RetentionCountsSerializer(shared.Serializer):
    source = serializers.CharField()  # type: ignore[assignment]
    action = serializers.ChoiceField(["thin", "trim", "delete"])
    threads = serializers.IntegerField()
    checkpoints = serializers.IntegerField()
    writes = serializers.IntegerField()
    bytes = serializers.IntegerField()
    spared = serializers.DictField(child=serializers.IntegerField())
    error = serializers.CharField()


class LastRoundSerializer(shared.Serializer):
    time = shared.TimeField(source="finished_at")
    results = RetentionCountsSerializer(source="report.tallies", many=True)


class WaitingDeletionsSerializer(shared.Serializer):
    source = serializers.CharField(source="source.name")  # type: ignore[assignment]
    threads = serializers.ListField(child=serializers.IntegerField())
    reason = serializers.CharField()


class RetentionSerializer(shared.Serializer):
    on = serializers.BooleanField()
    settings = serializers.DictField()
    archive_bytes = serializers.IntegerField()
    compaction_due = serializers.BooleanField()
    last_round = LastRoundSerializer(allow_null=True)
    waiting_deletions = WaitingDeletionsSerializer(many=True)


class RoundOptionsSerializer(shared.BodySerializer):
    dry_run = serializers.BooleanField()
    limit = serializers.IntegerField(default=BATCH, min_value=1, max_value=10_000)


class RoundSerializer(shared.Serializer):
    dry_run = serializers.BooleanField()
    more = serializers.BooleanField()
    results = RetentionCountsSerializer(source="tallies", many=True)


class CompactionOptionsSerializer(shared.BodySerializer):
    rewrite = serializers.BooleanField(help_text="On Postgres, use VACUUM FULL, which locks.")


class CompactionSerializer(shared.Serializer):
    result = serializers.ChoiceField([name.lower() for name in Compacted.__members__])
    archive_bytes = serializers.IntegerField()


class HoldSerializer(shared.ModelSerializer[Hold]):
    thread = serializers.IntegerField(source="thread.pk")
    thread_id = serializers.CharField(source="thread.thread_id")
    source = serializers.CharField(source="thread.source.name")  # type: ignore[assignment]
    reason = shared.MaskedTextField()
    by = serializers.CharField(source="actor_name")
    time = shared.TimeField(source="placed_at")

    class Meta:
        model = Hold
        fields = ("id", "thread", "thread_id", "source", "reason", "by", "time")


class ErasureOptionsSerializer(shared.ReasonSerializer):
    dry_run = serializers.BooleanField()
    in_store = serializers.BooleanField(
        default=False, help_text="Also delete in the application's store, ending the conversation."
    )
    preview = serializers.CharField(
        default="", help_text="From a dry run's reply. Only what that listed is erased."
    )


class KeyErasureOptionsSerializer(ErasureOptionsSerializer):
    key = serializers.CharField(help_text="NAME=VALUE")
    source_name = serializers.CharField(required=False)


class RefusedErasureSerializer(shared.Serializer):
    thread = serializers.IntegerField(source="thread.pk")
    reason = serializers.CharField()


class ErasureSerializer(shared.Serializer):
    experiments = serializers.IntegerField()
    log_lines = serializers.IntegerField()
    audit_entries = serializers.IntegerField()
    left_in_store = serializers.IntegerField()
    dry_run = serializers.BooleanField()
    preview = serializers.CharField()
    threads = serializers.ListField(child=serializers.IntegerField())
    refused = RefusedErasureSerializer(many=True)
    compaction = serializers.SerializerMethodField()

    def get_compaction(self, erased: Erased) -> str | None:
        return erased.compacted.name.lower() if erased.compacted else None
