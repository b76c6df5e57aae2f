"""The measures that the server takes. A saver's own are in `formats.measures`."""

# Events
WRITTEN, CONFLICT = "written", "conflict"
NODE_TIME, NODE_ERROR = "node_time", "node_error"
DECISION, RUN = "decision", "run"

# Levels
SIZE, LARGEST = "size", "largest"
FAILING, SYNC_LAG = "failing", "sync_lag"
REVIEWS, REVIEW_AGE = "reviews", "review_age"
RUNS, RUN_WAIT = "runs", "run_wait"
