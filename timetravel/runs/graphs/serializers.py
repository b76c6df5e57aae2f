"""Graphs and their set-up as the API shows them."""

from typing import Any

from rest_framework import serializers

from timetravel.models import Graph
from timetravel.serializers import ModelSerializer, TextOrNullField

from .reloads import CodeStatus


class GraphSerializer(ModelSerializer[Graph]):
    state = serializers.CharField()
    error = TextOrNullField()
    levels = serializers.DictField(source="info.levels", default=dict)
    code = serializers.DictField(source="info.code", allow_null=True)
    stale = serializers.BooleanField(source="loaded.stale")
    changed_files = serializers.ListField(source="loaded.changed", child=serializers.CharField())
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
