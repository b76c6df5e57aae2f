"""The `[retention]` table. Nothing is removed until it is set."""

from dataclasses import dataclass, field
from typing import NewType

from timetravel.errors import Invalid

# A number that may be 0.
Period = NewType("Period", float)
PRESET = "standard"
_LONGEST = 36_500


def _check_periods(section: object, *names: str) -> None:
    for name in names:
        value = getattr(section, name)
        if type(value) not in (int, float) or not 0 <= value <= _LONGEST:
            raise Invalid(f"{name} must be a number from 0 to {_LONGEST:,}, without quotes.")


@dataclass(frozen=True)
class StoreRetention:
    action: str
    after_days: Period = Period(7)

    def __post_init__(self) -> None:
        if self.action not in ("trim", "delete"):
            raise Invalid('action must be "trim" or "delete".')
        _check_periods(self, "after_days")


@dataclass(frozen=True)
class RetentionConfig:
    preset: str = ""
    thin_after_days: Period = Period(1)
    final_after_days: Period = Period(30)
    sources: list[str] = field(default_factory=list)
    stores: dict[str, StoreRetention] = field(default_factory=dict)
    compact_every_hours: Period = Period(24)

    def __post_init__(self) -> None:
        if self.preset not in ("", PRESET):
            raise Invalid(f'preset must be "{PRESET}", or left out.')
        _check_periods(self, "thin_after_days", "final_after_days", "compact_every_hours")
        if self.final_after_days < self.thin_after_days:
            raise Invalid("final_after_days must not be less than thin_after_days.")

    @property
    def on(self) -> bool:
        return bool(self.preset or self.stores)
