from django.urls import path

from . import api
from .views import detail as detail_views
from .views import queue as queue_views

urlpatterns = [
    path("reviews/", queue_views.queue, name="reviews"),
    path("reviews/count/", queue_views.count, name="review-count"),
    path("reviews/backlog/dismiss/", queue_views.dismiss_backlog, name="backlog-dismiss"),
    path("reviews/bulk/", queue_views.bulk, name="review-bulk"),
    path("reviews/bulk/statuses/", queue_views.statuses, name="review-statuses"),
    path("reviews/<int:key>/team/", detail_views.team, name="review-team"),
    path("reviews/<int:key>/together/", detail_views.together, name="review-together"),
    path("reviews/<int:key>/preview/", detail_views.preview, name="review-preview"),
    path("previews/<int:key>/", detail_views.preview_result, name="preview"),
    path("reviews/<int:key>/", detail_views.review_page, name="review"),
]

api_urlpatterns = [
    path("queues/", api.Queues.as_view()),
    path("reviews/bulk/", api.Bulk.as_view()),
    path("reviews/<int:id>/claim/", api.Claim.as_view()),
    path("reviews/<int:id>/assignment/", api.Assignment.as_view()),
    path("reviews/<int:id>/dismissal/", api.Dismissal.as_view()),
    path("reviews/<int:id>/comments/", api.Comments.as_view()),
    path("reviews/<int:id>/receipts/", api.Receipts.as_view()),
    path("reviews/", api.Reviews.as_view()),
    path("reviews/<int:id>/", api.OneReview.as_view()),
    path("reviews/<int:id>/decision/", api.Decide.as_view()),
    path("reviews/<int:id>/preview/", api.Preview.as_view()),
]
