from typing import Any

from django.http import FileResponse
from django.urls import path
from drf_spectacular.types import OpenApiTypes
from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from timetravel.access.permissions import Permission, require
from timetravel.evidence.acknowledging import acknowledge, chosen
from timetravel.evidence.bundles.making import bundle_file, file_name
from timetravel.evidence.checking import check_thread

from . import audit, shapes
from .base import Strict, View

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


class BundleBody(Strict):
    reveal = serializers.CharField(required=False, help_text="The reason to hold the stored bytes.")


class AcknowledgementBody(Strict):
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
        found = chosen(check_thread(thread), body["findings"])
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


urlpatterns = [
    path("audit/export/", audit.AuditExport.as_view()),
    path("audit/head/", audit.AuditHead.as_view()),
    path("threads/<int:id>/seals/", Seals.as_view()),
    path("threads/<int:id>/acknowledgements/", Acknowledgements.as_view()),
    path("threads/<int:id>/bundle/", Bundle.as_view()),
]
