"""What a round of retention did, or would do."""

from collections import Counter
from dataclasses import dataclass, field, fields, replace
from typing import Any

from timetravel.formats.english import counted, size

_TITLES = {"thin": "Thin the archive", "trim": "Trim the store", "delete": "Delete in the store"}


@dataclass(slots=True)
class RetentionCounts:
    """The counts of one action on one source: "thin", "trim" or "delete"."""

    source: str
    action: str
    threads: int = 0
    checkpoints: int = 0
    writes: int = 0
    bytes: int = 0
    # How many threads were due and were left alone, by the reason.
    spared: Counter[str] = field(default_factory=Counter)
    error: str = ""

    def add(self, checkpoints: int, writes: int, stored: int) -> None:
        self.threads += 1
        self.checkpoints += checkpoints
        self.writes += writes
        self.bytes += stored

    @property
    def title(self) -> str:
        return _TITLES[self.action]

    @property
    def size(self) -> str:
        return size(self.bytes)

    @property
    def reasons(self) -> list[str]:
        return [
            f"Left {counted(count, 'thread')} alone. {reason}"
            for reason, count in self.spared.most_common()
        ]

    def dump(self) -> dict[str, Any]:
        return {item.name: getattr(self, item.name) for item in fields(self)}

    @classmethod
    def load(cls, data: dict[str, Any]) -> "RetentionCounts":
        return replace(cls(**data), spared=Counter(data["spared"]))


@dataclass(slots=True)
class RetentionReport:
    dry_run: bool
    # How many more threads may be looked at. `more` is set if that ran out first.
    budget: int | None = None
    more: bool = False
    tallies: list[RetentionCounts] = field(default_factory=list)

    def begin(self, source: str, action: str) -> RetentionCounts:
        self.tallies.append(tally := RetentionCounts(source, action))
        return tally

    def may_go_on(self) -> bool:
        """Spend the budget of one thread. False once there is none left."""
        if self.budget is not None:
            self.more, self.budget = self.more or not self.budget, max(self.budget - 1, 0)
        return not self.more

    @property
    def threads(self) -> int:
        return sum(tally.threads for tally in self.tallies)
