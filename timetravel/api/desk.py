"""Working reviews as a team: queues, claims, comments, the backlog, bulk decisions and receipts."""

from dataclasses import asdict
from typing import Any

from django.urls import path
from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from timetravel.access.masking import masked_text
from timetravel.access.permissions import Permission
from timetravel.errors import Invalid
from timetravel.models import Comment, Review
from timetravel.reviews import backlog, claims
from timetravel.reviews.attempts import Outcome
from timetravel.reviews.bulk import MAX_ITEMS, Item, decide_alike
from timetravel.reviews.receipts import receipts_of
from timetravel.reviews.worklist import queue_counts, reviews_for

from . import recovery
from .base import Strict, View
from .reviews import REVIEW, ReviewView, show_review
from .shapes import ANY, ERROR, FLAG, MAP, TEXT, TIME, WHOLE, many, maybe, one_of, page_of, record

_CHANGED = {200: REVIEW, 400: ERROR, 409: ERROR}
_COMMENT = record(id=WHOLE, text=TEXT, author=TEXT, time=TIME)
_SIGNATURE = record(name=TEXT, at=TEXT, reason=TEXT)
_OUTCOME = one_of([outcome.value for outcome in Outcome])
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


class ClaimBody(Strict):
    take_over = serializers.BooleanField(default=False, help_text="Even if a colleague holds it.")


class AssignmentBody(Strict):
    to = serializers.CharField(help_text="A user's name.")


class CommentBody(Strict):
    text = serializers.CharField()


class DismissalBody(Strict):
    reason = serializers.CharField(default="", allow_blank=True)


class BulkDecisionBody(Strict):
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
        return Response(show_review(claims.claim(actor=self.actor, review=review, **body)))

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
        return Response(show_review(backlog.dismiss(actor=self.actor, review=review, **body)))

    @extend_schema(request=None, responses=_CHANGED)
    def delete(self, request: Request, id: int) -> Response:
        """Put it back."""
        return Response(show_review(backlog.restore(actor=self.actor, review=self.review(id))))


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
            for found in decide_alike(actor=self.actor, items=list(map(Item, reviews)), **body)
        ]
        return Response({"results": results, "next": None}, 202)


urlpatterns = [
    path("queues/", Queues.as_view()),
    path("reviews/bulk/", Bulk.as_view()),
    path("reviews/<int:id>/claim/", Claim.as_view()),
    path("reviews/<int:id>/assignment/", Assignment.as_view()),
    path("reviews/<int:id>/dismissal/", Dismissal.as_view()),
    path("reviews/<int:id>/comments/", Comments.as_view()),
    path("reviews/<int:id>/receipts/", Receipts.as_view()),
    *recovery.urlpatterns,
]
