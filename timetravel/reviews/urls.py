"""The pages and API routes of reviews."""

from django.urls import path

from . import api
from .views import detail, queue

urlpatterns = [
    path("reviews/", queue.queue, name="reviews"),
    path("reviews/count/", queue.count, name="review-count"),
    path("reviews/backlog/dismiss/", queue.dismiss_backlog, name="backlog-dismiss"),
    path("reviews/bulk/", queue.bulk_page, name="review-bulk"),
    path("reviews/bulk/statuses/", queue.statuses, name="review-statuses"),
    path("reviews/<int:key>/team/", detail.team, name="review-team"),
    path("reviews/<int:key>/together/", queue.together, name="review-together"),
    path("reviews/<int:key>/preview/", detail.preview, name="review-preview"),
    path("previews/<int:key>/", detail.preview_result, name="preview"),
    path("reviews/<int:key>/", detail.review_page, name="review"),
]

api_urlpatterns = [
    path("queues/", api.QueueListView.as_view()),
    path("reviews/bulk/", api.BulkDecisionView.as_view()),
    path("reviews/<int:id>/claim/", api.ReviewClaimView.as_view()),
    path("reviews/<int:id>/assignment/", api.AssignmentView.as_view()),
    path("reviews/<int:id>/dismissal/", api.DismissalView.as_view()),
    path(
        "reviews/<int:id>/comments/", api.CommentViewSet.as_view({"get": "list", "post": "create"})
    ),
    path("reviews/<int:id>/receipts/", api.ReceiptListView.as_view()),
    path("reviews/", api.ReviewViewSet.as_view({"get": "list"})),
    path("reviews/<int:id>/", api.ReviewViewSet.as_view({"get": "retrieve"})),
    path("reviews/<int:id>/decision/", api.DecisionView.as_view()),
    path("reviews/<int:id>/preview/", api.ReviewPreviewView.as_view()),
]
