from django.urls import path

from timetravel.web import recovery

from . import bulk, previews, queue, team, together

urlpatterns = [
    path("reviews/", queue.queue, name="reviews"),
    path("reviews/count/", queue.count, name="review-count"),
    path("reviews/backlog/dismiss/", queue.dismiss_backlog, name="backlog-dismiss"),
    path("reviews/bulk/", bulk.bulk, name="review-bulk"),
    path("reviews/bulk/statuses/", bulk.statuses, name="review-statuses"),
    path("reviews/<int:key>/team/", team.team, name="review-team"),
    path("reviews/<int:key>/together/", together.together, name="review-together"),
    path("reviews/<int:key>/preview/", previews.preview, name="review-preview"),
    path("previews/<int:key>/", previews.preview_result, name="preview"),
    path("threads/<int:key>/recover/", recovery.recovery_page, name="recover"),
]
