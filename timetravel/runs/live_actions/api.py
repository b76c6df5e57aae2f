"""The API's routes for acting on a live thread, recovering it, and retrying many at once."""

from typing import Any

from django.db.models import QuerySet
from drf_spectacular.utils import extend_schema
from rest_framework.mixins import ListModelMixin
from rest_framework.request import Request
from rest_framework.response import Response

from timetravel.accounts.masking import masked
from timetravel.accounts.permissions import Permission, visible
from timetravel.api import IDEMPOTENCY_KEY, View, ViewSet, accepted
from timetravel.errors import Invalid
from timetravel.models import BulkRetry, Experiment, Operation
from timetravel.serializers import ACCEPTED, REFUSALS

from . import actions, serializers
from .approvals import guarding_queues
from .definitions import ActionRequest
from .recovery import Recovery, recover, require_role
from .serializers import BulkRetrySerializer, OperateSerializer, RecoverSerializer


class OperationViewSet(ListModelMixin, ViewSet):
    """What was done to the live thread outside reviews, oldest first."""

    queryset = Operation.objects.none()
    serializer_class = serializers.OperationSerializer

    def get_queryset(self) -> QuerySet[Operation]:
        done = self.thread(self.kwargs["id"]).operations.filter(run__live=True)
        return done.select_related("run", "thread__source", "own_approval", "approval")


class _ActionView(View):
    needs = Permission.OPERATE

    def intent(self, body: dict[str, Any]) -> ActionRequest:
        experiment = None
        if "experiment" in body:
            known = visible(self.actor, Experiment.objects.filter(deleted=False), "thread__source")
            if (experiment := known.filter(thread=body["experiment"]).first()) is None:
                raise Invalid("No experiment has a thread with that ID.", field="experiment")
        place = body.get("checkpoint_id"), body.get("ns")
        return ActionRequest(body["action"], *place, body.get("edits") or {}, experiment)


class OperateView(_ActionView):
    @extend_schema(request=OperateSerializer, parameters=[IDEMPOTENCY_KEY], responses=ACCEPTED)
    def post(self, request: Request, id: int) -> Response:
        """Retry, continue, edit or roll back the live thread, or adopt an experiment's result.

        `run` is null while a second approval is awaited. Somebody else then sends the same.
        """
        thread, body = self.thread(id), self.read(OperateSerializer, request.data)
        run = actions.operate(
            actor=self.actor,
            thread=thread,
            intent=self.intent(body),
            reason=body["reason"],
            seen=body.get("seen"),
            confirm_stalled=body["confirm_stalled"],
            confirm_repeat=body["confirm_repeat"],
            idempotency_key=self.idempotency_key,
        )
        return accepted(run)


class ActionPreviewView(_ActionView):
    @extend_schema(
        request=serializers.ActionRequestSerializer,
        responses={202: serializers.ActionPreviewSerializer, **REFUSALS},
    )
    def post(self, request: Request, id: int) -> Response:
        """What the action would do. The run rehearses it, and is `refused` if it would be."""
        thread, body = self.thread(id), self.read(serializers.ActionRequestSerializer, request.data)
        run, preview = actions.preview_operation(
            actor=self.actor, thread=thread, intent=self.intent(body), seen=body.get("seen")
        )
        changes = masked(preview.changes(run.operation.edits), thread.source)
        reply = {
            "run": run,
            "preview": preview,
            "changes": [change.as_json() for change in changes],
            "two_approvals": bool(guarding_queues(preview, run.operation.edits)),
        }
        return Response(serializers.ActionPreviewSerializer(reply).data, 202)


class RetriesView(View):
    needs = Permission.OPERATE

    @extend_schema(
        operation_id="retries_candidates",
        parameters=[serializers.RetryQuerySerializer],
        responses={200: serializers.RetryCandidatesSerializer},
    )
    def get(self, request: Request) -> Response:
        """The failed threads that have had one error, 200 at a time. `count` is of them all."""
        asked = self.read(serializers.RetryQuerySerializer, request.query_params)
        threads = actions.candidates(self.actor, **asked)
        count = actions.failed_with(self.actor, asked["error"]).count()
        error = actions.error_text(self.actor, asked["error"])
        reply = {"error": error, "count": count, "threads": threads}
        return Response(serializers.RetryCandidatesSerializer(reply).data)

    @extend_schema(
        request=serializers.RetryAllSerializer,
        parameters=[IDEMPOTENCY_KEY],
        responses={202: BulkRetrySerializer, **REFUSALS},
    )
    def post(self, request: Request) -> Response:
        """Retry these threads, each in a run of its own. One that is refused is `skipped`."""
        body = self.read(serializers.RetryAllSerializer, request.data)
        retry = actions.retry_all(
            actor=self.actor,
            error=body["error"],
            seen={thread["id"]: thread["seen"] for thread in body["threads"]},
            reason=body["reason"],
            idempotency_key=self.idempotency_key,
        )
        return Response(BulkRetrySerializer(retry, context={"actor": self.actor}).data, 202)


class BulkRetryView(View):
    @extend_schema(responses={200: BulkRetrySerializer})
    def get(self, request: Request, id: int) -> Response:
        """How each thread of a bulk retry has fared."""
        retry = BulkRetry.objects.get(pk=id)
        return Response(BulkRetrySerializer(retry, context={"actor": self.actor}).data)


class UnfinishedView(View):
    @extend_schema(responses={200: serializers.UnfinishedSerializer})
    def get(self, request: Request, id: int) -> Response:
        """The tool calls and nodes that the thread's last step left unfinished.

        `review` is the one that needs attention. `refusal` says why the caller may not act.
        """
        recovery = Recovery(self.thread(id))
        context = {"actor": self.actor, "source": recovery.thread.source}
        return Response(serializers.UnfinishedSerializer(recovery, context=context).data)


class RecoverView(View):
    needs = Permission.PREVIEW  # what else it takes depends on whether a review needs attention

    @extend_schema(request=RecoverSerializer, parameters=[IDEMPOTENCY_KEY], responses=ACCEPTED)
    def post(self, request: Request, id: int) -> Response:
        """Try the unfinished step again, go on with results given by hand, or end the run.

        `run` is null while a second approval is awaited.
        """
        require_role(self.actor, thread := self.thread(id))
        body = self.read(RecoverSerializer, request.data)
        run = recover(actor=self.actor, thread=thread, idempotency_key=self.idempotency_key, **body)
        return accepted(run)
