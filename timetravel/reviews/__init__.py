"""Deciding reviews: what a reviewer is shown, what is checked, and what is recorded."""
