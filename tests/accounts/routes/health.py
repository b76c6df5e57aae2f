from tests.accounts.routes import EVERYONE, PUSHERS

ROUTES = {
    "health/": ("get", EVERYONE),
    "api/v1/health/": ("get", EVERYONE),
    "api/v1/health/measures/": ("post", PUSHERS),
}
# It takes a token though it is outside the API, so the health tests check its guard.
PUBLIC = {"metrics"}
