from tests.access.routes import EVERYONE, EXPERIMENTERS

PUBLIC = set()
ROUTES = {
    "api/v1/threads/1/forks/": ("post", EXPERIMENTERS),
    "api/v1/threads/1/forks/preview/": ("post", EXPERIMENTERS),
    "api/v1/experiments/": ("get", EVERYONE),
    "api/v1/experiments/1/": ("get", EVERYONE),
    "api/v1/experiments/1/continue/": ("post", EXPERIMENTERS),
}
