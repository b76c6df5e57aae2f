from tests.accounts.routes import ADMINS, APPLICATIONS

ROUTES = {
    "deliveries/": ("get", ADMINS),
    "deliveries/again/": ("post", ADMINS),
    "deliveries/test/": ("post", ADMINS),
    "deliveries/1/again/": ("post", ADMINS),
    "api/v1/feed/": ("get", APPLICATIONS),
    "api/v1/feed/pending/": ("get", APPLICATIONS),
    "api/v1/feed/runs/1/offer/": ("post", APPLICATIONS),
    "api/v1/feed/runs/1/take/": ("post", APPLICATIONS),
    "api/v1/feed/runs/1/refuse/": ("post", APPLICATIONS),
    "api/v1/feed/runs/1/report/": ("post", APPLICATIONS),
}
