"""The pages and API routes of experiments and suites."""

from typing import Any

from django.urls import path

from . import api, views
from .suites import views as suites_views

_DETAIL: Any = {"get": "retrieve", "delete": "destroy"}

urlpatterns = [
    path("experiments/", views.experiment_list, name="experiments"),
    path("experiments/<int:key>/", views.experiment_page, name="experiment"),
    path("experiments/<int:key>/continue/", views.go_on, name="experiment-continue"),
    path("experiments/<int:key>/cancel/", views.cancel, name="experiment-cancel"),
    path("experiments/<int:key>/delete/", views.delete, name="experiment-delete"),
    path("experiments/compare/", views.compare_page, name="compare"),
    path("experiments/previews/<int:key>/", views.preview_result, name="fork-preview-result"),
    path("threads/<int:key>/fork/", views.fork_page, name="fork"),
    path("threads/<int:key>/fork/preview/", views.preview, name="fork-preview"),
    path("suites/", suites_views.suite_list, name="suites"),
    path("suites/from-search/", suites_views.from_search, name="suite-from-search"),
    path("suites/<int:key>/", suites_views.suite_page, name="suite"),
    path("suites/<int:key>/run/", suites_views.run, name="suite-start"),
    path("suites/<int:key>/export/", suites_views.export, name="suite-export"),
    path("suites/<int:key>/delete/", suites_views.delete, name="suite-delete"),
    path("threads/<int:key>/case/", suites_views.new_case, name="new-case"),
    path("cases/<int:key>/", suites_views.case_page, name="case"),
    path("cases/<int:key>/delete/", suites_views.delete_case, name="case-delete"),
    path("cases/<int:key>/restore/", suites_views.restore, name="case-restore"),
    path("cases/<int:key>/experiment/", suites_views.experiment, name="case-experiment"),
    path("suite-runs/<int:key>/", suites_views.run_page, name="suite-run"),
    path("suite-runs/<int:key>/cancel/", suites_views.cancel, name="suite-cancel"),
    path("suite-runs/<int:key>/junit/", suites_views.junit_file, name="suite-junit"),
    path("case-results/<int:key>/", suites_views.result_page, name="case-result"),
    path("case-results/<int:key>/accept/", suites_views.accept, name="case-accept"),
]

api_urlpatterns = [
    path("threads/<int:id>/comparison/", api.ComparisonView.as_view()),
    path("threads/<int:id>/forks/", api.ForkViewSet.as_view({"post": "create"})),
    path("threads/<int:id>/forks/preview/", api.ForkViewSet.as_view({"post": "preview"})),
    path("experiments/", api.ExperimentViewSet.as_view({"get": "list"})),
    path("experiments/<int:id>/", api.ExperimentViewSet.as_view(_DETAIL)),
    path("experiments/<int:id>/continue/", api.ContinueExperimentView.as_view()),
    path("suites/", api.SuiteViewSet.as_view({"get": "list", "post": "create"})),
    path("suites/<int:id>/", api.SuiteViewSet.as_view(_DETAIL)),
    path("suites/<int:id>/export/", api.SuiteViewSet.as_view({"post": "export"})),
    path("suites/<int:id>/runs/", api.SuiteViewSet.as_view({"post": "run"})),
    path("threads/<int:id>/cases/", api.CaseViewSet.as_view({"post": "create"})),
    path("cases/<int:id>/", api.CaseViewSet.as_view({**_DETAIL, "patch": "partial_update"})),
    path("cases/<int:id>/baseline/", api.CaseViewSet.as_view({"delete": "restore_baseline"})),
    path("suite-runs/<int:id>/", api.SuiteRunViewSet.as_view({"get": "retrieve"})),
    path("suite-runs/<int:id>/junit/", api.SuiteRunViewSet.as_view({"get": "junit"})),
    path("suite-runs/<int:id>/cancel/", api.SuiteRunViewSet.as_view({"post": "cancel"})),
    path("case-results/<int:id>/", api.CaseResultViewSet.as_view({"get": "retrieve"})),
    path("case-results/<int:id>/accept/", api.CaseResultViewSet.as_view({"post": "accept"})),
]
