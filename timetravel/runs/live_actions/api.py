"""The API's routes for acting on a live thread, recovering it, and retrying many at once."""

from typing import Any

from django.db.models import QuerySet
from rest_framework.mixins import ListModelMixin
from rest_framework.request import Request
from rest_framework.response import Response

from timetravel.accounts.masking import masked
from timetravel.accounts.permissions import Permission, visible
from timetravel.api import IDEMPOTENCY_KEY, View, ViewSet, replies, starts_run
from timetravel.errors import Invalid
from timetravel.models import BulkRetry, Experiment, Operation

from . import actions, serializers
from .approvals import guarding_queues
from .definitions import ActionRequest
from .recovery import Recovery, recover, require_role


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
    @starts_run(body=serializers.OperateSerializer, parameters=[IDEMPOTENCY_KEY])
    def post(self, request: Request, id: int) -> object:
        """Retry, continue, edit or roll back the live thread, or adopt an experiment's result.

        `run` is null while a second approval is awaited. Somebody else then sends the same.
        """
        thread, body = self.thread(id), self.body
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
        return {"run": run}


class ActionPreviewView(_ActionView):
    @replies(
        serializers.ActionPreviewSerializer,
        202,
        body=serializers.ActionRequestSerializer,
        errors=[409],
    )
    def post(self, request: Request, id: int) -> object:
        """What the action would do. The run rehearses it, and is `refused` if it would be."""
        thread, body = self.thread(id), self.body
        run, preview = actions.preview_operation(
            actor=self.actor, thread=thread, intent=self.intent(body), seen=body.get("seen")
        )
        changes = masked(preview.changes(run.operation.edits), thread.source)
        return {
            "run": run,
            "preview": preview,
            "changes": [change.as_json() for change in changes],
            "two_approvals": bool(guarding_queues(preview, run.operation.edits)),
        }


class RetriesView(View):
    needs = Permission.OPERATE

    @replies(
        serializers.RetryCandidatesSerializer,
        operation_id="retries_candidates",
        query=serializers.RetryQuerySerializer,
    )
    def get(self, request: Request) -> object:
        """The failed threads that have had one error, 200 at a time. `count` is of them all."""
        threads = actions.candidates(self.actor, **self.query)
        count = actions.failed_with(self.actor, self.query["error"]).count()
        error = actions.error_text(self.actor, self.query["error"])
        return {"error": error, "count": count, "threads": threads}

    @replies(
        serializers.BulkRetrySerializer,
        202,
        body=serializers.RetryAllSerializer,
        errors=[409],
        parameters=[IDEMPOTENCY_KEY],
    )
    def post(self, request: Request) -> object:
        """Retry these threads, each in a run of its own. One that is refused is `skipped`."""
        return actions.retry_all(
            actor=self.actor,
            error=self.body["error"],
            seen={thread["id"]: thread["seen"] for thread in self.body["threads"]},
            reason=self.body["reason"],
            idempotency_key=self.idempotency_key,
        )


class BulkRetryView(View):
    @replies(serializers.BulkRetrySerializer)
    def get(self, request: Request, id: int) -> object:
        """How each thread of a bulk retry has fared."""
        return BulkRetry.objects.get(pk=id)


class UnfinishedView(View):
    @replies(serializers.UnfinishedSerializer)
    def get(self, request: Request, id: int) -> object:
        """The tool calls and nodes that the thread's last step left unfinished.

        `review` is the one that needs attention. `refusal` says why the caller may not act.
        """
        recovery = Recovery(self.thread(id))
        context = {"actor": self.actor, "source": recovery.thread.source}
        return Response(serializers.UnfinishedSerializer(recovery, context=context).data)


class RecoverView(View):
    needs = Permission.PREVIEW  # what else it takes depends on whether a review needs attention

    @starts_run(body=serializers.RecoverSerializer, parameters=[IDEMPOTENCY_KEY])
    def post(self, request: Request, id: int) -> object:
        """Try the unfinished step again, go on with results given by hand, or end the run.

        `run` is null while a second approval is awaited.
        """
        require_role(self.actor, thread := self.thread(id))
        body = self.body
        run = recover(actor=self.actor, thread=thread, idempotency_key=self.idempotency_key, **body)
        return {"run": run}
