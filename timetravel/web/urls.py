from django.urls import path

from . import account, annotating, audit, docs, errors, logs, reviews, runs, sources, steps, threads

urlpatterns = [
    path("", threads.home, name="home"),
    path("threads/", threads.thread_list, name="threads"),
    path("threads/<int:key>/", steps.thread_page, name="thread"),
    path("threads/<int:key>/graph/", annotating.set_graph, name="thread-graph"),
    path("threads/<int:key>/notes/", annotating.annotate, name="thread-notes"),
    path("reviews/", reviews.queue, name="reviews"),
    path("reviews/<int:key>/", reviews.review_page, name="review"),
    path("reviews/<int:key>/preview/", reviews.preview, name="review-preview"),
    path("previews/<int:key>/", reviews.preview_result, name="preview"),
    path("runs/<int:key>/", runs.run_page, name="run"),
    path("runs/<int:key>/cancel/", runs.cancel, name="run-cancel"),
    path("runs/<int:key>/settle/", runs.settle, name="run-settle"),
    path("audit/", audit.trail, name="audit"),
    path("audit/verify/", audit.check, name="audit-verify"),
    path("sources/", sources.source_list, name="sources"),
    path("sources/add/", sources.add, name="source-add"),
    path("sources/upload/", sources.upload, name="source-upload"),
    path("sources/<int:key>/", sources.change, name="source-change"),
    *logs.urlpatterns,
    path("account/", account.account, name="account"),
    path("sign-in/", account.sign_in, name="sign-in"),
    path("sign-in/<str:secret>/", account.sign_in_link, name="sign-in-link"),
    path("sign-out/", account.sign_out, name="sign-out"),
    path("api/v1/docs/", docs.api_docs, name="api-docs"),
    path("api/v1/schema/", docs.schema, name="api-schema"),
    path("healthz", errors.healthz, name="healthz"),
]
