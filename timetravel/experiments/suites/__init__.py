"""Regression suites: saved checkpoints, run again against later code."""
