"""Acting on a live thread, and retrying many at once."""

from typing import Any

from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from timetravel import shapes
from timetravel.accounts.masking import masked
from timetravel.accounts.permissions import Permission, visible
from timetravel.api import View
from timetravel.errors import Invalid
from timetravel.experiments.api import ONCE
from timetravel.formats.values import plain
from timetravel.models import Run
from timetravel.models.experiments import Experiment
from timetravel.models.live_actions import BulkRetry, Operation
from timetravel.reviews.receipts import masked_result
from timetravel.runs.unfinished import WorkProgress
from timetravel.serializers import BodySerializer
from timetravel.shapes import ANY, FLAG, MAP, TEXT, TIME, WHOLE, many, maybe, one_of, record
from timetravel.threads.api import exact

from . import actions
from .actions import operate, preview_operation
from .approvals import guarding_queues
from .preview import ACTIONS, ActionRequest
from .recovery import ACTIONS as recovery_ACTIONS
from .recovery import Recovery, recover, require_role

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


class IntentBody(BodySerializer):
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


class SeenThread(BodySerializer):
    id = _key_field()
    seen = serializers.CharField()


class BulkBody(BodySerializer):
    error = _error_field()
    threads = SeenThread(many=True, help_text="Those to retry, as the GET listed them.")
    reason = serializers.CharField()


class _ThreadView(View):
    def intent(self, body: dict[str, Any]) -> ActionRequest:
        experiment = None
        if "experiment" in body:
            known = visible(self.actor, Experiment.objects.filter(deleted=False), "thread__source")
            if (experiment := known.filter(thread=body["experiment"]).first()) is None:
                raise Invalid("No experiment has a thread with that ID.", field="experiment")
        place = body.get("checkpoint_id"), body.get("ns")
        return ActionRequest(body["action"], *place, body.get("edits") or {}, experiment)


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
            for result in actions.results_of(self.actor, retry)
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
            for found in actions.candidates(self.actor, **asked)
        ]
        count = actions.failed_with(self.actor, asked["error"]).count()
        error = actions.error_text(self.actor, asked["error"])
        return Response({"error": error, "count": count, "threads": threads})

    @extend_schema(request=BulkBody, parameters=[ONCE], responses={202: BULK, **shapes.REFUSALS})
    def post(self, request: Request) -> Response:
        """Retry these threads, each in a run of its own. One that is refused is `skipped`."""
        body = self.read(BulkBody, request.data)
        retry = actions.retry_all(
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


# MERGED: Dealing with a thread that a run left unfinished.

_WORK = record(
    id=TEXT,
    node=TEXT,
    ns=TEXT,
    tool=maybe(TEXT),
    args=ANY,
    progress=one_of([progress.value for progress in WorkProgress]),
    error=maybe(TEXT),
    takes_result=FLAG,
)
_UNFINISHED = record(
    review=maybe(WHOLE),
    work=many(_WORK),
    seen=TEXT,
    took_effect=FLAG,
    unsettled_run=maybe(WHOLE),
    takes_two=FLAG,
    first_approval=maybe(record(by=TEXT, results=MAP)),
    refusal=maybe(TEXT),
)


class GivenBody(BodySerializer):
    result = serializers.JSONField(
        required=False, help_text="A tool's output, or the state fields that a node sets."
    )
    error = serializers.CharField(required=False)
    goto = serializers.CharField(
        required=False, help_text="The next node, for a node that returns Command(goto=...)."
    )


class RecoveryBody(BodySerializer):
    action = serializers.ChoiceField([action.value for action in recovery_ACTIONS])
    results = serializers.DictField(
        child=GivenBody(),
        required=False,
        help_text="By the `id` of unfinished work. Going on runs whatever has no entry.",
    )
    reason = serializers.CharField()
    seen = exact(help_text="If given, 409 unless the thread is as `unfinished/` showed it.")
    confirm_repeat = serializers.BooleanField(
        default=False, help_text="Accept that a step which took effect may run again."
    )
    confirm_stalled = serializers.BooleanField(
        default=False, help_text="Where no review is stuck: the application is not running it."
    )


class Unfinished(View):
    @extend_schema(responses={200: _UNFINISHED})
    def get(self, request: Request, id: int) -> Response:
        """The tool calls and nodes that the thread's last step left unfinished.

        `review` is the one that needs attention. `refusal` says why the caller may not act.
        """
        recovery = Recovery(self.thread(id))
        source, first = recovery.thread.source, recovery.first_approval
        given = first.recovery["results"] if first else {}
        results = {name: masked_result(said, source) for name, said in given.items()}
        work = [
            {
                "id": work.id,
                "node": work.node,
                "ns": work.key.ns,
                "tool": work.tool or None,
                "args": masked(work.args, source),
                "progress": work.progress.value,
                "error": masked(work.error, source),
                "takes_result": not work.why_no_result,
            }
            for work in recovery.position.work
        ]
        return Response(
            {
                "review": recovery.review and recovery.review.pk,
                "work": work,
                "seen": recovery.seen,
                "took_effect": bool(recovery.position.took_effect),
                "unsettled_run": recovery.unsettled and recovery.unsettled.pk,
                "takes_two": recovery.takes_two,
                "first_approval": first and {"by": first.actor_name, "results": results},
                "refusal": recovery.left_to_others or recovery.why_not_theirs(self.actor) or None,
            }
        )


class Recover(View):
    needs = Permission.PREVIEW  # what else it takes depends on whether a review needs attention

    @extend_schema(
        request=RecoveryBody,
        parameters=[ONCE],
        responses={202: record(run=maybe(record(id=WHOLE))), **shapes.REFUSALS},
    )
    def post(self, request: Request, id: int) -> Response:
        """Try the unfinished step again, go on with results given by hand, or end the run.

        `run` is null while a second approval is awaited.
        """
        require_role(self.actor, thread := self.thread(id))
        body = self.read(RecoveryBody, request.data)
        key = request.headers.get("Idempotency-Key", "")
        run = recover(actor=self.actor, thread=thread, idempotency_key=key, **body)
        return Response({"run": run and {"id": run.pk}}, 202)
