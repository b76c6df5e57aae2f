"""Graphs and their set-up as the API shows them."""

from typing import Any

from drf_spectacular.utils import extend_schema_field
from rest_framework import serializers

from timetravel.models import Graph
from timetravel.serializers import (
    BodySerializer,
    ModelSerializer,
    Serializer,
    StringListField,
    TextOrNullField,
    TimeField,
)

from .reloads import CodeStatus
from .setup import DEFAULT, GraphSetup


class GraphSerializer(ModelSerializer[Graph]):
    state = serializers.CharField()
    error = TextOrNullField()
    levels = serializers.DictField(source="info.levels", default=dict)
    code = serializers.DictField(source="info.code", allow_null=True)
    stale = serializers.BooleanField(source="loaded.stale")
    changed_files = StringListField(source="loaded.changed")
    reloading = serializers.BooleanField(source="loaded.reloading")
    reload_error = TextOrNullField(source="loaded.reload_error")

    class Meta:
        model = Graph
        fields = (
            *("name", "state", "error", "levels", "code"),
            *("stale", "changed_files", "reloading", "reload_error"),
        )

    def to_representation(self, graph: Any) -> dict[str, Any]:
        graph.loaded = CodeStatus([graph])
        return super().to_representation(graph)


def _answers(choices: list[str], help_text: str) -> serializers.DictField:
    child = serializers.ChoiceField(choices, allow_null=True)
    return serializers.DictField(child=child, default=dict, help_text=help_text)


class SetupAnswersSerializer(BodySerializer):
    nodes = _answers(["safe", "guarded"], "By path. Null takes an answer back.")
    context: Any = _answers(
        [DEFAULT], 'By field: "default" says that its default is right. Null takes that back.'
    )


class _AnsweredSerializer(Serializer):
    answer = serializers.CharField(allow_null=True)
    answered_by = serializers.CharField(source="said.actor_name", allow_null=True)
    answered_at = TimeField(source="said.answered_at", allow_null=True)

    def to_representation(self, subject: Any) -> dict[str, Any]:
        """An answer that was taken back shows as none."""
        shown = super().to_representation(subject)
        return shown if subject.answer else shown | dict.fromkeys(_AnsweredSerializer().fields)


class NodeSetupSerializer(_AnsweredSerializer):
    path = serializers.CharField()
    standing = serializers.ChoiceField(["safe", "guarded", "builtin", "unclassified"])


class FieldSetupSerializer(_AnsweredSerializer):
    name = serializers.CharField()
    required: Any = serializers.BooleanField()
    default_accepted = serializers.BooleanField(source="accepted")


class GraphSetupSerializer(Serializer):
    graph = serializers.CharField(source="graph.name")
    has_hook = serializers.BooleanField()
    nodes = serializers.SerializerMethodField()
    context: Any = serializers.SerializerMethodField()

    @extend_schema_field(NodeSetupSerializer(many=True))
    def get_nodes(self, setup: GraphSetup) -> Any:
        return NodeSetupSerializer(setup.nodes.values(), many=True).data

    @extend_schema_field(FieldSetupSerializer(many=True))
    def get_context(self, setup: GraphSetup) -> Any:
        return FieldSetupSerializer(setup.fields.values(), many=True).data


class ReloadingSerializer(Serializer):
    reloading = serializers.BooleanField()
