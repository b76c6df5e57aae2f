"""The API's routes for reviews and queues."""

from django.db.models import QuerySet
from drf_spectacular.utils import extend_schema, extend_schema_view
from rest_framework.mixins import ListModelMixin
from rest_framework.request import Request

from timetravel.accounts.permissions import Permission
from timetravel.api import IDEMPOTENCY_KEY, View, ViewSet, replies, starts_run
from timetravel.errors import Invalid
from timetravel.models import Comment, Review
from timetravel.serializers import ReasonSerializer

from . import bulk, claims, serializers
from .actions import decide, request_preview
from .filters import ReviewFilter
from .queries import queue_counts, reviews_for
from .receipts import receipts_of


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
    serializer_class = serializers.ReviewSerializer
    filterset_class = ReviewFilter
    ordering = ["asked_at", "id"]

    def get_queryset(self) -> QuerySet[Review]:
        return reviews_for(self.actor)

    @replies(serializers.ReviewDetailSerializer)
    def retrieve(self, request: Request, id: int) -> object:
        """With what a reviewer would be warned of, and the first of two approvals."""
        return self.review(id)


@extend_schema_view(list=extend_schema(description="The comments on a review."))
class CommentViewSet(ListModelMixin, _ReviewView, ViewSet):
    queryset = Comment.objects.none()
    serializer_class = serializers.CommentSerializer
    ordering = ["id"]

    def get_queryset(self) -> QuerySet[Comment]:
        return self.review(self.kwargs["id"]).comments.all()

    @replies(serializers.CommentSerializer, 201, body=serializers.CommentBodySerializer)
    def create(self, request: Request, id: int) -> object:
        """Add a comment to a review."""
        return claims.comment(actor=self.actor, review=self.review(id), **self.body)


class DecisionView(_ReviewView):
    needs = Permission.DECIDE

    @starts_run(body=serializers.DecisionBodySerializer, parameters=[IDEMPOTENCY_KEY])
    def post(self, request: Request, id: int) -> object:
        """Decide a review, and queue the run that carries the decision out.

        `run` is null while a second approval is awaited.
        """
        review, body = self.review(id), self.body
        run = decide(
            actor=self.actor,
            review=review,
            proposal=serializers.proposal_in(body),
            reason=body["reason"] or "",
            checkpoint_id=body.get("checkpoint_id"),
            confirm_repeat=body["confirm_repeat"],
            idempotency_key=self.idempotency_key,
        )
        return {"run": run}


class ReviewPreviewView(_ReviewView):
    needs = Permission.PREVIEW

    @starts_run(body=serializers.ProposalBodySerializer)
    def post(self, request: Request, id: int) -> object:
        """Rehearse a decision on a scratch copy. The run's `result.rehearsal` has the outcome."""
        review, proposal = self.review(id), serializers.proposal_in(self.body)
        return {"run": request_preview(actor=self.actor, review=review, proposal=proposal)}


class ReviewClaimView(_ReviewView):
    needs = Permission.DECIDE

    @replies(serializers.ReviewSerializer, body=serializers.ClaimBodySerializer, errors=[409])
    def post(self, request: Request, id: int) -> object:
        """Claim a review, or extend your claim."""
        return claims.claim_review(actor=self.actor, review=self.review(id), **self.body)

    @replies(serializers.ReviewSerializer, errors=[400, 409])
    def delete(self, request: Request, id: int) -> object:
        """End its claim or assignment."""
        return claims.release(actor=self.actor, review=self.review(id))


class AssignmentView(_ReviewView):
    needs = Permission.DECIDE

    @replies(serializers.ReviewSerializer, body=serializers.AssignmentBodySerializer, errors=[409])
    def post(self, request: Request, id: int) -> object:
        """Assign a review to a person."""
        return claims.assign(actor=self.actor, review=self.review(id), **self.body)


class DismissalView(_ReviewView):
    needs = Permission.DECIDE

    @replies(serializers.ReviewSerializer, body=ReasonSerializer, errors=[409])
    def post(self, request: Request, id: int) -> object:
        """Take a review of the backlog out of the queue. Its thread stays paused."""
        return bulk.dismiss(actor=self.actor, review=self.review(id), **self.body)

    @replies(serializers.ReviewSerializer, errors=[400, 409])
    def delete(self, request: Request, id: int) -> object:
        """Put it back."""
        return bulk.restore(actor=self.actor, review=self.review(id))


class ReceiptListView(_ReviewView):
    @replies(serializers.ReceiptListSerializer)
    def get(self, request: Request, id: int) -> object:
        """One for each decision: what was proposed, shown, edited and executed."""
        review = self.review(id)
        return {"results": receipts_of(review.thread, review)}


class QueueListView(View):
    @replies(serializers.QueueListSerializer)
    def get(self, request: Request) -> object:
        """Each queue with its counts. The general queue is named `-`."""
        return {"results": queue_counts(self.actor)}


class BulkDecisionView(View):
    needs = Permission.DECIDE

    @replies(serializers.BulkResultListSerializer, 202, body=serializers.BulkDecisionBodySerializer)
    def post(self, request: Request) -> object:
        """Approve or reject like reviews as they stand. Each has a result of its own."""
        keys = set(self.body["reviews"])
        reviews = list(reviews_for(self.actor).filter(pk__in=keys))
        if missing := keys - {review.pk for review in reviews}:
            raise Invalid(f"No review has the ID {min(missing)}.", field="reviews")
        items = list(map(bulk.BulkItem, reviews))
        results = bulk.decide_alike(
            actor=self.actor, items=items, choice=self.body["verdict"], reason=self.body["reason"]
        )
        return {"results": results}
