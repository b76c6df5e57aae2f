from typing import Any

from drf_spectacular.utils import extend_schema
from rest_framework.request import Request
from rest_framework.response import Response

from timetravel.archive.queries import source_counts
from timetravel.models import Graph, Source

from . import shapes
from .base import View


def _show_source(source: Source) -> dict[str, Any]:
    shown = {name: getattr(source, name) for name in ("id", "name", "kind", "paused", "synced_at")}
    return shown | source_counts(source)._asdict() | {"failing": bool(source.error)}


def _show_graph(graph: Graph) -> dict[str, Any]:
    levels = graph.info.get("levels", {})
    return {
        "name": graph.name,
        "state": graph.state,
        "error": graph.error or None,
        "levels": levels,
    }


class Sources(View):
    @extend_schema(parameters=shapes.PAGING, responses={200: shapes.page_of(shapes.SOURCE)})
    def get(self, request: Request) -> Response:
        return self.page(Source.objects.all(), _show_source, "name")


class Graphs(View):
    @extend_schema(parameters=shapes.PAGING, responses={200: shapes.page_of(shapes.GRAPH)})
    def get(self, request: Request) -> Response:
        """The registered graphs, with the nodes, breakpoints and fields of each level."""
        return self.page(Graph.objects.all(), _show_graph, "name")
