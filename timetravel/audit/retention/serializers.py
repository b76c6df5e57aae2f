"""The API's bodies and replies for retention, legal holds and erasure."""

from rest_framework import serializers

from timetravel.accounts.masking import masked_text
from timetravel.models import Hold
from timetravel.serializers import BodySerializer, ModelSerializer, Serializer, TimeField

from .compaction import Compacted
from .erasure import Erased
from .rounds import BATCH


class RetentionCountsSerializer(Serializer):
    source = serializers.CharField()  # type: ignore[assignment]
    action = serializers.ChoiceField(["thin", "trim", "delete"])
    threads = serializers.IntegerField()
    checkpoints = serializers.IntegerField()
    writes = serializers.IntegerField()
    bytes = serializers.IntegerField()
    spared = serializers.DictField(child=serializers.IntegerField())
    error = serializers.CharField()


class LastRoundSerializer(Serializer):
    time = TimeField(source="finished_at")
    results = RetentionCountsSerializer(source="report.tallies", many=True)


class WaitingDeletionsSerializer(Serializer):
    source = serializers.CharField(source="source.name")  # type: ignore[assignment]
    threads = serializers.ListField(child=serializers.IntegerField())
    reason = serializers.CharField()


class RetentionSerializer(Serializer):
    on = serializers.BooleanField()
    settings = serializers.DictField()
    archive_bytes = serializers.IntegerField()
    compaction_due = serializers.BooleanField()
    last_round = LastRoundSerializer(allow_null=True)
    waiting_deletions = WaitingDeletionsSerializer(many=True)


class RoundOptionsSerializer(BodySerializer):
    dry_run = serializers.BooleanField()
    limit = serializers.IntegerField(default=BATCH, min_value=1, max_value=10_000)


class RoundSerializer(Serializer):
    dry_run = serializers.BooleanField()
    more = serializers.BooleanField()
    results = RetentionCountsSerializer(source="tallies", many=True)


class CompactionOptionsSerializer(BodySerializer):
    rewrite = serializers.BooleanField(help_text="On Postgres, use VACUUM FULL, which locks.")


class CompactionSerializer(Serializer):
    result = serializers.ChoiceField([name.lower() for name in Compacted.__members__])
    archive_bytes = serializers.IntegerField()


class HoldReasonSerializer(BodySerializer):
    reason = serializers.CharField(default="", allow_blank=True)


class HoldSerializer(ModelSerializer[Hold]):
    thread = serializers.IntegerField(source="thread.pk")
    thread_id = serializers.CharField(source="thread.thread_id")
    source = serializers.CharField(source="thread.source.name")  # type: ignore[assignment]
    reason = serializers.SerializerMethodField()
    by = serializers.CharField(source="actor_name")
    time = TimeField(source="placed_at")

    class Meta:
        model = Hold
        fields = ("id", "thread", "thread_id", "source", "reason", "by", "time")

    def get_reason(self, hold: Hold) -> str:
        return masked_text(hold.reason, hold.thread.source)


class ErasureOptionsSerializer(BodySerializer):
    reason = serializers.CharField(default="", allow_blank=True)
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


class RefusedErasureSerializer(Serializer):
    thread = serializers.IntegerField(source="thread.pk")
    reason = serializers.CharField()


class ErasureSerializer(Serializer):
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
