"""The API for experiments, comparisons and regression suites."""

from django.db.models import QuerySet
from django.http import HttpResponse
from drf_spectacular.utils import extend_schema, extend_schema_view
from rest_framework.mixins import ListModelMixin, RetrieveModelMixin
from rest_framework.request import Request
from rest_framework.response import Response

from timetravel.accounts.masking import masks_for
from timetravel.accounts.permissions import Permission
from timetravel.api import IDEMPOTENCY_KEY, View, ViewSet, replies, starts_run
from timetravel.archive.queries import listed_sources
from timetravel.errors import Invalid
from timetravel.models import Case, CaseResult, Experiment, Suite, SuiteRun
from timetravel.serializers import ErrorSerializer
from timetravel.threads.filters import ThreadFilter

from . import serializers
from .actions import continue_experiment, delete_experiment, request_preview, start_variants
from .comparison import Comparison, choose_branches
from .filters import ExperimentFilter
from .queries import experiments_for, questions_of, real_thread_of
from .suites import actions, queries
from .suites.files import export_suite
from .suites.reports import junit
from .suites.runs import cancel_run, start_run


@extend_schema_view(list=extend_schema(operation_id="experiments_list"))
class ExperimentViewSet(ListModelMixin, ViewSet):
    """Experiments, newest first."""

    queryset = Experiment.objects.none()
    serializer_class = serializers.ExperimentSerializer
    filterset_class = ExperimentFilter
    ordering = ["-id"]

    def get_queryset(self) -> QuerySet[Experiment]:
        return experiments_for(self.actor)

    @replies(serializers.ExperimentDetailSerializer)
    def retrieve(self, request: Request, id: int) -> object:
        """An experiment, with the questions and the held calls that it waits on."""
        return self.get_object()

    @replies(None, 204, errors=[409])
    def destroy(self, request: Request, id: int) -> None:
        """Delete an experiment, and those that were forked from it."""
        delete_experiment(actor=self.actor, experiment=self.get_object())


class ForkViewSet(ViewSet):
    needs = Permission.EXPERIMENT

    @replies(
        serializers.StartedExperimentsSerializer,
        202,
        body=serializers.NewForkSerializer,
        errors=[409],
        parameters=[IDEMPOTENCY_KEY],
    )
    def create(self, request: Request, id: int) -> object:
        """Replay or fork a checkpoint in a new thread. The thread itself is left as it is."""
        thread, body = self.thread(id), self.body
        kind = serializers.VariantSerializer
        variants = [kind.variant(body | self.read(kind, one)) for one in body.get("variants", [{}])]
        return start_variants(
            actor=self.actor,
            thread=thread,
            variants=variants,
            reason=body.get("reason") or "",
            checkpoint_id=body["checkpoint_id"],
            **{key: body[key] for key in ("ns", "timeout", "step_limit") if key in body},
            repeat=body["repeat"],
            idempotency_key=self.idempotency_key,
        )

    @starts_run(body=serializers.ForkPreviewSerializer, errors=[])
    def preview(self, request: Request, id: int) -> object:
        """Try a fork without running a node. The run's `result` has `changes` and `next`."""
        thread, body = self.thread(id), self.body
        variant = serializers.VariantSerializer.variant(body)
        place = {"checkpoint_id": body["checkpoint_id"], "ns": body.get("ns")}
        run = request_preview(actor=self.actor, thread=thread, variant=variant, **place)
        return {"run": run}


class ContinueExperimentView(View):
    needs = Permission.EXPERIMENT

    @starts_run(body=serializers.ContinueExperimentSerializer)
    def post(self, request: Request, id: int) -> object:
        """Answer an experiment's questions, settle its held calls, or let it run on."""
        experiment, body = experiments_for(self.actor).get(pk=id), self.body
        if "answer" in body:
            if body.get("answers") or len(asked := questions_of(experiment)) != 1:
                problem = "answer is for exactly one open question: use answers."
                raise Invalid(problem, field="answer")
            body["answers"] = dict.fromkeys(asked, body.pop("answer"))
        run = continue_experiment(
            actor=self.actor, experiment=experiment, after_run=experiment.run_id, **body
        )
        return {"run": run}


class ComparisonView(View):
    @replies(serializers.ComparisonSerializer, query=serializers.ComparisonQuerySerializer)
    def get(self, request: Request, id: int) -> object:
        """Branches since they parted. `values` has the final fields that are not alike in all."""
        thread = real_thread_of(self.thread(id))
        chosen = self.query
        experiments = [experiments_for(self.actor).get(pk=key) for key in chosen["experiment"]]
        branches = choose_branches(thread, chosen["checkpoint_id"], experiments, original=True)
        return Comparison(branches)


@extend_schema_view(list=extend_schema(operation_id="suites_list"))
class SuiteViewSet(ListModelMixin, ViewSet):
    """Suites, by name."""

    needs = Permission.EXPERIMENT
    queryset = Suite.objects.none()
    serializer_class = serializers.SuiteSerializer
    ordering = ["name"]

    def get_queryset(self) -> QuerySet[Suite]:
        return queries.suites_for(self.actor)

    @replies(
        serializers.BuiltSuiteSerializer, 201, body=serializers.BuildSuiteSerializer, errors=[409]
    )
    def create(self, request: Request) -> object:
        """Make a case of each thread that a search finds."""
        body = self.body
        search = ThreadFilter.from_body(body.pop("search"), self.actor)
        named = search.form.cleaned_data["source"]
        sources = [source for source in listed_sources(self.actor) if named in ("", source.name)]
        if len(sources) != 1:
            raise Invalid("A suite is of one source: name it as search.source.", field="search")
        return actions.build_suite(actor=self.actor, source=sources[0], threads=search.qs, **body)

    @replies(serializers.SuiteDetailSerializer)
    def retrieve(self, request: Request, id: int) -> object:
        """A suite, with its cases and its latest runs."""
        return self.get_object()

    @replies(None, 204)
    def destroy(self, request: Request, id: int) -> None:
        """Delete a suite, with its cases and reports."""
        actions.delete_suite(actor=self.actor, suite=self.get_object())

    @extend_schema(
        request=serializers.SuiteExportSerializer, responses={200: dict, 400: ErrorSerializer}
    )
    def export(self, request: Request, id: int) -> HttpResponse:
        """The file that `timetravel suite run FILE.json` runs without the archive."""
        suite, body = self.get_object(), self.read(serializers.SuiteExportSerializer, request.data)
        return HttpResponse(export_suite(actor=self.actor, suite=suite, **body), "application/json")

    @replies(serializers.SuiteRunSerializer, 202, errors=[400, 409])
    def run(self, request: Request, id: int) -> object:
        """Queue a run against today's code."""
        return start_run(actor=self.actor, suite=self.get_object())


class CaseViewSet(RetrieveModelMixin, ViewSet):
    """A case."""

    needs = Permission.EXPERIMENT
    queryset = Case.objects.none()
    serializer_class = serializers.CaseSerializer

    def get_queryset(self) -> QuerySet[Case]:
        return queries.cases_for(self.actor)

    @replies(serializers.CaseSerializer, 201, body=serializers.NewCaseSerializer, errors=[409])
    def create(self, request: Request, id: int) -> object:
        """Save a checkpoint as a case."""
        return actions.save_case(actor=self.actor, thread=self.thread(id), **self.body)

    @replies(serializers.CaseSerializer, body=serializers.CaseChangeSerializer, errors=[409])
    def partial_update(self, request: Request, id: int) -> object:
        """Change a case. A list that is given replaces the old one."""
        return actions.change_case(actor=self.actor, case=self.get_object(), **self.body)

    @replies(None, 204)
    def destroy(self, request: Request, id: int) -> None:
        """Delete a case, and its results."""
        actions.delete_case(actor=self.actor, case=self.get_object())

    @replies(None, 204)
    def restore_baseline(self, request: Request, id: int) -> None:
        """Forget an accepted result, and compare with what the thread recorded again."""
        actions.restore_baseline(actor=self.actor, case=self.get_object())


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

    @replies(None, 204, errors=[409])
    def cancel(self, request: Request, id: int) -> None:
        """Stop a run. The case in hand is killed."""
        cancel_run(actor=self.actor, run=self.get_object())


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

    @replies(None, 204, errors=[409])
    def accept(self, request: Request, id: int) -> None:
        """Make this result what its case is compared with from now on."""
        actions.accept_result(actor=self.actor, result=self.get_object())
