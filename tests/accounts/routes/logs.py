IMPORTERS = {"engineer", "admin"}
ROUTES = {
    "log-imports/1/undo/": ("post", IMPORTERS),
    "api/v1/log-imports/": ("get", IMPORTERS),
    "api/v1/log-imports/1/undo/": ("post", IMPORTERS),
}
