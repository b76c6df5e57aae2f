"""The API's routes for log lines: reading a thread's, sending some, and undoing an import."""

import gzip
import io
import zlib
from collections.abc import Iterable
from itertools import islice
from typing import IO, Any

from django.core.exceptions import RequestDataTooBig
from django.db.models import QuerySet
from django.http import HttpResponse
from drf_spectacular.types import OpenApiTypes
from drf_spectacular.utils import PolymorphicProxySerializer, extend_schema
from rest_framework.mixins import ListModelMixin
from rest_framework.negotiation import DefaultContentNegotiation
from rest_framework.parsers import BaseParser
from rest_framework.request import Request
from rest_framework.response import Response

from timetravel.accounts.permissions import Permission
from timetravel.api import MAX_BODY_BYTES, JsonBody, View, ViewSet, read_limited
from timetravel.audit.events import Actor
from timetravel.errors import Invalid
from timetravel.models import LogImport, LogLine
from timetravel.serializers import ErrorSerializer
from timetravel.threads.filters import LogLineFilter

from . import otlp, serializers
from .actions import imports_for, undo_import
from .entries import MAX_REQUEST_LINES, LogEntry
from .links import lines_of, link_lines
from .readers import read_record
from .storage import StoreResult, store_lines
from .times import Clock
from .zones import ZoneCheck

_OPTIONS = ("source", "timezone")
_REFUSALS = dict.fromkeys((400, 413, 503), ErrorSerializer)
_OTLP_BODIES = {otlp.PROTOBUF: OpenApiTypes.BINARY, otlp.JSON: OpenApiTypes.OBJECT}
_BATCH_OR_LINES = PolymorphicProxySerializer(
    "LogBatchOrLines",
    [serializers.LogBatchSerializer, serializers.SentLineSerializer(many=True)],
    resource_type_field_name=None,
    many=False,
)


def _unpacked(stream: IO[bytes], context: Any) -> bytes:
    data = read_limited(stream, context, MAX_BODY_BYTES)
    encoding = context["request"].headers.get("Content-Encoding", "identity").lower()
    if encoding == "identity":
        return data
    if encoding != "gzip":
        raise Invalid("Content-Encoding must be gzip, or absent.")
    try:
        return read_limited(gzip.open(io.BytesIO(data)), None, MAX_BODY_BYTES)  # type: ignore[arg-type]
    except (EOFError, OSError, zlib.error):
        raise Invalid("The body is not valid gzip.") from None


class _GzipJsonBody(JsonBody):
    def parse(self, stream: IO[Any], media_type: Any = None, parser_context: Any = None) -> Any:
        return super().parse(io.BytesIO(_unpacked(stream, parser_context)))


class _OtlpProtobuf(BaseParser):
    media_type = otlp.PROTOBUF

    def parse(self, stream: IO[Any], media_type: Any = None, parser_context: Any = None) -> Any:
        return _few(otlp.read_export(_unpacked(stream, parser_context), self.media_type))


class _OtlpJson(_OtlpProtobuf):
    media_type = otlp.JSON


class _AnyAccept(DefaultContentNegotiation):
    """OTLP answers in the request's own format, whatever `Accept` says."""

    def select_renderer(self, request: Request, renderers: Any, format_suffix: Any = None) -> Any:
        return renderers[0], renderers[0].media_type


def _few(records: Iterable[Any]) -> list[Any]:
    if len(found := list(islice(records, MAX_REQUEST_LINES + 1))) > MAX_REQUEST_LINES:
        raise RequestDataTooBig(f"The body has more than {MAX_REQUEST_LINES:,} lines.")
    return found


def _store(
    actor: Actor, records: Iterable[Any], source: str = "", timezone: str = ""
) -> StoreResult:
    clock = Clock(timezone)
    entries = [read_record(found, clock, number) for number, found in enumerate(records, 1)]
    if not clock.has_zone:
        zones = ZoneCheck(actor, source)
        for entry in entries:
            if isinstance(entry, LogEntry):
                zones.note(entry)
        zones.refuse_if_missed()
    return store_lines(actor=actor, entries=entries, source_name=source, corrects=clock.has_zone)


class LogLineViewSet(ViewSet):
    queryset = LogLine.objects.none()
    serializer_class = serializers.LogLineSerializer
    filterset_class = LogLineFilter
    ordering = ["time", "id"]

    def list(self, request: Request, id: int) -> Response:
        """The thread's log lines, oldest first, each linked to a checkpoint."""
        thread = self.thread(id)
        lines = self.paginate_queryset(self.filter_queryset(lines_of(thread))) or []
        links = link_lines(thread, lines)
        return self.get_paginated_response(self.get_serializer(links, many=True).data)


class LogsView(View):
    needs = Permission.PUSH
    parser_classes = [_GzipJsonBody]

    @extend_schema(
        request=_BATCH_OR_LINES,
        responses={200: serializers.StoredLinesSerializer, **_REFUSALS},
    )
    def post(self, request: Request) -> Response:
        """Store log lines, spelt as in a JSON Lines file. A repeat adds nothing.

        Bad lines are reported by their place, from 1, and the rest are kept. If every line is bad,
        the reply is 400. So it is if `timezone` is not given, and times without a zone miss their
        threads by a zone's offset.
        """
        body: Any = request.data
        options = {"lines": body} if isinstance(body, list) else body
        if not isinstance(options, dict) or not isinstance(options.get("lines"), list):
            raise Invalid('The body must be a list of lines, or {"lines": [...]}.', field="lines")
        lines = options.pop("lines")
        for name, value in options.items():
            if name not in _OPTIONS or not isinstance(value, str) or len(value) > 100:
                raise Invalid("Besides lines, the body may have the texts source and timezone.")
        stored = _store(self.actor, _few(lines), **options)
        if lines and stored.bad == len(lines):
            raise Invalid(f"No line can be read. Line 1: {stored.bad_lines[0].reason}.")
        return Response(serializers.StoredLinesSerializer(stored).data)


class OtlpLogsView(View):
    needs = Permission.PUSH
    parser_classes = [_OtlpProtobuf, _OtlpJson]
    content_negotiation_class = _AnyAccept

    @extend_schema(
        request=_OTLP_BODIES,
        responses={(200, kind): body for kind, body in _OTLP_BODIES.items()} | _REFUSALS,
    )
    def post(self, request: Request) -> HttpResponse:
        """Receive an OTLP/HTTP log export, as protobuf or JSON, gzipped or not."""
        stored = _store(self.actor, request.data)
        kind = otlp.PROTOBUF if request.content_type.startswith(otlp.PROTOBUF) else otlp.JSON
        return HttpResponse(otlp.write_reply(stored, kind), content_type=kind)


class LogImportViewSet(ListModelMixin, ViewSet):
    """The log files that were imported, newest first."""

    needs = Permission.PUSH
    queryset = LogImport.objects.none()
    serializer_class = serializers.LogImportSerializer
    ordering = ["-id"]

    def get_queryset(self) -> QuerySet[LogImport]:
        return imports_for(self.actor)

    @extend_schema(
        request=None, responses={200: serializers.UndoneImportSerializer, 409: ErrorSerializer}
    )
    def undo(self, request: Request, id: int) -> Response:
        """Delete the lines that an import added or corrected. The file can be imported again."""
        deleted = undo_import(actor=self.actor, key=id)
        return Response(serializers.UndoneImportSerializer({"deleted": deleted}).data)
