"""The `[experiments]` table: limits, and what an experiment may call unasked."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ExperimentsConfig:
    pass
