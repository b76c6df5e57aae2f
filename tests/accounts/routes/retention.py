from tests.accounts.routes import ADMINS, AUDITORS

PUBLIC = set()
ROUTES = {
    "retention/": ("get", ADMINS),
    "retention/round/": ("post", ADMINS),
    "retention/erase/": ("post", ADMINS),
    "sources/1/deletions/erase/": ("get", ADMINS),
    "sources/1/deletions/keep/": ("post", ADMINS),
    "holds/": ("get", AUDITORS),
    "holds/1/lift/": ("post", AUDITORS),
    "threads/1/holds/": ("get", AUDITORS),
    "threads/1/erase/": ("get", ADMINS),
    "api/v1/retention/": ("get", ADMINS),
    "api/v1/retention/rounds/": ("post", ADMINS),
    "api/v1/retention/compactions/": ("post", ADMINS),
    "api/v1/holds/": ("get", AUDITORS),
    "api/v1/holds/1/lift/": ("post", AUDITORS),
    "api/v1/threads/1/holds/": ("post", AUDITORS),
    "api/v1/threads/1/erasure/": ("post", ADMINS),
    "api/v1/erasures/": ("post", ADMINS),
}
