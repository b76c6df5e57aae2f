"""The API's routes for reviews and queues."""

from django.db.models import QuerySet
from drf_spectacular.utils import extend_schema, extend_schema_view
from rest_framework.mixins import ListModelMixin
from rest_framework.request import Request
from rest_framework.response import Response

from timetravel.accounts.permissions import Permission
from timetravel.api import IDEMPOTENCY_KEY, View, ViewSet, accepted
from timetravel.errors import Invalid
from timetravel.models import Comment, Review
from timetravel.serializers import ACCEPTED, REFUSALS, ErrorSerializer

from . import bulk, claims, serializers
from .actions import decide, request_preview
from .filters import ReviewFilter
from .queries import queue_counts, reviews_for
from .receipts import receipts_of
from .serializers import CommentSerializer, ReviewSerializer, proposal_in

_CHANGED = {200: ReviewSerializer, **REFUSALS}


class _ReviewView(View):
    def review(self, key: int) -> Review:
        """The review, if the route's permission is given on its source."""
        review = reviews_for(self.actor).get(pk=key)
        self.thread(review.thread_id)
        return review


@extend_schema_view(
    list=extend_schema(operation_id="reviews_list", description="Reviews, oldest first.")
)
class ReviewViewSet(ListModelMixin, _ReviewView, ViewSet):
    queryset = Review.objects.none()
    serializer_class = ReviewSerializer
    filterset_class = ReviewFilter
    ordering = ["asked_at", "id"]

    def get_queryset(self) -> QuerySet[Review]:
        return reviews_for(self.actor)

    @extend_schema(responses=serializers.ReviewDetailSerializer)
    def retrieve(self, request: Request, id: int) -> Response:
        """With what a reviewer would be warned of, and the first of two approvals."""
        return Response(serializers.ReviewDetailSerializer(self.review(id)).data)


@extend_schema_view(list=extend_schema(description="The comments on a review."))
class CommentViewSet(ListModelMixin, _ReviewView, ViewSet):
    queryset = Comment.objects.none()
    serializer_class = CommentSerializer
    ordering = ["id"]

    def get_queryset(self) -> QuerySet[Comment]:
        return self.review(self.kwargs["id"]).comments.all()

    @extend_schema(
        request=serializers.CommentBodySerializer,
        responses={201: CommentSerializer, 400: ErrorSerializer},
    )
    def create(self, request: Request, id: int) -> Response:
        """Add a comment to a review."""
        review, body = self.review(id), self.read(serializers.CommentBodySerializer, request.data)
        made = claims.comment(actor=self.actor, review=review, **body)
        return Response(CommentSerializer(made).data, 201)


class DecisionView(_ReviewView):
    needs = Permission.DECIDE

    @extend_schema(
        request=serializers.DecisionBodySerializer, parameters=[IDEMPOTENCY_KEY], responses=ACCEPTED
    )
    def post(self, request: Request, id: int) -> Response:
        """Decide a review, and queue the run that carries the decision out.

        `run` is null while a second approval is awaited.
        """
        review, body = self.review(id), self.read(serializers.DecisionBodySerializer, request.data)
        run = decide(
            actor=self.actor,
            review=review,
            proposal=proposal_in(body),
            reason=body["reason"] or "",
            checkpoint_id=body.get("checkpoint_id"),
            confirm_repeat=body["confirm_repeat"],
            idempotency_key=self.idempotency_key,
        )
        return accepted(run)


class ReviewPreviewView(_ReviewView):
    needs = Permission.PREVIEW

    @extend_schema(request=serializers.ProposalBodySerializer, responses=ACCEPTED)
    def post(self, request: Request, id: int) -> Response:
        """Rehearse a decision on a scratch copy. The run's `result.rehearsal` has the outcome."""
        review, body = self.review(id), self.read(serializers.ProposalBodySerializer, request.data)
        return accepted(
            request_preview(actor=self.actor, review=review, proposal=proposal_in(body))
        )


class ReviewClaimView(_ReviewView):
    needs = Permission.DECIDE

    @extend_schema(request=serializers.ClaimBodySerializer, responses=_CHANGED)
    def post(self, request: Request, id: int) -> Response:
        """Claim a review, or extend your claim."""
        review, body = self.review(id), self.read(serializers.ClaimBodySerializer, request.data)
        return _changed(claims.claim_review(actor=self.actor, review=review, **body))

    @extend_schema(request=None, responses=_CHANGED)
    def delete(self, request: Request, id: int) -> Response:
        """End its claim or assignment."""
        return _changed(claims.release(actor=self.actor, review=self.review(id)))


class AssignmentView(_ReviewView):
    needs = Permission.DECIDE

    @extend_schema(request=serializers.AssignmentBodySerializer, responses=_CHANGED)
    def post(self, request: Request, id: int) -> Response:
        """Assign a review to a person."""
        review, body = (
            self.review(id),
            self.read(serializers.AssignmentBodySerializer, request.data),
        )
        return _changed(claims.assign(actor=self.actor, review=review, **body))


class DismissalView(_ReviewView):
    needs = Permission.DECIDE

    @extend_schema(request=serializers.DismissalBodySerializer, responses=_CHANGED)
    def post(self, request: Request, id: int) -> Response:
        """Take a review of the backlog out of the queue. Its thread stays paused."""
        review, body = self.review(id), self.read(serializers.DismissalBodySerializer, request.data)
        return _changed(bulk.dismiss(actor=self.actor, review=review, **body))

    @extend_schema(request=None, responses=_CHANGED)
    def delete(self, request: Request, id: int) -> Response:
        """Put it back."""
        return _changed(bulk.restore(actor=self.actor, review=self.review(id)))


class ReceiptListView(_ReviewView):
    @extend_schema(responses=serializers.ReceiptListSerializer)
    def get(self, request: Request, id: int) -> Response:
        """One for each decision: what was proposed, shown, edited and executed."""
        review = self.review(id)
        return Response(
            serializers.ReceiptListSerializer({"results": receipts_of(review.thread, review)}).data
        )


class QueueListView(View):
    @extend_schema(responses=serializers.QueueListSerializer)
    def get(self, request: Request) -> Response:
        """Each queue with its counts. The general queue is named `-`."""
        return Response(serializers.QueueListSerializer({"results": queue_counts(self.actor)}).data)


class BulkDecisionView(View):
    needs = Permission.DECIDE

    @extend_schema(
        request=serializers.BulkDecisionBodySerializer,
        responses={202: serializers.BulkResultListSerializer, 400: ErrorSerializer},
    )
    def post(self, request: Request) -> Response:
        """Approve or reject like reviews as they stand. Each has a result of its own."""
        body = self.read(serializers.BulkDecisionBodySerializer, request.data)
        keys = set(body["reviews"])
        reviews = list(reviews_for(self.actor).filter(pk__in=keys))
        if missing := keys - {review.pk for review in reviews}:
            raise Invalid(f"No review has the ID {min(missing)}.", field="reviews")
        items = list(map(bulk.BulkItem, reviews))
        results = bulk.decide_alike(
            actor=self.actor, items=items, choice=body["verdict"], reason=body["reason"]
        )
        return Response(serializers.BulkResultListSerializer({"results": results}).data, 202)


def _changed(review: Review) -> Response:
    return Response(ReviewSerializer(review).data)
