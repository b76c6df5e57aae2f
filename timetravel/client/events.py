"""What the dashboard tells an application."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, slots=True)
class Event:
    """An entry of the feed. `Event.of` makes one from a webhook's body too."""

    id: str
    type: str
    thread_id: str
    run: int
    keys: dict[str, Any]
    data: dict[str, Any] = field(repr=False)

    @classmethod
    def of(cls, record: dict[str, Any]) -> "Event":
        data = record["data"]
        return cls(record["id"], record["type"], data["thread_id"], data["run"], data["keys"], data)


@dataclass(frozen=True, slots=True)
class FeedPage:
    """A page of the feed. With `expired`, entries after the given cursor may have been deleted."""

    events: list[Event]
    cursor: int
    more: bool
    expired: bool


@dataclass(frozen=True, slots=True)
class Pending:
    """A thread's unfinished reviews and runs. It is true while new input has to wait."""

    reviews: list[dict[str, Any]]
    runs: list[dict[str, Any]]

    def __bool__(self) -> bool:
        return bool(self.reviews or self.runs)
