"""The `[delivery]` table: where notifications and outcomes are sent."""

from dataclasses import dataclass


@dataclass(frozen=True)
class DeliveryConfig:
    pass
