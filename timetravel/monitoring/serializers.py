"""The health figures as the API shows them, and the readings that a mirror sends."""

from typing import Any

from rest_framework import serializers

from timetravel import conf
from timetravel import serializers as shared
from timetravel.accounts.masking import masked_text
from timetravel.errors import Invalid
from timetravel.formats.measures import SAVER_MEASURES, load

from .health import thresholds
from .health.figures import Figures, NodeFigures, largest_threads


class _FigureField(serializers.FloatField):
    """A number that stays whole if it is."""

    def to_representation(self, value: Any) -> Any:
        return value


class HealthFigureSerializer(shared.Serializer):
    name = serializers.ChoiceField(conf.THRESHOLDS)
    title = serializers.CharField()
    state = serializers.ChoiceField([state.value for state in thresholds.ThresholdState])
    value = _FigureField(allow_null=True)
    detail = serializers.CharField()
    threshold = serializers.SerializerMethodField()

    def get_threshold(self, result: thresholds.ThresholdResult) -> float | None:
        return result.threshold or None


class HealthCrossingSerializer(shared.Serializer):
    source = serializers.CharField()  # type: ignore[assignment]
    name = serializers.ChoiceField(conf.THRESHOLDS)


class HealthNodeSerializer(shared.Serializer):
    name = serializers.SerializerMethodField()
    steps = serializers.IntegerField(source="time.count")
    errors = serializers.IntegerField()  # type: ignore[assignment]
    p50 = _FigureField(allow_null=True)
    p95 = _FigureField(allow_null=True)

    def get_name(self, node: NodeFigures) -> str:
        return masked_text(node.name)


class HealthThreadSerializer(shared.Serializer):
    id = serializers.IntegerField(source="pk")
    source = serializers.CharField(source="thread.source.name")  # type: ignore[assignment]
    bytes = serializers.IntegerField(source="size")
    checkpoints = serializers.IntegerField(source="thread.checkpoint_count")


class HealthSerializer(shared.Serializer):
    figures = HealthFigureSerializer(many=True)
    crossed = HealthCrossingSerializer(many=True)
    nodes = HealthNodeSerializer(many=True)
    largest_threads = HealthThreadSerializer(many=True)

    def to_representation(self, figures: Figures) -> dict[str, Any]:
        crossed = [
            {"source": on.name, "name": result.name} for on, result in thresholds.crossings(figures)
        ]
        parts = {
            "figures": thresholds.check_thresholds(figures),
            "crossed": crossed,
            "nodes": figures.nodes,
            "largest_threads": largest_threads(figures.sources),
        }
        return super().to_representation(parts)


class ReadingSerializer(shared.Serializer):
    seconds = serializers.FloatField()
    bins = serializers.ListField(child=serializers.ListField(child=serializers.IntegerField()))


class ReadingsSerializer(shared.Serializer):
    def get_fields(self) -> dict[str, Any]:
        return {name: ReadingSerializer(required=False) for name in SAVER_MEASURES}


class MeasuresSerializer(shared.Serializer):
    source = serializers.CharField()  # type: ignore[assignment]
    measures = ReadingsSerializer()

    def to_internal_value(self, data: Any) -> dict[str, Any]:
        """The readings are checked where their format is defined."""
        if not isinstance(data, dict) or not isinstance(data.get("source"), str):
            raise Invalid("The body must be a JSON object that names a source.", field="source")
        return {"source": data["source"], "measures": load(data.get("measures"))}


class MeasuresReceivedSerializer(shared.Serializer):
    calls = serializers.IntegerField()
