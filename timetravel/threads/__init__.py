"""Finding and reading threads: search, timeline, findings, blame, conversation and logs."""
