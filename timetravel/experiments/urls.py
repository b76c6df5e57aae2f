from django.urls import path

from . import api, views
from .suites import api as suites_api
from .suites import views as suites_views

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
    path("cases/<int:key>/delete/", suites_views.cases_delete, name="case-delete"),
    path("cases/<int:key>/restore/", suites_views.restore, name="case-restore"),
    path("cases/<int:key>/experiment/", suites_views.experiment, name="case-experiment"),
    path("suite-runs/<int:key>/", suites_views.run_page, name="suite-run"),
    path("suite-runs/<int:key>/cancel/", suites_views.cancel, name="suite-cancel"),
    path("suite-runs/<int:key>/junit/", suites_views.junit_file, name="suite-junit"),
    path("case-results/<int:key>/", suites_views.result_page, name="case-result"),
    path("case-results/<int:key>/accept/", suites_views.accept, name="case-accept"),
]

api_urlpatterns = [
    path("threads/<int:id>/comparison/", api.Compare.as_view()),
    path("threads/<int:id>/forks/", api.Forks.as_view()),
    path("threads/<int:id>/forks/preview/", api.ForkPreview.as_view()),
    path("experiments/", api.Experiments.as_view()),
    path("experiments/<int:id>/", api.OneExperiment.as_view()),
    path("experiments/<int:id>/continue/", api.Continue.as_view()),
    path("suites/", suites_api.Suites.as_view()),
    path("suites/<int:id>/", suites_api.OneSuite.as_view()),
    path("suites/<int:id>/export/", suites_api.Export.as_view()),
    path("suites/<int:id>/runs/", suites_api.NewRun.as_view()),
    path("threads/<int:id>/cases/", suites_api.NewCase.as_view()),
    path("cases/<int:id>/", suites_api.OneCase.as_view()),
    path("cases/<int:id>/baseline/", suites_api.Baseline.as_view()),
    path("suite-runs/<int:id>/", suites_api.OneRun.as_view()),
    path("suite-runs/<int:id>/junit/", suites_api.Junit.as_view()),
    path("suite-runs/<int:id>/cancel/", suites_api.Cancel.as_view()),
    path("case-results/<int:id>/", suites_api.OneResult.as_view()),
    path("case-results/<int:id>/accept/", suites_api.Accept.as_view()),
]
