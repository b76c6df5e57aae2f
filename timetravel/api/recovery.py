"""Dealing with a thread that a run left unfinished."""

from django.urls import path
from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from timetravel.access.masking import masked
from timetravel.access.permissions import Permission
from timetravel.executor.unfinished import Progress
from timetravel.operations.recovery import ACTIONS, Recovery, recover, require_role
from timetravel.reviews.receipts import masked_result

from . import shapes
from .base import Strict, View
from .forking import ONCE
from .shapes import ANY, FLAG, MAP, TEXT, WHOLE, many, maybe, one_of, record
from .threads import exact

_WORK = record(
    id=TEXT,
    node=TEXT,
    ns=TEXT,
    tool=maybe(TEXT),
    args=ANY,
    progress=one_of([progress.value for progress in Progress]),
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


class GivenBody(Strict):
    result = serializers.JSONField(
        required=False, help_text="A tool's output, or the state fields that a node sets."
    )
    error = serializers.CharField(required=False)
    goto = serializers.CharField(
        required=False, help_text="The next node, for a node that returns Command(goto=...)."
    )


class RecoveryBody(Strict):
    action = serializers.ChoiceField([action.value for action in ACTIONS])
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


urlpatterns = [
    path("threads/<int:id>/unfinished/", Unfinished.as_view()),
    path("threads/<int:id>/recover/", Recover.as_view()),
]
