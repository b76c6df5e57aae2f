from typing import Any

from django.http import FileResponse, StreamingHttpResponse
from drf_spectacular.types import OpenApiTypes
from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from timetravel import shapes
from timetravel.accounts.permissions import Permission, require
from timetravel.api import View
from timetravel.audit.bundles.export import bundle_file, file_name
from timetravel.audit.seals.actions import acknowledge, chosen_problems
from timetravel.audit.seals.verification import check_thread
from timetravel.models import AuditEntry
from timetravel.serializers import BodySerializer
from timetravel.threads.api import exact

from .events import Event
from .export import FORMATS, Export
from .signatures import signed_head
from .trail import Filters, TrailReader, entries_for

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


class AuditExportBody(BodySerializer, AuditFilter):
    format = serializers.ChoiceField(list(FORMATS), default="jsonl")
    reveal = serializers.CharField(required=False, help_text="The reason to mask nothing.")


class Audit(View):
    needs = Permission.AUDIT

    @extend_schema(
        parameters=[AuditFilter, *shapes.PAGING], responses={200: shapes.page_of(shapes.ENTRY)}
    )
    def get(self, request: Request) -> Response:
        """The audit trail, newest first. `details` is masked, and null once it is erased."""
        filters, reader = Filters.read(self.read(AuditFilter, request.query_params)), TrailReader()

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


_COUNTS = ("intact", "unsealed", "revised", "deleted")
_LISTS = ("findings", "left_store", "acknowledged")
_FINDING = shapes.record(
    id=shapes.TEXT,
    entry=shapes.WHOLE,
    text=shapes.TEXT,
    in_archive=shapes.FLAG,
    acknowledged_in=shapes.maybe(shapes.WHOLE),
)
_SEALS = shapes.record(
    **dict.fromkeys(_COUNTS, shapes.WHOLE),
    **dict.fromkeys(_LISTS, shapes.many(_FINDING)),
    unchecked=shapes.many(shapes.TEXT),
)


class BundleBody(BodySerializer):
    reveal = serializers.CharField(required=False, help_text="The reason to hold the stored bytes.")


class AcknowledgementBody(BodySerializer):
    findings = serializers.ListField(child=serializers.CharField(), help_text="Their IDs.")
    reason = serializers.CharField()


class Seals(View):
    needs = Permission.AUDIT

    @extend_schema(responses={200: _SEALS})
    def get(self, request: Request, id: int) -> Response:
        """Check the thread's rows, in the archive and in its store, against their seals."""
        thread = self.thread(id)
        require(self.actor, Permission.AUDIT, thread.source)
        report = check_thread(thread)
        reply: dict[str, Any] = {name: getattr(report, name) for name in (*_COUNTS, "unchecked")}
        lists = {name: [found.as_json() for found in getattr(report, name)] for name in _LISTS}
        return Response(reply | lists)


class Acknowledgements(View):
    needs = Permission.AUDIT

    @extend_schema(request=AcknowledgementBody, responses={201: shapes.record(entry=shapes.WHOLE)})
    def post(self, request: Request, id: int) -> Response:
        """Record what explains these findings. Verifying then passes over exactly those."""
        thread = self.thread(id)
        require(self.actor, Permission.AUDIT, thread.source)
        body = self.read(AcknowledgementBody, request.data)
        found = chosen_problems(check_thread(thread), body["findings"])
        (entry,) = acknowledge(actor=self.actor, findings=found, reason=body["reason"])
        return Response({"entry": entry}, status=201)


class Bundle(View):
    needs = Permission.AUDIT

    @extend_schema(request=BundleBody, responses={(200, "application/zip"): OpenApiTypes.BINARY})
    def post(self, request: Request, id: int) -> FileResponse:
        """The thread's evidence bundle. It is recorded."""
        thread = self.thread(id)
        file = bundle_file(actor=self.actor, thread=thread, **self.read(BundleBody, request.data))
        return FileResponse(file, as_attachment=True, filename=file_name(thread))
