"""The pages and API routes of runs."""

from django.urls import path

from timetravel.accounts.permissions import Permission

from . import api, views
from .live_actions import api as action_api
from .live_actions import views as action_views

urlpatterns = [
    path("runs/<int:key>/", views.run_page, name="run"),
    path("runs/<int:key>/cancel/", views.cancel_as_reviewer, name="run-cancel"),
    path("runs/<int:key>/settle/", views.settle_as_reviewer, name="run-settle"),
    path("operations/<int:key>/", views.run_page, name="operation"),
    path("operations/<int:key>/cancel/", views.cancel_as_operator, name="operation-cancel"),
    path("operations/<int:key>/settle/", views.settle_as_operator, name="operation-settle"),
    path("operations/previews/<int:key>/", action_views.preview_result, name="operation-preview"),
    path("threads/<int:key>/operate/", action_views.operate_page, name="operate"),
    path("threads/<int:key>/operate/preview/", action_views.start_preview, name="operate-preview"),
    path(
        "threads/<int:key>/operate/approval/", action_views.approval_page, name="operation-approval"
    ),
    path("threads/<int:key>/recover/", action_views.recovery_page, name="recover"),
    path("retries/", action_views.retry_page, name="bulk-retries"),
    path("retries/<int:key>/", action_views.retry_results, name="bulk-retry"),
    path("graphs/reload/", views.reload, name="graphs-reload"),
    path("graphs/<path:name>/setup/", views.setup_page, name="graph-setup"),
]

# Who may cancel or settle depends on the kind of run, so the routes ask for the least.
_LEAST = Permission.PREVIEW

api_urlpatterns = [
    path("runs/", api.RunViewSet.as_view({"get": "list"})),
    path("runs/<int:id>/", api.RunViewSet.as_view({"get": "retrieve"})),
    path("runs/<int:id>/cancel/", api.RunViewSet.as_view({"post": "cancel"}, needs=_LEAST)),
    path("runs/<int:id>/settle/", api.RunViewSet.as_view({"post": "settle"}, needs=_LEAST)),
    path("feed/", api.FeedView.as_view()),
    path("feed/pending/", api.PendingView.as_view()),
    path("feed/runs/<int:id>/offer/", api.OfferView.as_view()),
    path("feed/runs/<int:id>/take/", api.TakeView.as_view()),
    path("feed/runs/<int:id>/refuse/", api.RefuseView.as_view()),
    path("feed/runs/<int:id>/report/", api.RunReportView.as_view()),
    path("threads/<int:id>/operations/", action_api.OperationViewSet.as_view({"get": "list"})),
    path("threads/<int:id>/operate/", action_api.OperateView.as_view()),
    path("threads/<int:id>/operate/preview/", action_api.ActionPreviewView.as_view()),
    path("threads/<int:id>/unfinished/", action_api.UnfinishedView.as_view()),
    path("threads/<int:id>/recover/", action_api.RecoverView.as_view()),
    path("retries/", action_api.RetriesView.as_view()),
    path("retries/<int:id>/", action_api.BulkRetryView.as_view()),
    path("graphs/", api.GraphViewSet.as_view({"get": "list"})),
    path("graphs/reload/", api.ReloadView.as_view()),
    path("graphs/<path:name>/setup/", api.GraphSetupView.as_view()),
]
