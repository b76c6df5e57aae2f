import json
from collections.abc import Callable
from typing import IO, Any, TypeVar

from django.core.exceptions import RequestDataTooBig
from django.db.models import QuerySet
from drf_spectacular.utils import extend_schema
from rest_framework.mixins import ListModelMixin
from rest_framework.request import Request
from rest_framework.response import Response

from timetravel import shapes
from timetravel.accounts.permissions import Permission
from timetravel.api import JsonBody, View, ViewSet, read_limited
from timetravel.errors import Invalid
from timetravel.formats import wire
from timetravel.formats.json_input import unique_keys
from timetravel.formats.spans import MAX_VALUE_BYTES
from timetravel.models import Graph, Source
from timetravel.runs.graphs.reloads import CodeStatus
from timetravel.shapes import ERROR, TEXT, WHOLE, Schema, many, maybe, one_of, record

from .actions import sources_of
from .push import receive
from .serializers import SourceSerializer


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


class SourceViewSet(ListModelMixin, ViewSet):
    """The sources that the token may see, by name."""

    queryset = Source.objects.none()
    serializer_class = SourceSerializer
    ordering = ["name"]

    def get_queryset(self) -> QuerySet[Source]:
        return sources_of(self.actor)


class Graphs(View):
    @extend_schema(parameters=shapes.PAGING, responses={200: shapes.page_of(shapes.GRAPH)})
    def get(self, request: Request) -> Response:
        """The registered graphs, with the nodes, breakpoints and fields of each level."""
        return self.page(Graph.objects.all(), _show_graph, "name")


T = TypeVar("T")
_MAX_ELEMENTS = 1_000_000
_FIGURES = ("calls", "p50_ms", "p99_ms", "unsent")


def _texts(*names: str) -> dict[str, Schema]:
    return {name: TEXT | {"maxLength": wire.TEXT_LIMITS[name]} for name in names}


def _exactly(**fields: Schema) -> Schema:
    return record(**fields) | {"additionalProperties": False}


_VALUE = _exactly(**_texts("codec"), data=TEXT | {"format": "byte"}) | {
    "description": f"What `serde.dumps_typed` returns, of at most {MAX_VALUE_BYTES >> 20} MiB."
}
_CHECKPOINT = _exactly(
    **_texts("thread_id", "ns", "checkpoint_id"),
    parent_id=maybe(TEXT),
    body=_VALUE,
    metadata=_VALUE,
    values={"type": "object", "additionalProperties": _VALUE},
)
_WRITE = _exactly(
    **_texts("thread_id", "ns", "checkpoint_id", "task_id", "task_path", "channel"),
    idx=WHOLE,
    value=_VALUE,
    if_held=one_of(wire.IF_HELD),
)
_THREADS = many(TEXT) | {"maxItems": wire.MAX_THREADS}
_PARTS = {
    "source": TEXT,
    "checkpoints": many(_CHECKPOINT) | {"maxItems": wire.MAX_ROWS},
    "writes": many(_WRITE) | {"maxItems": wire.MAX_ROWS},
    "whole": _THREADS | {"description": "Threads with no more rows to come, which get a status."},
    "deleted": _THREADS,
    "report": maybe(_exactly(**{name: {"type": "number", "minimum": 0} for name in _FIGURES})),
}
_BODY = _exactly(**_PARTS) | {"required": ["source"]}
_RECEIVED = record(checkpoints=WHOLE, writes=WHOLE, held=many(record(write=WHOLE, value=_VALUE)))


class _LargeJsonBody(JsonBody):
    def parse(self, stream: IO[Any], media_type: Any = None, parser_context: Any = None) -> Any:
        data = read_limited(stream, parser_context, wire.MAX_REQUEST_BYTES)
        # Parsed, a body of nothing but small elements would take many times its size.
        if sum(map(data.count, (b",", b"[", b"{"))) > _MAX_ELEMENTS:
            raise RequestDataTooBig(f"The body has more than {_MAX_ELEMENTS:,} elements.")
        try:
            return json.loads(data, object_pairs_hook=unique_keys)
        except RecursionError:
            raise Invalid("The body is nested too deeply.") from None
        except ValueError as error:
            raise Invalid(f"The body is not valid JSON: {error}") from None


def _each(body: dict[str, Any], name: str, load: Callable[[Any], T]) -> list[T]:
    items, limit = body.get(name, []), _PARTS[name]["maxItems"]
    if not isinstance(items, list) or len(items) > limit:
        raise Invalid(f"{name} must be a list of at most {limit:,} items.", field=name)
    loaded: list[T] = []
    try:
        for item in items:
            loaded.append(load(item))
    except Invalid as error:
        raise Invalid(f"{name}[{len(loaded)}]: {error}", field=name) from None
    return loaded


def _report(found: Any) -> dict[str, float] | None:
    if found is None:
        return None
    shaped = isinstance(found, dict) and found.keys() == set(_FIGURES)
    if not shaped or not all(type(n) in (int, float) and 0 <= n < 2**63 for n in found.values()):
        raise Invalid(f"report must have the numbers {', '.join(_FIGURES)}.", field="report")
    return dict(found)


class Push(View):
    needs = Permission.PUSH
    parser_classes = [_LargeJsonBody]

    @extend_schema(
        request={"application/json": _BODY},
        responses={200: _RECEIVED, 400: ERROR, 409: ERROR, 413: ERROR, 503: ERROR},
    )
    def post(self, request: Request) -> Response:
        """Archive checkpoints from any saver, in a body of at most 128 MiB. A repeat is harmless.

        A checkpoint that is held already is kept. For a write, `if_held` decides: `compare`
        replaces it, unless it is encrypted. Then nothing is archived, and the reply's `held` has
        the stored values, so that the sender can choose `keep` or `replace` for each.
        """
        body = request.data
        if not isinstance(body, dict) or not isinstance(body.get("source"), str):
            raise Invalid("The body must be a JSON object that names a source.", field="source")
        if unknown := body.keys() - _PARTS.keys():
            known = ", ".join(_PARTS)
            raise Invalid(f"{min(unknown)[:100]!r} is not a key of this body. Known: {known}.")
        received = receive(
            actor=self.actor,
            source=body["source"],
            checkpoints=_each(body, "checkpoints", wire.load_checkpoint),
            writes=_each(body, "writes", wire.load_write),
            whole=_each(body, "whole", lambda name: wire.text(name, "thread_id")),
            deleted=_each(body, "deleted", lambda name: wire.text(name, "thread_id")),
            report=_report(body.get("report")),
        )
        held = [{"write": at, "value": wire.dump_value(v)} for at, v in received.held.items()]
        counts = {"checkpoints": received.checkpoints, "writes": received.writes}
        return Response(counts | {"held": held})
