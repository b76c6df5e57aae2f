from tests.accounts.routes import ADMINS

PUBLIC = {"sso/", "sso/callback/"}
ROUTES = {
    "people/": ("get", ADMINS),
    "people/1/": ("get", ADMINS),
    "people/locks/1/lift/": ("post", ADMINS),
    "tokens/": ("get", ADMINS),
    "tokens/1/revoke/": ("post", ADMINS),
}
