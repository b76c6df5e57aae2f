from dataclasses import asdict
from typing import Any

from drf_spectacular.utils import OpenApiParameter, extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from timetravel import shapes
from timetravel.accounts.masking import masked, masked_text
from timetravel.accounts.permissions import Permission
from timetravel.api import View
from timetravel.errors import Invalid
from timetravel.experiments.api import values_field
from timetravel.formats.values import plain
from timetravel.models import Comment, Decision, Review, Thread
from timetravel.serializers import BodySerializer
from timetravel.shapes import (
    ANY,
    ERROR,
    FLAG,
    MAP,
    TEXT,
    TIME,
    WHOLE,
    many,
    maybe,
    one_of,
    page_of,
    record,
)
from timetravel.threads.api import exact

from . import bulk, claims
from .actions import decide, request_preview
from .attempts import WorkOutcome, first_approval
from .bulk import MAX_ITEMS, BulkItem, decide_alike
from .context import ReviewContext
from .queries import GENERAL, queue_counts, reviews_for
from .receipts import receipts_of
from .validation import NO_ANSWER, Proposal
from .warnings import cautions_of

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


class ProposalBody(BodySerializer):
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
        cautions = cautions_of(ReviewContext(review)) if review.status in Review.WAITING else []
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


# MERGED: Working reviews as a team: queues, claims, comments, the backlog, bulk decisions and
# receipts.

_CHANGED = {200: REVIEW, 400: ERROR, 409: ERROR}
_COMMENT = record(id=WHOLE, text=TEXT, author=TEXT, time=TIME)
_SIGNATURE = record(name=TEXT, at=TEXT, reason=TEXT)
_OUTCOME = one_of([outcome.value for outcome in WorkOutcome])
_CALL = record(
    tool=TEXT,
    proposed=MAP,
    verdict=TEXT,
    allowed=maybe(record(name=TEXT, args=MAP)),
    outcome=_OUTCOME,
    earlier=many(_OUTCOME),
    executed=maybe(MAP),
    result=ANY,
    result_by_hand=FLAG,
)
_UNFINISHED = many(record(name=TEXT, outcome=_OUTCOME))
_ENTRY = record(
    did=TEXT,
    by=_SIGNATURE,
    answer=ANY,
    edits=MAP,
    results=many(MAP),
    voided=FLAG,
    run=maybe(WHOLE),
    status=TEXT,
    error=TEXT,
    unfinished=_UNFINISHED,
    settled_by=maybe(_SIGNATURE),
    took_effect=maybe(FLAG),
)
_RECEIPT = record(
    run=WHOLE,
    proposed=ANY,
    shown=MAP,
    action=TEXT,
    answer=ANY,
    edits=MAP,
    decided_by=_SIGNATURE,
    first_approval=maybe(_SIGNATURE),
    stored=FLAG,
    stored_answer=ANY,
    confirmed=FLAG,
    calls=many(_CALL),
    status=TEXT,
    ran=many(TEXT),
    changed_fields=many(TEXT),
    unfinished=_UNFINISHED,
    tried_before=FLAG,
    ran_twice=maybe(TEXT),
    history=many(_ENTRY),
)


class ClaimBody(BodySerializer):
    take_over = serializers.BooleanField(default=False, help_text="Even if a colleague holds it.")


class AssignmentBody(BodySerializer):
    to = serializers.CharField(help_text="A user's name.")


class CommentBody(BodySerializer):
    text = serializers.CharField()


class DismissalBody(BodySerializer):
    reason = serializers.CharField(default="", allow_blank=True)


class BulkDecisionBody(BodySerializer):
    reviews = serializers.ListField(
        child=serializers.IntegerField(min_value=1, max_value=2**63 - 1), max_length=MAX_ITEMS
    )
    verdict = serializers.ChoiceField(["approve", "reject"])
    reason = serializers.CharField()


def _all(results: list[Any]) -> Response:
    return Response({"results": results, "next": None})


class Queues(View):
    @extend_schema(
        responses={
            200: page_of(record(name=TEXT, title=TEXT, waiting=WHOLE, overdue=WHOLE, own=FLAG))
        }
    )
    def get(self, request: Request) -> Response:
        """Each queue with its counts. The general queue is named `-`."""
        return _all([asdict(queue) for queue in queue_counts(self.actor)])


class Claim(ReviewView):
    needs = Permission.DECIDE

    @extend_schema(request=ClaimBody, responses=_CHANGED)
    def post(self, request: Request, id: int) -> Response:
        """Claim a review, or extend your claim."""
        review, body = self.review(id), self.read(ClaimBody, request.data)
        return Response(show_review(claims.claim_review(actor=self.actor, review=review, **body)))

    @extend_schema(request=None, responses=_CHANGED)
    def delete(self, request: Request, id: int) -> Response:
        """End its claim or assignment."""
        return Response(show_review(claims.release(actor=self.actor, review=self.review(id))))


class Assignment(ReviewView):
    needs = Permission.DECIDE

    @extend_schema(request=AssignmentBody, responses=_CHANGED)
    def post(self, request: Request, id: int) -> Response:
        """Assign a review to a person."""
        review, body = self.review(id), self.read(AssignmentBody, request.data)
        return Response(show_review(claims.assign(actor=self.actor, review=review, **body)))


class Dismissal(ReviewView):
    needs = Permission.DECIDE

    @extend_schema(request=DismissalBody, responses=_CHANGED)
    def post(self, request: Request, id: int) -> Response:
        """Take a review of the backlog out of the queue. Its thread stays paused."""
        review, body = self.review(id), self.read(DismissalBody, request.data)
        return Response(show_review(bulk.dismiss(actor=self.actor, review=review, **body)))

    @extend_schema(request=None, responses=_CHANGED)
    def delete(self, request: Request, id: int) -> Response:
        """Put it back."""
        return Response(show_review(bulk.restore(actor=self.actor, review=self.review(id))))


def _show_comment(comment: Comment, review: Review) -> dict[str, Any]:
    text = masked_text(comment.text, review.thread.source)
    return {
        "id": comment.pk,
        "text": text,
        "author": comment.actor_name,
        "time": comment.created_at,
    }


class Comments(ReviewView):
    @extend_schema(responses={200: page_of(_COMMENT)})
    def get(self, request: Request, id: int) -> Response:
        """The comments on a review."""
        review = self.review(id)
        return self.page(review.comments.all(), lambda found: _show_comment(found, review), "id")

    @extend_schema(request=CommentBody, responses={201: _COMMENT, 400: ERROR})
    def post(self, request: Request, id: int) -> Response:
        """Add a comment to a review."""
        review, body = self.review(id), self.read(CommentBody, request.data)
        made = claims.comment(actor=self.actor, review=review, **body)
        return Response(_show_comment(made, review), 201)


class Receipts(ReviewView):
    @extend_schema(responses={200: page_of(_RECEIPT)})
    def get(self, request: Request, id: int) -> Response:
        """One for each decision: what was proposed, shown, edited and executed."""
        review = self.review(id)
        return _all([receipt.as_json() for receipt in receipts_of(review.thread, review)])


class Bulk(View):
    needs = Permission.DECIDE

    @extend_schema(
        request=BulkDecisionBody,
        responses={
            202: page_of(record(review=WHOLE, run=maybe(record(id=WHOLE)), error=maybe(TEXT))),
            400: ERROR,
        },
    )
    def post(self, request: Request) -> Response:
        """Approve or reject like reviews as they stand. Each has a result of its own."""
        body = self.read(BulkDecisionBody, request.data)
        keys = set(body.pop("reviews"))
        reviews = list(reviews_for(self.actor).filter(pk__in=keys))
        if missing := keys - {review.pk for review in reviews}:
            raise Invalid(f"No review has the ID {min(missing)}.", field="reviews")
        results = [
            {
                "review": found.review.pk,
                "run": found.run and {"id": found.run.pk},
                "error": found.error or None,
            }
            for found in decide_alike(actor=self.actor, items=list(map(BulkItem, reviews)), **body)
        ]
        return Response({"results": results, "next": None}, 202)
