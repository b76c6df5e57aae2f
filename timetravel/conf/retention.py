"""The `[retention]` table. Nothing is removed until it is set."""

from dataclasses import dataclass


@dataclass(frozen=True)
class RetentionConfig:
    pass
