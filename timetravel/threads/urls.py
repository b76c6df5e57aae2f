"""The addresses of the pages and API routes for threads and logs."""

from django.urls import path

from . import api
from .views import detail, logs, notes
from .views import list as list_views

urlpatterns = [
    path("", list_views.home, name="home"),
    path("threads/", list_views.thread_list, name="threads"),
    path("threads/<int:key>/", detail.thread_page, name="thread"),
    path("threads/<int:key>/reveal/", detail.reveal, name="thread-reveal"),
    path("threads/<int:key>/graph/", detail.set_graph, name="thread-graph"),
    path("threads/<int:key>/notes/", notes.annotate, name="thread-notes"),
    path("notes/<int:key>/", notes.note_page, name="note"),
    path("logs/upload/", logs.upload, name="log-upload"),
    path("log-imports/<int:key>/undo/", logs.undo, name="log-import-undo"),
]

api_urlpatterns = [
    path("threads/", api.ThreadViewSet.as_view({"get": "list"})),
    path("threads/<int:id>/", api.ThreadViewSet.as_view({"get": "retrieve"})),
    path("threads/<int:id>/reveal/", api.RevealView.as_view()),
    path("threads/<int:id>/conversation/", api.ConversationView.as_view()),
    path("threads/<int:id>/blame/", api.BlameView.as_view()),
    path("threads/<int:id>/diagram/", api.DiagramView.as_view()),
    path("threads/<int:id>/checkpoints/", api.CheckpointViewSet.as_view({"get": "list"})),
    path("threads/<int:id>/state/", api.StateView.as_view()),
    path("threads/<int:id>/diff/", api.DiffView.as_view()),
    path("threads/<int:id>/graph/", api.ThreadGraphView.as_view()),
    path("threads/<int:id>/findings/", api.FindingsView.as_view()),
    path("threads/<int:id>/find/", api.FindStepsView.as_view()),
    path("threads/<int:id>/notes/", api.NoteViewSet.as_view({"get": "list", "post": "create"})),
    path("notes/<int:id>/", api.NoteView.as_view()),
    path("threads/<int:id>/complaint/", api.ComplaintView.as_view()),
    path("threads/<int:id>/logs/", api.LogLineViewSet.as_view({"get": "list"})),
    path("logs/", api.LogsView.as_view()),
    path("log-imports/", api.LogImportViewSet.as_view({"get": "list"})),
    path("log-imports/<int:id>/undo/", api.LogImportViewSet.as_view({"post": "undo"})),
    path("otlp/v1/logs", api.OtlpLogsView.as_view()),
]
