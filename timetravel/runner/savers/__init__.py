"""The savers that a graph runs on: a live store, or a copy in memory."""
