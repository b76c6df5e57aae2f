from tests.access.routes import EVERYONE, PUSHERS

ROUTES = {
    "health/": ("get", EVERYONE),
    "api/v1/health/": ("get", EVERYONE),
    "api/v1/health/measures/": ("post", PUSHERS),
}
# It takes a token though it is outside the API, so tests/health/test_showing.py checks its guard.
PUBLIC = {"metrics"}
