"""Making sense of a thread: search, findings, blame, the conversation and the diagram."""
