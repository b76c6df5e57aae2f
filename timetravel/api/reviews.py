from typing import Any

from drf_spectacular.utils import OpenApiParameter, extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from timetravel.access.masking import masked
from timetravel.access.permissions import Permission
from timetravel.formats.values import plain
from timetravel.models import Decision, Review, Thread
from timetravel.reviews.approvals import first_approval
from timetravel.reviews.cautions import cautions_of
from timetravel.reviews.checking import NO_ANSWER, Proposal
from timetravel.reviews.deciding import decide, request_preview
from timetravel.reviews.situation import Situation
from timetravel.reviews.worklist import GENERAL, reviews_for

from . import shapes
from .base import Strict, View
from .forking import values_field
from .threads import exact

_APPROVAL = shapes.maybe(
    shapes.record(by=shapes.TEXT, action=shapes.TEXT, answer=shapes.ANY, edits=shapes.MAP)
)
REVIEW = shapes.record(
    **shapes.REVIEW["properties"],
    queue=shapes.TEXT,
    needs_attention=shapes.FLAG,
    backlog=shapes.FLAG,
    dismissed=shapes.FLAG,
    due_at=shapes.maybe(shapes.TIME),
    overdue=shapes.FLAG,
    escalated=shapes.FLAG,
    holder=shapes.maybe(shapes.TEXT),
    held_until=shapes.maybe(shapes.TIME),
)
_DETAILED = shapes.record(
    **REVIEW["properties"], cautions=shapes.many(shapes.TEXT), first_approval=_APPROVAL
)
_DECIDED = shapes.record(run=shapes.maybe(shapes.record(id=shapes.WHOLE)))
_REPLIES = {202: shapes.ACCEPTED, 400: shapes.ERROR, 409: shapes.ERROR}


class ReviewFilter(serializers.Serializer[Any]):
    status = serializers.ChoiceField(
        [*Review.Status.values, "dismissed", "needs_attention"],
        required=False,
        help_text="`needs_attention` is both `failed` and `stuck`.",
    )
    queue = serializers.CharField(
        required=False, help_text="Questions for the end user are listed only under their queue."
    )
    thread_id = exact()
    source = serializers.CharField(required=False)  # type: ignore[assignment]


class ProposalBody(Strict):
    action = serializers.ChoiceField(Decision.Action.values, default="resume")
    answer = serializers.JSONField(
        required=False, allow_null=True, help_text="The exact resume value. Null counts as one."
    )
    edits = values_field("Top-level state fields, each with its whole new value.")
    argument_edits = values_field("The same, for the argument of a paused Send.")


class DecisionBody(ProposalBody):
    reason = serializers.CharField(default="", allow_blank=True, allow_null=True)
    checkpoint_id = exact(help_text="If given, 409 unless the review is still at this checkpoint.")
    confirm_repeat = serializers.BooleanField(
        default=False, help_text="Accept that a node which failed at this step runs again."
    )


def _proposal(body: dict[str, Any]) -> Proposal:
    edits = body.get("edits") or {}, body.get("argument_edits") or {}
    return Proposal(body["action"], body.get("answer", NO_ANSWER), *edits)


def show_review(review: Review) -> dict[str, Any]:
    return {
        "id": review.pk,
        "thread_id": review.thread.thread_id,
        "thread": review.thread_id,
        "source": review.thread.source.name,
        "kind": review.kind,
        "value": plain(masked(review.interrupt.value, review.thread.source)),
        "response_schema": plain(review.interrupt.schema),
        "title": review.title,
        "node": review.node,
        "ns": review.ns,
        "checkpoint_id": review.checkpoint_id,
        "status": review.status,
        "closure": review.closure or None,
        "asked_at": review.asked_at,
        "queue": review.queue or GENERAL,
        "needs_attention": review.needs_attention,
        "backlog": review.backlog,
        "dismissed": review.dismissed,
        "due_at": review.due_at,
        "overdue": review.overdue,
        "escalated": review.escalated,
        "holder": review.holder_name if review.held else None,
        "held_until": review.held_until if review.held else None,
    }


class ReviewView(View):
    def review(self, key: int) -> Review:
        review = reviews_for(self.actor).get(pk=key)
        self.thread(review.thread_id)
        return review


class Reviews(View):
    @extend_schema(
        operation_id="reviews_list",
        parameters=[ReviewFilter, *shapes.PAGING],
        responses={200: shapes.page_of(REVIEW)},
    )
    def get(self, request: Request) -> Response:
        """Reviews, oldest first."""
        found, wanted = reviews_for(self.actor), self.read(ReviewFilter, request.query_params)
        if wanted.get("status") == "dismissed":
            found = found.filter(status__in=Review.IN_QUEUE, dismissed=True)
        elif wanted.get("status") == "needs_attention":
            found = found.filter(status__in=Review.TROUBLED, dismissed=False)
        elif wanted.get("status"):
            found = found.filter(status=wanted["status"])
            found = found.exclude(status__in=Review.IN_QUEUE, dismissed=True)
        if queue := wanted.get("queue"):
            found = found.filter(queue="" if queue == GENERAL else queue)
        else:
            found = found.filter(for_end_user=False)
        if "thread_id" in wanted:
            found = found.filter(thread__digest=Thread.digest_of(wanted["thread_id"]))
        if "source" in wanted:
            found = found.filter(thread__source__name=wanted["source"])
        return self.page(found, show_review, "asked_at", "id")


class OneReview(ReviewView):
    @extend_schema(responses={200: _DETAILED})
    def get(self, request: Request, id: int) -> Response:
        """With what a reviewer would be warned of, and the first of two approvals."""
        review = self.review(id)
        source, first = review.thread.source, first_approval(review)
        cautions = cautions_of(Situation(review)) if review.status in Review.WAITING else []
        approval = first and {
            "by": first.actor_name,
            "action": first.action,
            "answer": masked(first.answer, source),
            "edits": masked(first.edits, source),
            "argument_edits": masked(first.argument_edits, source),
        }
        more = {"cautions": masked(cautions, source), "first_approval": approval}
        return Response(show_review(review) | more)


class Decide(ReviewView):
    needs = Permission.DECIDE

    @extend_schema(
        request=DecisionBody,
        parameters=[
            OpenApiParameter(
                "Idempotency-Key", str, "header", description="A repeat gets the first reply."
            )
        ],
        responses=_REPLIES | {202: _DECIDED},
    )
    def post(self, request: Request, id: int) -> Response:
        """Decide a review, and queue the run that carries the decision out.

        `run` is null while a second approval is awaited.
        """
        review, body = self.review(id), self.read(DecisionBody, request.data)
        run = decide(
            actor=self.actor,
            review=review,
            proposal=_proposal(body),
            reason=body["reason"] or "",
            checkpoint_id=body.get("checkpoint_id"),
            confirm_repeat=body["confirm_repeat"],
            idempotency_key=request.headers.get("Idempotency-Key", ""),
        )
        return Response({"run": run and {"id": run.pk}}, 202)


class Preview(ReviewView):
    needs = Permission.PREVIEW

    @extend_schema(request=ProposalBody, responses=_REPLIES)
    def post(self, request: Request, id: int) -> Response:
        """Rehearse a decision on a scratch copy. The run's `result.rehearsal` has the outcome."""
        review, body = self.review(id), self.read(ProposalBody, request.data)
        run = request_preview(actor=self.actor, review=review, proposal=_proposal(body))
        return Response({"run": {"id": run.pk}}, 202)
