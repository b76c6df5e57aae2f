from tests.accounts.routes import EXPERIMENTERS

PUBLIC = set()
_GET = [
    "suites/",
    "suites/from-search/",
    "suites/1/",
    "threads/1/case/",
    "cases/1/",
    "suite-runs/1/",
    "suite-runs/1/junit/",
    "case-results/1/",
    "api/v1/suites/",
    "api/v1/suites/1/",
    "api/v1/cases/1/",
    "api/v1/suite-runs/1/",
    "api/v1/suite-runs/1/junit/",
    "api/v1/case-results/1/",
]
_POST = [
    "suites/1/run/",
    "suites/1/export/",
    "suites/1/delete/",
    "cases/1/delete/",
    "cases/1/restore/",
    "cases/1/experiment/",
    "suite-runs/1/cancel/",
    "case-results/1/accept/",
    "api/v1/suites/1/export/",
    "api/v1/suites/1/runs/",
    "api/v1/threads/1/cases/",
    "api/v1/suite-runs/1/cancel/",
    "api/v1/case-results/1/accept/",
]
ROUTES = dict.fromkeys(_GET, ("get", EXPERIMENTERS)) | dict.fromkeys(_POST, ("post", EXPERIMENTERS))
ROUTES["api/v1/cases/1/baseline/"] = ("delete", EXPERIMENTERS)
