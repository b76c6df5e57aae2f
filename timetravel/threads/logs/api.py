import gzip
import io
import zlib
from collections.abc import Iterable
from itertools import islice
from typing import IO, Any

from django.core.exceptions import RequestDataTooBig
from django.http import HttpResponse
from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.negotiation import DefaultContentNegotiation
from rest_framework.parsers import BaseParser
from rest_framework.request import Request
from rest_framework.response import Response

from timetravel.accounts.permissions import Permission
from timetravel.api import MAX_BODY_BYTES, JsonBody, View, read_limited
from timetravel.audit.events import Actor
from timetravel.errors import Invalid
from timetravel.shapes import (
    ERROR,
    MAP,
    PAGING,
    TEXT,
    TIME,
    WHOLE,
    many,
    maybe,
    one_of,
    page_of,
    record,
)

from . import otlp
from .actions import imports_for, undo_import
from .entries import LEVELS, MAX_REQUEST_LINES, LogEntry, level_name, parse_level
from .links import LineLink, lines_of, link_lines
from .readers import read_record
from .storage import StoreResult, store_lines
from .times import Clock
from .zones import ZoneCheck

_LINE = record(
    id=WHOLE,
    time=TIME,
    level=one_of(["UNKNOWN", "TRACE", *LEVELS]),
    message=TEXT,
    checkpoint_id=maybe(TEXT) | {"description": "If exact, where the logging task started."},
    ns=maybe(TEXT),
    link=one_of(["exact", "inferred"]),
    logger=maybe(TEXT),
    node=maybe(TEXT),
    task_id=maybe(TEXT),
    traceback=maybe(TEXT),
    fields=MAP,
)
_LINES = many(MAP) | {"maxItems": MAX_REQUEST_LINES}
_OPTIONS = ("source", "timezone")
_BATCH = record(lines=_LINES, **dict.fromkeys(_OPTIONS, TEXT)) | {
    "required": ["lines"],
    "additionalProperties": False,
}
_STORED = record(
    added=WHOLE, known=WHOLE, bad=WHOLE, bad_lines=many(record(line=WHOLE, reason=TEXT))
)
_IMPORT = record(
    id=WHOLE,
    file=TEXT,
    source=maybe(TEXT),
    timezone=maybe(TEXT),
    lines=WHOLE | {"description": "The lines that undoing it would delete."},
    imported_at=TIME,
    imported_by=TEXT,
    undone_at=maybe(TIME),
    undone_by=maybe(TEXT),
)
_REFUSALS = {400: ERROR, 413: ERROR, 503: ERROR}
_BINARY = TEXT | {"format": "binary"}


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


class _Lines(JsonBody):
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


def show_link(link: LineLink) -> dict[str, Any]:
    line, place = link.line, link.checkpoint
    return {
        "id": line.pk,
        "time": line.time,
        "level": level_name(line.level),
        "message": line.message,
        "checkpoint_id": place.checkpoint_id if place else None,
        "ns": place.ns if place else None,
        "link": "exact" if link.exact else "inferred",
        **{
            name: getattr(line, name) or None for name in ("logger", "node", "task_id", "traceback")
        },
        "fields": line.fields,
    }


class LevelFilter(serializers.Serializer[Any]):
    level = serializers.CharField(required=False, help_text="This level and those above it.")


class ThreadLogs(View):
    @extend_schema(parameters=[LevelFilter, *PAGING], responses={200: page_of(_LINE)})
    def get(self, request: Request, id: int) -> Response:
        """The thread's log lines, oldest first, each linked to a checkpoint."""
        level = parse_level(self.read(LevelFilter, request.query_params).get("level", ""))
        thread = self.thread(id)
        reply = self.page(
            lines_of(thread).filter(level__gte=level), lambda line: line, "time", "id"
        )
        reply.data["results"] = list(map(show_link, link_lines(thread, reply.data["results"])))
        return reply


class Logs(View):
    needs = Permission.PUSH
    parser_classes = [_Lines]

    @extend_schema(
        request={"application/json": {"oneOf": [_BATCH, _LINES]}},
        responses={200: _STORED, **_REFUSALS},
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
        bad_lines = [{"line": bad.number, "reason": bad.reason} for bad in stored.bad_lines]
        counts = {"added": stored.added, "known": stored.known, "bad": stored.bad}
        return Response(counts | {"bad_lines": bad_lines})


class OtlpLogs(View):
    needs = Permission.PUSH
    parser_classes = [_OtlpProtobuf, _OtlpJson]
    content_negotiation_class = _AnyAccept

    @extend_schema(
        request={otlp.PROTOBUF: _BINARY, otlp.JSON: MAP},
        responses={(200, otlp.PROTOBUF): _BINARY, (200, otlp.JSON): MAP, **_REFUSALS},
    )
    def post(self, request: Request) -> HttpResponse:
        """Receive an OTLP/HTTP log export, as protobuf or JSON, gzipped or not."""
        stored = _store(self.actor, request.data)
        kind = otlp.PROTOBUF if request.content_type.startswith(otlp.PROTOBUF) else otlp.JSON
        return HttpResponse(otlp.write_reply(stored, kind), content_type=kind)


def _show_import(imported: Any) -> dict[str, Any]:
    return {
        "id": imported.pk,
        "file": imported.filename,
        "source": imported.source_name or None,
        "timezone": imported.timezone or None,
        "lines": imported.line_count,
        "imported_at": imported.imported_at,
        "imported_by": imported.actor_name,
        "undone_at": imported.undone_at,
        "undone_by": imported.undone_by or None,
    }


class Imports(View):
    needs = Permission.PUSH

    @extend_schema(parameters=PAGING, responses={200: page_of(_IMPORT)})
    def get(self, request: Request) -> Response:
        """The log files that were imported, newest first."""
        return self.page(imports_for(self.actor), _show_import, "-id")


class ImportUndoing(View):
    needs = Permission.PUSH

    @extend_schema(request=None, responses={200: record(deleted=WHOLE), 409: ERROR})
    def post(self, request: Request, id: int) -> Response:
        """Delete the lines that an import added or corrected. The file can be imported again."""
        return Response({"deleted": undo_import(actor=self.actor, key=id)})
