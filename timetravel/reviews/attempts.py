"""Moved to `history`."""

from .history import WORDS, WorkOutcome

__all__ = ["WORDS", "WorkOutcome"]
