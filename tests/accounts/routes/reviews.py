from tests.accounts.routes import DECIDERS, EVERYONE

ROUTES = {
    "reviews/count/": ("get", EVERYONE),
    "reviews/backlog/dismiss/": ("post", DECIDERS),
    "reviews/bulk/": ("post", DECIDERS),
    "reviews/bulk/statuses/": ("get", EVERYONE),
    "reviews/1/team/": ("get", EVERYONE),
    "reviews/1/together/": ("get", DECIDERS),
    "api/v1/queues/": ("get", EVERYONE),
    "api/v1/reviews/bulk/": ("post", DECIDERS),
    "api/v1/reviews/1/claim/": ("post", DECIDERS),
    "api/v1/reviews/1/assignment/": ("post", DECIDERS),
    "api/v1/reviews/1/dismissal/": ("post", DECIDERS),
    "api/v1/reviews/1/comments/": ("get", EVERYONE),
    "api/v1/reviews/1/receipts/": ("get", EVERYONE),
}
