from tests.accounts.routes import ADMINS

ROUTES = {
    "threads/1/reveal/": ("post", ADMINS),
    "api/v1/threads/1/reveal/": ("post", ADMINS),
}
