"""The routes of the audit trail, bundles and views."""

from django.urls import path

from . import api, views

urlpatterns = [
    path("audit/", views.trail, name="audit"),
    path("audit/verify/", views.verify, name="audit-verify"),
    path("audit/export/", views.export, name="audit-export"),
    path("audit/head/", views.head, name="audit-head"),
    path("audit/import/", views.bundle_import, name="bundle-import"),
    path("threads/<int:key>/evidence/", views.overview, name="evidence"),
    path("threads/<int:key>/evidence/acknowledge/", views.explain, name="evidence-acknowledge"),
    path("threads/<int:key>/evidence/report/", views.report, name="evidence-report"),
    path("threads/<int:key>/evidence/bundle/", views.bundle, name="evidence-bundle"),
    path("retention/", views.retention_overview, name="retention"),
    path("retention/round/", views.run_round, name="retention-round"),
    path("retention/erase/", views.erase_key, name="erase-key"),
    path("sources/<int:key>/deletions/erase/", views.erase_deleted, name="deletions-erase"),
    path("sources/<int:key>/deletions/keep/", views.keep_deleted, name="deletions-keep"),
    path("holds/", views.hold_list, name="holds"),
    path("holds/<int:key>/lift/", views.lift, name="hold-lift"),
    path("threads/<int:key>/holds/", views.thread_holds, name="thread-holds"),
    path("threads/<int:key>/erase/", views.erase_thread, name="thread-erase"),
]

api_urlpatterns = [
    path("audit/", api.AuditEntryViewSet.as_view({"get": "list"})),
    path("audit/export/", api.AuditExportView.as_view()),
    path("audit/head/", api.AuditHeadView.as_view()),
    path("threads/<int:id>/seals/", api.SealViewSet.as_view({"get": "retrieve"})),
    path("threads/<int:id>/acknowledgements/", api.SealViewSet.as_view({"post": "acknowledge"})),
    path("threads/<int:id>/bundle/", api.BundleView.as_view()),
    path("retention/", api.RetentionViewSet.as_view({"get": "retrieve"})),
    path("retention/rounds/", api.RetentionViewSet.as_view({"post": "run_round"})),
    path("retention/compactions/", api.RetentionViewSet.as_view({"post": "compact"})),
    path("holds/", api.HoldViewSet.as_view({"get": "list"})),
    path("holds/<int:id>/lift/", api.HoldViewSet.as_view({"post": "lift"})),
    path("threads/<int:id>/holds/", api.HoldViewSet.as_view({"post": "create"})),
    path("threads/<int:id>/erasure/", api.ErasureViewSet.as_view({"post": "of_thread"})),
    path("erasures/", api.ErasureViewSet.as_view({"post": "of_key"})),
]
