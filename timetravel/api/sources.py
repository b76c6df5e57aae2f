from typing import Any

from drf_spectacular.utils import extend_schema
from rest_framework.request import Request
from rest_framework.response import Response

from timetravel.archive.queries import source_counts
from timetravel.executor.reloads import CodeStatus
from timetravel.models import Graph, Source
from timetravel.sources.attaching import sources_of

from . import shapes
from .base import View

_SOURCE = shapes.record(**shapes.SOURCE["properties"], hand_over=shapes.FLAG)


def _show_source(source: Source) -> dict[str, Any]:
    names = ("id", "name", "kind", "paused", "hand_over", "synced_at")
    shown = {name: getattr(source, name) for name in names}
    return shown | source_counts(source)._asdict() | {"failing": bool(source.error)}


def _show_graph(graph: Graph) -> dict[str, Any]:
    levels, status = graph.info.get("levels", {}), CodeStatus([graph])
    return {
        "name": graph.name,
        "state": graph.state,
        "error": graph.error or None,
        "levels": levels,
        "code": graph.info.get("code"),
        "stale": status.stale,
        "changed_files": status.changed,
        "reloading": status.reloading,
        "reload_error": status.reload_error or None,
    }


class Sources(View):
    @extend_schema(parameters=shapes.PAGING, responses={200: shapes.page_of(_SOURCE)})
    def get(self, request: Request) -> Response:
        """The sources that the token may see, by name."""
        return self.page(sources_of(self.actor), _show_source, "name")


class Graphs(View):
    @extend_schema(parameters=shapes.PAGING, responses={200: shapes.page_of(shapes.GRAPH)})
    def get(self, request: Request) -> Response:
        """The registered graphs, with the nodes, breakpoints and fields of each level."""
        return self.page(Graph.objects.all(), _show_graph, "name")
