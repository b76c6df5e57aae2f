"""The `[masking]` table: what is hidden besides the usual secrets."""

from dataclasses import dataclass


@dataclass(frozen=True)
class MaskingConfig:
    pass
