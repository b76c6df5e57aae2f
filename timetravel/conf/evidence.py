"""The `[audit]` table: sealing, and saving signed heads."""

from dataclasses import dataclass


@dataclass(frozen=True)
class AuditConfig:
    pass
