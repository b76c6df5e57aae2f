from tests.accounts.routes import EVERYONE, EXPERIMENTERS

PUBLIC = set()
ROUTES = {
    "experiments/": ("get", EVERYONE),
    "experiments/1/": ("get", EVERYONE),
    "experiments/1/continue/": ("post", EXPERIMENTERS),
    "experiments/1/cancel/": ("post", EXPERIMENTERS),
    "experiments/1/delete/": ("post", EXPERIMENTERS),
    "experiments/compare/": ("get", EVERYONE),
    "experiments/previews/1/": ("get", EXPERIMENTERS),
    "graphs/reload/": ("post", EXPERIMENTERS),
    "api/v1/graphs/reload/": ("post", EXPERIMENTERS),
    "graphs/vault/setup/": ("get", EVERYONE),
    "api/v1/graphs/vault/setup/": ("get", EVERYONE),
    "threads/1/fork/": ("get", EXPERIMENTERS),
    "threads/1/fork/preview/": ("post", EXPERIMENTERS),
    "api/v1/threads/1/forks/": ("post", EXPERIMENTERS),
    "api/v1/threads/1/forks/preview/": ("post", EXPERIMENTERS),
    "api/v1/threads/1/comparison/": ("get", EVERYONE),
    "api/v1/experiments/": ("get", EVERYONE),
    "api/v1/experiments/1/": ("get", EVERYONE),
    "api/v1/experiments/1/continue/": ("post", EXPERIMENTERS),
}
