"""Each role in a few words, for whoever has to choose one."""

ABOUT = {
    "viewer": "reads threads, logs and reviews",
    "reviewer": "decides reviews",
    "engineer": "runs experiments, and pushes",
    "operator": "retries, edits and rolls back live threads",
    "auditor": "reads the trail, and places legal holds",
    "admin": "does everything, and gives roles",
    "agent": "only pushes checkpoints and logs",
    "application": "pushes, and reads the feed of decisions",
}
