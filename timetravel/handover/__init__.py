"""Decisions that the owning application carries out itself."""
