"""Sources as the API shows them."""

from typing import Any

from rest_framework import serializers

from timetravel.archive.queries import source_counts
from timetravel.models import Source
from timetravel.serializers import ModelSerializer


class SourceSerializer(ModelSerializer[Source]):
    threads = serializers.IntegerField(source="counts.threads")
    checkpoints = serializers.IntegerField(source="counts.checkpoints")
    unreadable = serializers.IntegerField(source="counts.unreadable")
    deleted = serializers.IntegerField(source="counts.deleted")
    reviews = serializers.IntegerField(source="counts.reviews")
    failing = serializers.SerializerMethodField()

    class Meta:
        model = Source
        fields = (
            *("id", "name", "kind", "paused", "hand_over", "synced_at", "failing"),
            *("threads", "checkpoints", "unreadable", "deleted", "reviews"),
        )

    def to_representation(self, source: Any) -> dict[str, Any]:
        source.counts = source_counts(source)
        return super().to_representation(source)

    def get_failing(self, source: Source) -> bool:
        return bool(source.error)
