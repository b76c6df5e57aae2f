"""Runs: the queue of jobs for graph code, and the workers that see them through."""
