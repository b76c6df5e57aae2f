"""The API for starting, following, continuing, comparing and deleting experiments."""

from django.db.models import QuerySet
from drf_spectacular.utils import extend_schema, extend_schema_view
from rest_framework.mixins import ListModelMixin
from rest_framework.request import Request
from rest_framework.response import Response

from timetravel.accounts.permissions import Permission
from timetravel.api import IDEMPOTENCY_KEY, View, ViewSet, accepted
from timetravel.errors import Invalid
from timetravel.models import Experiment
from timetravel.serializers import ACCEPTED, REFUSALS, AcceptedSerializer, ErrorSerializer

from . import serializers
from .actions import continue_experiment, delete_experiment, request_preview, start_variants
from .comparison import Comparison, choose_branches
from .filters import ExperimentFilter
from .queries import experiments_for, questions_of, real_thread_of


@extend_schema_view(list=extend_schema(operation_id="experiments_list"))
class ExperimentViewSet(ListModelMixin, ViewSet):
    """Experiments, newest first."""

    queryset = Experiment.objects.none()
    serializer_class = serializers.ExperimentSerializer
    filterset_class = ExperimentFilter
    ordering = ["-id"]

    def get_queryset(self) -> QuerySet[Experiment]:
        return experiments_for(self.actor)

    @extend_schema(responses=serializers.ExperimentDetailSerializer)
    def retrieve(self, request: Request, id: int) -> Response:
        """An experiment, with the questions and the held calls that it waits on."""
        return Response(serializers.ExperimentDetailSerializer(self.get_object()).data)

    @extend_schema(responses={204: None, 409: ErrorSerializer})
    def destroy(self, request: Request, id: int) -> Response:
        """Delete an experiment, and those that were forked from it."""
        delete_experiment(actor=self.actor, experiment=self.get_object())
        return Response(status=204)


class ForkViewSet(ViewSet):
    needs = Permission.EXPERIMENT

    @extend_schema(
        request=serializers.NewForkSerializer,
        parameters=[IDEMPOTENCY_KEY],
        responses={202: serializers.StartedExperimentsSerializer, **REFUSALS},
    )
    def create(self, request: Request, id: int) -> Response:
        """Replay or fork a checkpoint in a new thread. The thread itself is left as it is."""
        thread, body = self.thread(id), self.read(serializers.NewForkSerializer, request.data)
        kind = serializers.VariantSerializer
        variants = [kind.variant(body | self.read(kind, one)) for one in body.get("variants", [{}])]
        started = start_variants(
            actor=self.actor,
            thread=thread,
            variants=variants,
            reason=body.get("reason") or "",
            checkpoint_id=body["checkpoint_id"],
            **{key: body[key] for key in ("ns", "timeout", "step_limit") if key in body},
            repeat=body["repeat"],
            idempotency_key=self.idempotency_key,
        )
        return Response(serializers.StartedExperimentsSerializer(started).data, 202)

    @extend_schema(
        request=serializers.ForkPreviewSerializer,
        responses={202: AcceptedSerializer, 400: ErrorSerializer},
    )
    def preview(self, request: Request, id: int) -> Response:
        """Try a fork without running a node. The run's `result` has `changes` and `next`."""
        thread, body = self.thread(id), self.read(serializers.ForkPreviewSerializer, request.data)
        variant = serializers.VariantSerializer.variant(body)
        place = {"checkpoint_id": body["checkpoint_id"], "ns": body.get("ns")}
        run = request_preview(actor=self.actor, thread=thread, variant=variant, **place)
        return accepted(run)


class ContinueExperimentView(View):
    needs = Permission.EXPERIMENT

    @extend_schema(request=serializers.ContinueExperimentSerializer, responses=ACCEPTED)
    def post(self, request: Request, id: int) -> Response:
        """Answer an experiment's questions, settle its held calls, or let it run on."""
        experiment = experiments_for(self.actor).get(pk=id)
        body = self.read(serializers.ContinueExperimentSerializer, request.data)
        if "answer" in body:
            if body.get("answers") or len(asked := questions_of(experiment)) != 1:
                problem = "answer is for exactly one open question: use answers."
                raise Invalid(problem, field="answer")
            body["answers"] = dict.fromkeys(asked, body.pop("answer"))
        run = continue_experiment(
            actor=self.actor, experiment=experiment, after_run=experiment.run_id, **body
        )
        return accepted(run)


class ComparisonView(View):
    @extend_schema(
        parameters=[serializers.ComparisonQuerySerializer],
        responses={200: serializers.ComparisonSerializer, 400: ErrorSerializer},
    )
    def get(self, request: Request, id: int) -> Response:
        """Branches since they parted. `values` has the final fields that are not alike in all."""
        thread = real_thread_of(self.thread(id))
        chosen = self.read(serializers.ComparisonQuerySerializer, request.query_params)
        experiments = [experiments_for(self.actor).get(pk=key) for key in chosen["experiment"]]
        branches = choose_branches(thread, chosen["checkpoint_id"], experiments, original=True)
        return Response(serializers.ComparisonSerializer(Comparison(branches)).data)
