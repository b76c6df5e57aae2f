from tests.accounts.routes import ADMINS, AUDITORS

ROUTES = {
    "audit/export/": ("post", AUDITORS),
    "audit/head/": ("get", AUDITORS),
    "audit/import/": ("get", ADMINS),
    "threads/1/evidence/": ("get", AUDITORS),
    "threads/1/evidence/acknowledge/": ("post", AUDITORS),
    "api/v1/threads/1/acknowledgements/": ("post", AUDITORS),
    "threads/1/evidence/report/": ("post", AUDITORS),
    "threads/1/evidence/bundle/": ("post", AUDITORS),
    "api/v1/audit/export/": ("post", AUDITORS),
    "api/v1/audit/head/": ("get", AUDITORS),
    "api/v1/threads/1/seals/": ("get", AUDITORS),
    "api/v1/threads/1/bundle/": ("post", AUDITORS),
}
