"""The API for suites: their cases, their runs, and the files that they export to."""

from django.db.models import QuerySet
from django.http import HttpResponse
from drf_spectacular.utils import extend_schema, extend_schema_view
from rest_framework.mixins import ListModelMixin, RetrieveModelMixin
from rest_framework.request import Request
from rest_framework.response import Response

from timetravel.accounts.masking import masks_for
from timetravel.accounts.permissions import Permission
from timetravel.api import ViewSet
from timetravel.archive.queries import listed_sources
from timetravel.errors import Invalid
from timetravel.models import Case, CaseResult, Suite, SuiteRun
from timetravel.serializers import REFUSALS, ErrorSerializer
from timetravel.threads.filters import ThreadFilter

from . import actions, queries, serializers
from .files import export_suite
from .reports import junit
from .runs import cancel_run, start_run


@extend_schema_view(list=extend_schema(operation_id="suites_list"))
class SuiteViewSet(ListModelMixin, ViewSet):
    """Suites, by name."""

    needs = Permission.EXPERIMENT
    queryset = Suite.objects.none()
    serializer_class = serializers.SuiteSerializer
    ordering = ["name"]

    def get_queryset(self) -> QuerySet[Suite]:
        return queries.suites_for(self.actor)

    @extend_schema(
        request=serializers.BuildSuiteSerializer,
        responses={201: serializers.BuiltSuiteSerializer, **REFUSALS},
    )
    def create(self, request: Request) -> Response:
        """Make a case of each thread that a search finds."""
        body = self.read(serializers.BuildSuiteSerializer, request.data)
        search = ThreadFilter.from_body(body.pop("search"), self.actor)
        named = search.form.cleaned_data["source"]
        sources = [source for source in listed_sources(self.actor) if named in ("", source.name)]
        if len(sources) != 1:
            raise Invalid("A suite is of one source: name it as search.source.", field="search")
        built = actions.build_suite(actor=self.actor, source=sources[0], threads=search.qs, **body)
        return Response(serializers.BuiltSuiteSerializer(built).data, 201)

    @extend_schema(responses=serializers.SuiteDetailSerializer)
    def retrieve(self, request: Request, id: int) -> Response:
        """A suite, with its cases and its latest runs."""
        return Response(serializers.SuiteDetailSerializer(self.get_object()).data)

    def destroy(self, request: Request, id: int) -> Response:
        """Delete a suite, with its cases and reports."""
        actions.delete_suite(actor=self.actor, suite=self.get_object())
        return Response(status=204)

    @extend_schema(
        request=serializers.SuiteExportSerializer, responses={200: dict, 400: ErrorSerializer}
    )
    def export(self, request: Request, id: int) -> HttpResponse:
        """The file that `timetravel suite run FILE.json` runs without the archive."""
        suite, body = self.get_object(), self.read(serializers.SuiteExportSerializer, request.data)
        return HttpResponse(export_suite(actor=self.actor, suite=suite, **body), "application/json")

    @extend_schema(request=None, responses={202: serializers.SuiteRunSerializer, **REFUSALS})
    def run(self, request: Request, id: int) -> Response:
        """Queue a run against today's code."""
        run = start_run(actor=self.actor, suite=self.get_object())
        return Response(serializers.SuiteRunSerializer(run).data, 202)


class CaseViewSet(RetrieveModelMixin, ViewSet):
    """A case."""

    needs = Permission.EXPERIMENT
    queryset = Case.objects.none()
    serializer_class = serializers.CaseSerializer

    def get_queryset(self) -> QuerySet[Case]:
        return queries.cases_for(self.actor)

    @extend_schema(
        request=serializers.NewCaseSerializer,
        responses={201: serializers.CaseSerializer, **REFUSALS},
    )
    def create(self, request: Request, id: int) -> Response:
        """Save a checkpoint as a case."""
        thread, body = self.thread(id), self.read(serializers.NewCaseSerializer, request.data)
        case = actions.save_case(actor=self.actor, thread=thread, **body)
        return Response(serializers.CaseSerializer(case).data, 201)

    @extend_schema(
        request=serializers.CaseChangeSerializer,
        responses={200: serializers.CaseSerializer, **REFUSALS},
    )
    def partial_update(self, request: Request, id: int) -> Response:
        """Change a case. A list that is given replaces the old one."""
        case, body = self.get_object(), self.read(serializers.CaseChangeSerializer, request.data)
        changed = actions.change_case(actor=self.actor, case=case, **body)
        return Response(serializers.CaseSerializer(changed).data)

    def destroy(self, request: Request, id: int) -> Response:
        """Delete a case, and its results."""
        actions.delete_case(actor=self.actor, case=self.get_object())
        return Response(status=204)

    def restore_baseline(self, request: Request, id: int) -> Response:
        """Forget an accepted result, and compare with what the thread recorded again."""
        actions.restore_baseline(actor=self.actor, case=self.get_object())
        return Response(status=204)


class SuiteRunViewSet(RetrieveModelMixin, ViewSet):
    """A run, with how each case went."""

    needs = Permission.EXPERIMENT
    queryset = SuiteRun.objects.none()
    serializer_class = serializers.SuiteRunDetailSerializer

    def get_queryset(self) -> QuerySet[SuiteRun]:
        return queries.runs_for(self.actor)

    @extend_schema(responses={(200, "application/xml"): str, 409: ErrorSerializer})
    def junit(self, request: Request, id: int) -> HttpResponse:
        """A run that has ended, as JUnit XML."""
        run = self.get_object()
        data = junit(run.suite.name, queries.reports_of(run), masks_for(run.suite.source))
        return HttpResponse(data, "application/xml")

    @extend_schema(request=None, responses={204: None, 409: ErrorSerializer})
    def cancel(self, request: Request, id: int) -> Response:
        """Stop a run. The case in hand is killed."""
        cancel_run(actor=self.actor, run=self.get_object())
        return Response(status=204)


class CaseResultViewSet(ViewSet):
    needs = Permission.EXPERIMENT
    queryset = CaseResult.objects.none()
    serializer_class = serializers.CaseReportSerializer

    def get_queryset(self) -> QuerySet[CaseResult]:
        return queries.results_for(self.actor)

    def retrieve(self, request: Request, id: int) -> Response:
        """One case's drift report."""
        result = self.get_object()
        masks = masks_for(self.thread(result.case.thread_id).source)
        return Response(serializers.CaseReportSerializer(result, context={"masks": masks}).data)

    @extend_schema(request=None, responses={204: None, 409: ErrorSerializer})
    def accept(self, request: Request, id: int) -> Response:
        """Make this result what its case is compared with from now on."""
        actions.accept_result(actor=self.actor, result=self.get_object())
        return Response(status=204)
