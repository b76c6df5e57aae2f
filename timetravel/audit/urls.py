from django.urls import path

from . import api, views
from .retention import api as retention_api
from .retention import views as retention_views

urlpatterns = [
    path("audit/export/", views.export, name="audit-export"),
    path("audit/head/", views.head, name="audit-head"),
    path("audit/import/", views.take_in, name="bundle-import"),
    path("threads/<int:key>/evidence/", views.overview, name="evidence"),
    path(
        "threads/<int:key>/evidence/acknowledge/",
        views.acknowledgement,
        name="evidence-acknowledge",
    ),
    path("threads/<int:key>/evidence/report/", views.report, name="evidence-report"),
    path("threads/<int:key>/evidence/bundle/", views.bundle, name="evidence-bundle"),
    path("retention/", retention_views.overview, name="retention"),
    path("retention/round/", retention_views.run_round, name="retention-round"),
    path("retention/erase/", retention_views.erase_key, name="erase-key"),
    path(
        "sources/<int:key>/deletions/erase/", retention_views.erase_deleted, name="deletions-erase"
    ),
    path("sources/<int:key>/deletions/keep/", retention_views.keep_deleted, name="deletions-keep"),
    path("holds/", retention_views.hold_list, name="holds"),
    path("holds/<int:key>/lift/", retention_views.lift, name="hold-lift"),
    path("threads/<int:key>/holds/", retention_views.thread_holds, name="thread-holds"),
    path("threads/<int:key>/erase/", retention_views.erase_thread, name="thread-erase"),
    path("audit/", views.trail, name="audit"),
    path("audit/verify/", views.check, name="audit-verify"),
]

api_urlpatterns = [
    path("audit/export/", api.AuditExport.as_view()),
    path("audit/head/", api.AuditHead.as_view()),
    path("threads/<int:id>/seals/", api.Seals.as_view()),
    path("threads/<int:id>/acknowledgements/", api.Acknowledgements.as_view()),
    path("threads/<int:id>/bundle/", api.Bundle.as_view()),
    path("retention/", retention_api.Standing.as_view()),
    path("retention/rounds/", retention_api.Rounds.as_view()),
    path("retention/compactions/", retention_api.Compactions.as_view()),
    path("holds/", retention_api.Holds.as_view()),
    path("holds/<int:id>/lift/", retention_api.Lifting.as_view()),
    path("threads/<int:id>/holds/", retention_api.ThreadHolds.as_view()),
    path("threads/<int:id>/erasure/", retention_api.ThreadErasure.as_view()),
    path("erasures/", retention_api.KeyErasure.as_view()),
    path("audit/", api.Audit.as_view()),
]
