from typing import Any

from django.http import StreamingHttpResponse
from drf_spectacular.types import OpenApiTypes
from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from timetravel.access.permissions import Permission
from timetravel.audit.events import Event
from timetravel.audit.heads import signed_head
from timetravel.evidence.exporting import FORMATS, Export
from timetravel.evidence.trail import Filters, Reader, entries_for
from timetravel.models import AuditEntry

from . import shapes
from .base import Strict, View
from .threads import exact

_HEAD = shapes.record(
    head=shapes.WHOLE, hash=shapes.TEXT, at=shapes.TIME, key=shapes.TEXT, signature=shapes.TEXT
)
_TIME = "A date or a time in ISO 8601."


class AuditFilter(serializers.Serializer[Any]):
    event = serializers.ChoiceField(Event.values, required=False)
    thread_id = exact()
    thread = serializers.IntegerField(required=False, help_text="Also finds an erased thread's.")
    person = serializers.CharField(required=False, help_text="A user's or a token's name.")
    since = serializers.CharField(required=False, help_text=_TIME)
    until = serializers.CharField(required=False, help_text=f"{_TIME} It is included.")


class AuditExportBody(Strict, AuditFilter):
    format = serializers.ChoiceField(list(FORMATS), default="jsonl")
    reveal = serializers.CharField(required=False, help_text="The reason to mask nothing.")


class Audit(View):
    needs = Permission.AUDIT

    @extend_schema(
        parameters=[AuditFilter, *shapes.PAGING], responses={200: shapes.page_of(shapes.ENTRY)}
    )
    def get(self, request: Request) -> Response:
        """The audit trail, newest first. `details` is masked, and null once it is erased."""
        filters, reader = Filters.read(self.read(AuditFilter, request.query_params)), Reader()

        def show(entry: AuditEntry) -> dict[str, Any]:
            names = ("seq", "at", "event", "actor", "previous", "hash")
            shown = {name: getattr(entry, name) for name in names}
            shown |= {name: getattr(entry, f"{name}_key") for name in ("thread", "review", "run")}
            return shown | {"details": reader.details(entry)}

        return self.page(entries_for(self.actor, filters), show, "-seq")


class AuditExport(View):
    needs = Permission.AUDIT

    @extend_schema(
        request=AuditExportBody,
        responses={(200, kind.partition(";")[0]): OpenApiTypes.BINARY for kind in FORMATS.values()},
    )
    def post(self, request: Request) -> StreamingHttpResponse:
        """The trail, or the entries that match, as signed JSON Lines or as CSV. It is recorded."""
        body = self.read(AuditExportBody, request.data)
        form, reveal = body["format"], body.get("reveal")
        made = Export(actor=self.actor, filters=Filters.read(body), form=form, reveal=reveal)
        return StreamingHttpResponse(made, content_type=FORMATS[form])


class AuditHead(View):
    needs = Permission.AUDIT

    @extend_schema(responses={200: _HEAD})
    def get(self, request: Request) -> Response:
        """A signed head. Keep it elsewhere, and give it to `timetravel audit verify --head`."""
        return Response(signed_head())
