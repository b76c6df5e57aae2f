from tests.accounts.routes import DECIDERS, EVERYONE, OPERATORS

ROUTES = {
    "threads/1/operate/": ("get", OPERATORS),
    "threads/1/operate/preview/": ("post", OPERATORS),
    "threads/1/operate/approval/": ("get", OPERATORS),
    "operations/previews/1/": ("get", OPERATORS),
    "operations/1/": ("get", EVERYONE),
    "operations/1/cancel/": ("post", OPERATORS),
    "operations/1/settle/": ("post", OPERATORS),
    "threads/1/recover/": ("get", EVERYONE),
    "api/v1/threads/1/unfinished/": ("get", EVERYONE),
    "api/v1/threads/1/recover/": ("post", DECIDERS | OPERATORS),
    "retries/": ("get", OPERATORS),
    "retries/1/": ("get", EVERYONE),
    "api/v1/threads/1/operations/": ("get", EVERYONE),
    "api/v1/threads/1/operate/": ("post", OPERATORS),
    "api/v1/threads/1/operate/preview/": ("post", OPERATORS),
    "api/v1/retries/": ("get", OPERATORS),
    "api/v1/retries/1/": ("get", EVERYONE),
}
