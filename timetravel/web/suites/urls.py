from django.urls import path

from . import cases, lists, reports

urlpatterns = [
    path("suites/", lists.suite_list, name="suites"),
    path("suites/from-search/", lists.from_search, name="suite-from-search"),
    path("suites/<int:key>/", lists.suite_page, name="suite"),
    path("suites/<int:key>/run/", lists.run, name="suite-start"),
    path("suites/<int:key>/export/", lists.export, name="suite-export"),
    path("suites/<int:key>/delete/", lists.delete, name="suite-delete"),
    path("threads/<int:key>/case/", cases.new_case, name="new-case"),
    path("cases/<int:key>/", cases.case_page, name="case"),
    path("cases/<int:key>/delete/", cases.delete, name="case-delete"),
    path("cases/<int:key>/restore/", cases.restore, name="case-restore"),
    path("cases/<int:key>/experiment/", cases.experiment, name="case-experiment"),
    path("suite-runs/<int:key>/", reports.run_page, name="suite-run"),
    path("suite-runs/<int:key>/cancel/", reports.cancel, name="suite-cancel"),
    path("suite-runs/<int:key>/junit/", reports.junit_file, name="suite-junit"),
    path("case-results/<int:key>/", reports.result_page, name="case-result"),
    path("case-results/<int:key>/accept/", reports.accept, name="case-accept"),
]
