"""The `[health]` table."""

from dataclasses import dataclass


@dataclass(frozen=True)
class HealthConfig:
    pass
