"""The API for the audit trail, seals and bundles."""

from typing import Any

from django.db.models import QuerySet
from django.http import FileResponse, StreamingHttpResponse
from drf_spectacular.types import OpenApiTypes
from drf_spectacular.utils import extend_schema
from rest_framework.mixins import ListModelMixin
from rest_framework.request import Request
from rest_framework.response import Response

from timetravel.accounts.permissions import Permission
from timetravel.api import View, ViewSet
from timetravel.models import AuditEntry

from . import serializers
from .bundles.export import bundle_file, bundle_file_name
from .export import FORMATS, Export
from .filters import TrailFilter
from .seals.actions import acknowledge, chosen_problems
from .seals.verification import check_thread
from .signatures import signed_head
from .trail import entries_for


class AuditEntryViewSet(ListModelMixin, ViewSet):
    """The audit trail, newest first. `details` is masked, and null once it is erased."""

    needs = Permission.AUDIT
    queryset = AuditEntry.objects.none()
    serializer_class = serializers.AuditEntrySerializer
    filterset_class = TrailFilter
    ordering = ["-seq"]

    def get_queryset(self) -> QuerySet[AuditEntry]:
        return entries_for(self.actor)

    def filter_queryset(self, queryset: Any) -> Any:
        """Filter as an export does, with the same refusals."""
        return TrailFilter(self.request.query_params, queryset).selection().entries


class AuditExportView(View):
    needs = Permission.AUDIT

    @extend_schema(
        request=serializers.AuditExportSerializer,
        responses={(200, kind.partition(";")[0]): OpenApiTypes.BINARY for kind in FORMATS.values()},
    )
    def post(self, request: Request) -> StreamingHttpResponse:
        """The trail, or the entries that match, as signed JSON Lines or as CSV. It is recorded."""
        body = self.read(serializers.AuditExportSerializer, request.data)
        form, selection = body["format"], TrailFilter(body, entries_for(self.actor)).selection()
        made = Export(actor=self.actor, selection=selection, form=form, reveal=body.get("reveal"))
        return StreamingHttpResponse(made, content_type=FORMATS[form])


class AuditHeadView(View):
    needs = Permission.AUDIT

    @extend_schema(responses=serializers.SignedHeadSerializer)
    def get(self, request: Request) -> Response:
        """A signed head. Keep it elsewhere, and give it to `timetravel audit verify --head`."""
        return Response(serializers.SignedHeadSerializer(signed_head()).data)


class SealViewSet(ViewSet):
    needs = Permission.AUDIT

    @extend_schema(responses=serializers.SealReportSerializer)
    def retrieve(self, request: Request, id: int) -> Response:
        """Check the thread's rows, in the archive and in its store, against their seals."""
        return Response(serializers.SealReportSerializer(check_thread(self.thread(id))).data)

    @extend_schema(
        request=serializers.AcknowledgementSerializer,
        responses={201: serializers.AcknowledgedSerializer},
    )
    def acknowledge(self, request: Request, id: int) -> Response:
        """Record what explains these findings. Verifying then passes over exactly those."""
        thread = self.thread(id)
        body = self.read(serializers.AcknowledgementSerializer, request.data)
        found = chosen_problems(check_thread(thread), body["findings"])
        (entry,) = acknowledge(actor=self.actor, findings=found, reason=body["reason"])
        return Response(serializers.AcknowledgedSerializer({"entry": entry}).data, 201)


class BundleView(View):
    needs = Permission.AUDIT

    @extend_schema(
        request=serializers.BundleOptionsSerializer,
        responses={(200, "application/zip"): OpenApiTypes.BINARY},
    )
    def post(self, request: Request, id: int) -> FileResponse:
        """The thread's evidence bundle. It is recorded."""
        thread, body = self.thread(id), self.read(serializers.BundleOptionsSerializer, request.data)
        file = bundle_file(actor=self.actor, thread=thread, **body)
        return FileResponse(file, as_attachment=True, filename=bundle_file_name(thread))
