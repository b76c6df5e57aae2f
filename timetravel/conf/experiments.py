"""The `[experiments]` table: limits, and what an experiment may call unasked."""

from dataclasses import dataclass, field

from timetravel.errors import Invalid


@dataclass(frozen=True)
class ExperimentsConfig:
    per_thread: int = 50
    # Of their own, so that no experiment can keep a decision waiting.
    workers: int = 2
    timeout: float = 120
    max_timeout: float = 3600
    step_limit: int = 100
    guarded_nodes: list[str] = field(default_factory=list)
    safe_nodes: list[str] = field(default_factory=list)
    safe_tools: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        if self.timeout > self.max_timeout:
            raise Invalid(f"timeout must not be more than max_timeout, {self.max_timeout:g}.")
