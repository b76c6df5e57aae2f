"""The API's bodies and replies for the audit trail, seals and bundles."""

from functools import cached_property
from typing import Any

from rest_framework import serializers

from timetravel.models import AuditEntry
from timetravel.serializers import BodySerializer, ModelSerializer, Serializer, TimeField

from .events import Event
from .export import FORMATS
from .seals.verification import SealProblem
from .trail import TrailReader


class AuditEntrySerializer(ModelSerializer[AuditEntry]):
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


class AuditExportSerializer(BodySerializer):
    """The filters of `GET audit/`, and the export's own options."""

    event = serializers.ChoiceField(Event.values, required=False)
    thread_id = serializers.CharField(required=False, trim_whitespace=False)
    thread = serializers.IntegerField(required=False)
    person = serializers.CharField(required=False)
    since = serializers.CharField(required=False)
    until = serializers.CharField(required=False)
    format = serializers.ChoiceField(list(FORMATS), default="jsonl")
    reveal = serializers.CharField(required=False, help_text="The reason to mask nothing.")


class SignedHeadSerializer(Serializer):
    head = serializers.IntegerField()
    hash = serializers.CharField()
    at = TimeField()
    key = serializers.CharField()
    signature = serializers.CharField()


class SealProblemSerializer(Serializer):
    id = serializers.CharField()
    entry = serializers.IntegerField()
    text = serializers.CharField()
    in_archive = serializers.BooleanField()
    acknowledged_in = serializers.IntegerField(allow_null=True)

    def to_representation(self, problem: SealProblem) -> dict[str, Any]:
        return problem.as_json()  # as a bundle's manifest has it


class SealReportSerializer(Serializer):
    intact = serializers.IntegerField()
    unsealed = serializers.IntegerField()
    revised = serializers.IntegerField()
    deleted = serializers.IntegerField()
    unchecked = serializers.ListField(child=serializers.CharField())
    findings = SealProblemSerializer(many=True)
    left_store = SealProblemSerializer(many=True)
    acknowledged = SealProblemSerializer(many=True)


class AcknowledgementSerializer(BodySerializer):
    findings = serializers.ListField(child=serializers.CharField(), help_text="Their IDs.")
    reason = serializers.CharField()


class AcknowledgedSerializer(Serializer):
    entry = serializers.IntegerField()


class BundleOptionsSerializer(BodySerializer):
    reveal = serializers.CharField(required=False, help_text="The reason to hold the stored bytes.")
