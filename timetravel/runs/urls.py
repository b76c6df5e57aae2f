from django.urls import path

from . import api, views
from .graphs import api as graphs_api
from .graphs import views as graphs_views
from .live_actions import api as live_actions_api
from .live_actions import views as live_actions_views

urlpatterns = [
    path("threads/<int:key>/recover/", live_actions_views.recovery_page, name="recover"),
    path("graphs/reload/", graphs_views.reload, name="graphs-reload"),
    path("graphs/<path:name>/setup/", graphs_views.setup_page, name="graph-setup"),
    path("threads/<int:key>/operate/", live_actions_views.operate_page, name="operate"),
    path("threads/<int:key>/operate/preview/", live_actions_views.preview, name="operate-preview"),
    path(
        "threads/<int:key>/operate/approval/",
        live_actions_views.approval_page,
        name="operation-approval",
    ),
    path(
        "operations/previews/<int:key>/",
        live_actions_views.preview_result,
        name="operation-preview",
    ),
    path("operations/<int:key>/", views.operation_page, name="operation"),
    path("operations/<int:key>/cancel/", views.operation_runs_cancel, name="operation-cancel"),
    path("operations/<int:key>/settle/", views.operation_runs_settle, name="operation-settle"),
    path("retries/", live_actions_views.choose, name="bulk-retries"),
    path("retries/<int:key>/", live_actions_views.results, name="bulk-retry"),
    path("runs/<int:key>/", views.run_page, name="run"),
    path("runs/<int:key>/cancel/", views.cancel, name="run-cancel"),
    path("runs/<int:key>/settle/", views.settle, name="run-settle"),
]

api_urlpatterns = [
    path("graphs/", graphs_api.GraphViewSet.as_view({"get": "list"})),
    path("feed/", api.Feed.as_view()),
    path("feed/pending/", api.PendingReviews.as_view()),
    path("feed/runs/<int:id>/offer/", api.Rehearse.as_view()),
    path("feed/runs/<int:id>/take/", api.Take.as_view()),
    path("feed/runs/<int:id>/refuse/", api.Refuse.as_view()),
    path("feed/runs/<int:id>/report/", api.Report.as_view()),
    path("graphs/reload/", graphs_api.Reload.as_view()),
    path("graphs/<path:name>/setup/", graphs_api.Setup.as_view()),
    path("threads/<int:id>/operations/", live_actions_api.Operations.as_view()),
    path("threads/<int:id>/operate/", live_actions_api.Operate.as_view()),
    path("threads/<int:id>/operate/preview/", live_actions_api.Preview.as_view()),
    path("retries/", live_actions_api.Retries.as_view()),
    path("retries/<int:id>/", live_actions_api.OneRetry.as_view()),
    path("threads/<int:id>/unfinished/", live_actions_api.Unfinished.as_view()),
    path("threads/<int:id>/recover/", live_actions_api.Recover.as_view()),
    path("runs/", api.Runs.as_view()),
    path("runs/<int:id>/", api.OneRun.as_view()),
    path("runs/<int:id>/cancel/", api.Cancel.as_view()),
    path("runs/<int:id>/settle/", api.Settle.as_view()),
]
