"""The `[health]` table: a threshold for each figure, and who is told when one is crossed."""

from dataclasses import dataclass, field

from timetravel.errors import Invalid

WINDOWS = ("3h", "24h", "7d", "90d")
THRESHOLDS = (
    *("save_ms", "restore_percent", "growth_percent", "conflict_percent"),
    *("failing_sources", "sync_lag", "queue_depth", "queue_age", "time_to_decision", "run_wait"),
    *("failed_runs", "node_errors", "node_time", "thread_mb"),
)


@dataclass(frozen=True)
class HealthConfig:
    save_ms: float = 50
    restore_percent: float = 99.99
    growth_percent: float = 5
    conflict_percent: float = 0.1
    failing_sources: int = 1
    sync_lag: float = 300
    queue_depth: int = 0
    queue_age: float = 0
    time_to_decision: float = 0
    run_wait: float = 300
    failed_runs: int = 0
    node_errors: int = 0
    node_time: float = 0
    thread_mb: float = 0
    # A few threads double a smaller archive, so its growth says nothing.
    growth_from_mb: float = 10

    window: str = "24h"
    notify: list[str] = field(default_factory=list)
    mute: list[str] = field(default_factory=list)
    # How long a figure must stay across its threshold, or back within it, before anyone is told.
    sustain: float = 120
    calm: float = 900

    def __post_init__(self) -> None:
        for name in ("restore_percent", "conflict_percent"):
            if getattr(self, name) >= 100:
                raise Invalid(f"{name} must be below 100.")
        if self.window not in WINDOWS:
            raise Invalid(f"window must be one of {', '.join(WINDOWS)}.")
        if unknown := set(self.mute) - set(THRESHOLDS):
            raise Invalid(f"mute holds {min(unknown)!r}. Known: {', '.join(THRESHOLDS)}.")
