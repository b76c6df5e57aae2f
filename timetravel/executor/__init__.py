"""The runs table, the workers that serve it, and the child processes that run graph code."""
