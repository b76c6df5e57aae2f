"""Each module here lists one area's routes: `ROUTES` with who may use them, and `PUBLIC`."""

EVERYONE = {"viewer", "reviewer", "engineer", "operator", "auditor", "admin"}
DECIDERS = {"reviewer", "admin"}
PREVIEWERS = {"reviewer", "engineer", "operator", "admin"}
EXPERIMENTERS = {"engineer", "admin"}
OPERATORS = {"operator", "admin"}
AUDITORS = {"auditor", "admin"}
APPLICATIONS = {"application", "admin"}
PUSHERS = {"engineer", "agent", "application", "admin"}
ADMINS = {"admin"}
ANYBODY = EVERYONE | PUSHERS
