from django.urls import path

from . import api
from .logs import api as logs_api
from .logs import views as logs_views
from .views import detail as detail_views
from .views import list as list_views

urlpatterns = [
    path("logs/upload/", logs_views.upload, name="log-upload"),
    path("log-imports/<int:key>/undo/", logs_views.undo, name="log-import-undo"),
    path("threads/<int:key>/reveal/", detail_views.reveal, name="thread-reveal"),
    path("", list_views.home, name="home"),
    path("threads/", list_views.thread_list, name="threads"),
    path("threads/<int:key>/", detail_views.thread_page, name="thread"),
    path("threads/<int:key>/graph/", detail_views.set_graph, name="thread-graph"),
    path("threads/<int:key>/notes/", detail_views.annotate, name="thread-notes"),
]

api_urlpatterns = [
    path("threads/<int:id>/reveal/", api.Reveal.as_view()),
    path("threads/<int:id>/conversation/", api.ThreadConversation.as_view()),
    path("threads/<int:id>/blame/", api.ThreadBlame.as_view()),
    path("threads/<int:id>/diagram/", api.ThreadDiagram.as_view()),
    path("threads/<int:id>/logs/", logs_api.ThreadLogs.as_view()),
    path("logs/", logs_api.Logs.as_view()),
    path("log-imports/", logs_api.Imports.as_view()),
    path("log-imports/<int:id>/undo/", logs_api.ImportUndoing.as_view()),
    path("otlp/v1/logs", logs_api.OtlpLogs.as_view()),
    path("threads/", api.Threads.as_view()),
    path("threads/<int:id>/", api.OneThread.as_view()),
    path("threads/<int:id>/checkpoints/", api.Checkpoints.as_view()),
    path("threads/<int:id>/state/", api.State.as_view()),
    path("threads/<int:id>/diff/", api.Diff.as_view()),
    path("threads/<int:id>/graph/", api.ThreadGraph.as_view()),
    path("threads/<int:id>/findings/", api.Findings.as_view()),
    path("threads/<int:id>/find/", api.Find.as_view()),
    path("threads/<int:id>/notes/", api.Notes.as_view()),
    path("threads/<int:id>/complaint/", api.ComplaintMark.as_view()),
]
