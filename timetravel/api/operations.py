"""Acting on a live thread, and retrying many at once."""

from typing import Any

from django.urls import path
from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from timetravel.access.masking import masked
from timetravel.access.permissions import Permission, visible
from timetravel.errors import Invalid
from timetravel.formats.values import plain
from timetravel.models import Run
from timetravel.models.experiments import Experiment
from timetravel.models.operations import BulkRetry, Operation
from timetravel.operations import bulk
from timetravel.operations.acting import operate, preview_operation
from timetravel.operations.approvals import guarding_queues
from timetravel.operations.outlook import ACTIONS, Intent
from timetravel.reviews.receipts import masked_result

from . import shapes
from .base import Strict, View
from .forking import ONCE
from .shapes import MAP, TEXT, TIME, WHOLE, many, maybe, one_of, record
from .threads import exact

_RUN = record(id=WHOLE)
OPERATION = record(
    run=record(id=WHOLE, status=one_of(Run.Status.values)),
    action=one_of(Operation.Action.values),
    checkpoint_id=TEXT,
    ns=TEXT,
    edits=MAP,
    results=MAP,
    experiment=maybe(TEXT),
    reason=TEXT,
    actor=TEXT,
    first_approved_by=maybe(TEXT),
    time=TIME,
)
PREVIEW = record(
    run=_RUN,
    seen=TEXT,
    next=many(TEXT),
    undone=many(TEXT),
    changes=many(MAP),
    warnings=many(TEXT),
    confirmations=many(TEXT),
    two_approvals=shapes.FLAG,
)
CANDIDATES = record(
    error=TEXT,
    count=WHOLE,
    threads=many(record(id=WHOLE, thread_id=TEXT, seen=TEXT, next=many(TEXT), refusal=maybe(TEXT))),
)
BULK = record(
    id=WHOLE,
    actor=TEXT,
    time=TIME,
    results=many(
        record(
            thread=WHOLE,
            thread_id=TEXT,
            run=maybe(WHOLE),
            status=one_of([*Run.Status.values, "skipped"]),
            error=maybe(TEXT),
        )
    ),
)


def _key_field(**options: Any) -> serializers.IntegerField:
    return serializers.IntegerField(min_value=0, max_value=2**63 - 1, **options)


def _error_field() -> serializers.IntegerField:
    return serializers.IntegerField(
        min_value=-(2**63), max_value=2**63 - 1, help_text="The `error` of a finding."
    )


class IntentBody(Strict):
    action = serializers.CharField(help_text=", ".join(ACTIONS))
    checkpoint_id = exact(help_text="The checkpoint to roll back to.")
    ns = exact(allow_blank=True, help_text="For an edit: which of several paused subgraphs.")
    edits = serializers.DictField(
        child=serializers.JSONField(allow_null=True),
        required=False,
        allow_null=True,
        help_text="For an edit or a rollback: top-level fields, each with its whole new value.",
    )
    experiment = _key_field(required=False, help_text="To adopt: the `id` of its thread.")
    seen = exact(help_text="From a preview. If given, 409 unless the thread is still like that.")


class OperationBody(IntentBody):
    reason = serializers.CharField()
    confirm_stalled = serializers.BooleanField(
        default=False, help_text="The application is not running this thread any more."
    )
    confirm_repeat = serializers.BooleanField(
        default=False, help_text="Accept that a step which took effect may run again."
    )


class ErrorFilter(serializers.Serializer[Any]):
    error = _error_field()
    after = _key_field(default=0, help_text="Only threads with a greater `id`.")


class SeenThread(Strict):
    id = _key_field()
    seen = serializers.CharField()


class BulkBody(Strict):
    error = _error_field()
    threads = SeenThread(many=True, help_text="Those to retry, as the GET listed them.")
    reason = serializers.CharField()


class _ThreadView(View):
    def intent(self, body: dict[str, Any]) -> Intent:
        experiment = None
        if "experiment" in body:
            known = visible(self.actor, Experiment.objects.filter(deleted=False), "thread__source")
            if (experiment := known.filter(thread=body["experiment"]).first()) is None:
                raise Invalid("No experiment has a thread with that ID.", field="experiment")
        place = body.get("checkpoint_id"), body.get("ns")
        return Intent(body["action"], *place, body.get("edits") or {}, experiment)


def _show(operation: Operation) -> dict[str, Any]:
    source = operation.thread.source
    first = operation.approved_first
    return {
        "run": {"id": operation.run_id, "status": operation.run.status},
        "action": operation.action,
        "checkpoint_id": operation.checkpoint_id,
        "ns": operation.ns,
        "edits": plain(masked(operation.edits, source)),
        "results": {name: masked_result(said, source) for name, said in operation.results.items()},
        "experiment": operation.adopted_name or None,
        "reason": masked(operation.reason, source),
        "actor": operation.actor_name,
        "first_approved_by": first.actor_name if first else None,
        "time": operation.run.created_at,
    }


class Operations(_ThreadView):
    @extend_schema(parameters=shapes.PAGING, responses={200: shapes.page_of(OPERATION)})
    def get(self, request: Request, id: int) -> Response:
        """What was done to the live thread outside reviews, oldest first."""
        done = self.thread(id).operations.filter(run__live=True)
        return self.page(
            done.select_related("run", "thread__source", "own_approval", "approval"), _show, "id"
        )


class Operate(_ThreadView):
    needs = Permission.OPERATE

    @extend_schema(
        request=OperationBody,
        parameters=[ONCE],
        responses={202: record(run=maybe(_RUN)), **shapes.REFUSALS},
    )
    def post(self, request: Request, id: int) -> Response:
        """Retry, continue, edit or roll back the live thread, or adopt an experiment's result.

        `run` is null while a second approval is awaited. Somebody else then sends the same.
        """
        thread, body = self.thread(id), self.read(OperationBody, request.data)
        run = operate(
            actor=self.actor,
            thread=thread,
            intent=self.intent(body),
            reason=body["reason"],
            seen=body.get("seen"),
            confirm_stalled=body["confirm_stalled"],
            confirm_repeat=body["confirm_repeat"],
            idempotency_key=request.headers.get("Idempotency-Key", ""),
        )
        return Response({"run": {"id": run.pk} if run else None}, 202)


class Preview(_ThreadView):
    needs = Permission.OPERATE

    @extend_schema(request=IntentBody, responses={202: PREVIEW, **shapes.REFUSALS})
    def post(self, request: Request, id: int) -> Response:
        """What the action would do. The run rehearses it, and is `refused` if it would be."""
        thread, body = self.thread(id), self.read(IntentBody, request.data)
        run, outlook = preview_operation(
            actor=self.actor, thread=thread, intent=self.intent(body), seen=body.get("seen")
        )
        changes = masked(outlook.changes(run.operation.edits), thread.source)
        reply = {
            "run": {"id": run.pk},
            "seen": outlook.position.seen,
            "next": outlook.next,
            "undone": outlook.undone,
            "changes": [change.as_json() for change in changes],
            "warnings": outlook.warnings,
            "confirmations": outlook.confirmations,
            "two_approvals": bool(guarding_queues(outlook, run.operation.edits)),
        }
        return Response(reply, 202)


class _BulkView(View):
    def reply(self, retry: BulkRetry, status: int = 200) -> Response:
        results = [
            {
                "thread": result.thread_id,
                "thread_id": result.thread.thread_id,
                "run": result.run_id,
                "status": result.status,
                "error": masked(result.error, result.thread.source) or None,
            }
            for result in bulk.results_of(self.actor, retry)
        ]
        body = {"id": retry.pk, "actor": retry.actor_name, "time": retry.created_at}
        return Response(body | {"results": results}, status)


class Retries(_BulkView):
    needs = Permission.OPERATE

    @extend_schema(
        operation_id="retries_candidates", parameters=[ErrorFilter], responses={200: CANDIDATES}
    )
    def get(self, request: Request) -> Response:
        """The failed threads that have had one error, 200 at a time. `count` is of them all."""
        asked = self.read(ErrorFilter, request.query_params)
        threads = [
            {
                "id": found.thread.pk,
                "thread_id": found.thread.thread_id,
                "seen": found.seen,
                "next": found.nodes,
                "refusal": found.obstacle or None,
            }
            for found in bulk.candidates(self.actor, **asked)
        ]
        count = bulk.failed_with(self.actor, asked["error"]).count()
        error = bulk.error_text(self.actor, asked["error"])
        return Response({"error": error, "count": count, "threads": threads})

    @extend_schema(request=BulkBody, parameters=[ONCE], responses={202: BULK, **shapes.REFUSALS})
    def post(self, request: Request) -> Response:
        """Retry these threads, each in a run of its own. One that is refused is `skipped`."""
        body = self.read(BulkBody, request.data)
        retry = bulk.retry_all(
            actor=self.actor,
            error=body["error"],
            seen={thread["id"]: thread["seen"] for thread in body["threads"]},
            reason=body["reason"],
            idempotency_key=request.headers.get("Idempotency-Key", ""),
        )
        return self.reply(retry, 202)


class OneRetry(_BulkView):
    @extend_schema(responses={200: BULK})
    def get(self, request: Request, id: int) -> Response:
        """How each thread of a bulk retry has fared."""
        return self.reply(BulkRetry.objects.get(pk=id))


urlpatterns = [
    path("threads/<int:id>/operations/", Operations.as_view()),
    path("threads/<int:id>/operate/", Operate.as_view()),
    path("threads/<int:id>/operate/preview/", Preview.as_view()),
    path("retries/", Retries.as_view()),
    path("retries/<int:id>/", OneRetry.as_view()),
]
