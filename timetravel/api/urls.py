from django.urls import path

from . import audit, insights, investigating, logs, push, reviews, runs, sources, threads

urlpatterns = [
    path("threads/", threads.Threads.as_view()),
    path("threads/<int:id>/", threads.OneThread.as_view()),
    path("threads/<int:id>/checkpoints/", threads.Checkpoints.as_view()),
    path("threads/<int:id>/state/", threads.State.as_view()),
    path("threads/<int:id>/diff/", threads.Diff.as_view()),
    path("threads/<int:id>/graph/", threads.ThreadGraph.as_view()),
    path("threads/<int:id>/findings/", investigating.Findings.as_view()),
    path("threads/<int:id>/find/", investigating.Find.as_view()),
    path("threads/<int:id>/notes/", investigating.Notes.as_view()),
    path("threads/<int:id>/complaint/", investigating.ComplaintMark.as_view()),
    path("reviews/", reviews.Reviews.as_view()),
    path("reviews/<int:id>/", reviews.OneReview.as_view()),
    path("reviews/<int:id>/decision/", reviews.Decide.as_view()),
    path("reviews/<int:id>/preview/", reviews.Preview.as_view()),
    path("runs/", runs.Runs.as_view()),
    path("runs/<int:id>/", runs.OneRun.as_view()),
    path("runs/<int:id>/cancel/", runs.Cancel.as_view()),
    path("runs/<int:id>/settle/", runs.Settle.as_view()),
    path("audit/", audit.Audit.as_view()),
    path("sources/", sources.Sources.as_view()),
    path("graphs/", sources.Graphs.as_view()),
    path("push/", push.Push.as_view()),
    *logs.urlpatterns,
    *insights.urlpatterns,
]
