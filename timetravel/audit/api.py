"""The API for the audit trail, seals, bundles, retention, legal holds and erasure."""

from typing import Any

from django.db.models import QuerySet
from django.http import FileResponse, StreamingHttpResponse
from drf_spectacular.types import OpenApiTypes
from drf_spectacular.utils import extend_schema
from rest_framework.mixins import ListModelMixin
from rest_framework.request import Request

from timetravel import conf
from timetravel.accounts.permissions import Permission, require, visible
from timetravel.api import View, ViewSet, replies
from timetravel.errors import Conflict, Invalid
from timetravel.models import AuditEntry, Hold, Source, Thread
from timetravel.serializers import ReasonSerializer

from . import serializers
from .bundles.actions import bundle_file, bundle_file_name
from .export import FORMATS, Export
from .filters import TrailFilter
from .retention import compaction, holds, rounds
from .retention.erasure import Erased, erase, foreseen, waiting_deletions
from .retention.targets import BusinessKey, Target, target_of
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

    @replies(serializers.SignedHeadSerializer)
    def get(self, request: Request) -> object:
        """A signed head. Keep it elsewhere, and give it to `timetravel audit verify --head`."""
        return signed_head()


class SealViewSet(ViewSet):
    needs = Permission.AUDIT

    @replies(serializers.SealReportSerializer)
    def retrieve(self, request: Request, id: int) -> object:
        """Check the thread's rows, in the archive and in its store, against their seals."""
        return check_thread(self.thread(id))

    @replies(serializers.AcknowledgedSerializer, 201, body=serializers.AcknowledgementSerializer)
    def acknowledge(self, request: Request, id: int) -> object:
        """Record what explains these findings. Verifying then passes over exactly those."""
        thread, body = self.thread(id), self.body
        found = chosen_problems(check_thread(thread), body["findings"])
        (entry,) = acknowledge(actor=self.actor, findings=found, reason=body["reason"])
        return {"entry": entry}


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


class RetentionViewSet(ViewSet):
    needs = Permission.ADMINISTER

    def initial(self, request: Request, *args: Any, **kwargs: Any) -> None:
        super().initial(request, *args, **kwargs)
        require(self.actor, Permission.ADMINISTER)  # on all sources

    @replies(serializers.RetentionSerializer)
    def retrieve(self, request: Request) -> object:
        """The settings, the archive's size, and what the last round did."""
        settings = conf.current().retention
        return {
            "on": settings.on,
            "settings": settings.model_dump(),
            "archive_bytes": compaction.archive_size(),
            "compaction_due": compaction.is_due(),
            "last_round": rounds.last_round(),
            "waiting_deletions": waiting_deletions(self.actor),
        }

    @replies(serializers.RoundSerializer, body=serializers.RoundOptionsSerializer)
    def run_round(self, request: Request) -> object:
        """Apply retention to at most `limit` threads. `more` says that others are due too."""
        return rounds.apply_retention(actor=self.actor, **self.body)

    @replies(
        serializers.CompactionSerializer, body=serializers.CompactionOptionsSerializer, errors=[409]
    )
    def compact(self, request: Request) -> object:
        """Free the space of what was removed."""
        result = compaction.compact_now(actor=self.actor, **self.body)
        return {"result": result.name.lower(), "archive_bytes": compaction.archive_size()}


class HoldViewSet(ListModelMixin, ViewSet):
    """The legal holds, newest first."""

    needs = Permission.HOLD
    queryset = Hold.objects.none()
    serializer_class = serializers.HoldSerializer
    ordering = ["-id"]

    def get_queryset(self) -> QuerySet[Hold]:
        return holds.holds_of(self.actor)

    @replies(serializers.HoldSerializer, 201, body=ReasonSerializer)
    def create(self, request: Request, id: int) -> object:
        """Place a legal hold. The same reason again returns the same hold."""
        return holds.place_hold(actor=self.actor, thread=self.thread(id), **self.body)

    @replies(None, 204, body=ReasonSerializer, errors=[409])
    def lift(self, request: Request, id: int) -> None:
        """Lift a legal hold."""
        holds.lift_hold(actor=self.actor, hold=self.get_object(), **self.body)


class ErasureViewSet(ViewSet):
    needs = Permission.ADMINISTER

    @replies(serializers.ErasureSerializer, body=serializers.ErasureOptionsSerializer, errors=[409])
    def of_thread(self, request: Request, id: int) -> object:
        """Erase a thread, and its copies in other sources. This cannot be undone."""
        thread, body = self.thread(id), self.body
        erased = self._erase(target_of(self.actor, Thread.objects.filter(pk=thread.pk)), body)
        if erased.refused and not (erased.threads or erased.dry_run):
            raise Conflict(erased.refused[0].reason)
        return erased

    @replies(serializers.ErasureSerializer, body=serializers.KeyErasureOptionsSerializer)
    def of_key(self, request: Request) -> object:
        """Erase all threads and log lines of a business key. Check `refused` in the reply."""
        key, source = BusinessKey.parse(self.body["key"]), None
        if name := self.body.get("source_name"):
            sources = visible(self.actor, Source.objects.all(), "pk", Permission.ADMINISTER)
            if (source := next((each for each in sources if each.name == name), None)) is None:
                raise Invalid(f"No source is named {name!r}.", field="source_name")
        return self._erase(target_of(self.actor, key, source), self.body)

    def _erase(self, target: Target, body: dict[str, Any]) -> Erased:
        target, in_store = target.as_previewed(body["preview"]), body["in_store"]
        if body["dry_run"]:
            return foreseen(target, in_store=in_store)
        return erase(actor=self.actor, target=target, reason=body["reason"], in_store=in_store)
