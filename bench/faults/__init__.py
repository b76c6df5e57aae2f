"""Decisions under faults, with real Postgres, Redis, a web process and two workers."""
