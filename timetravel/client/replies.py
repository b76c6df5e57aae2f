"""What `Client` returns. State values are JSON data, masked as the token's pages would be."""

import dataclasses
import datetime as dt
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

T = TypeVar("T")
RunStatus = Literal[
    "queued", "running", "succeeded", "failed", "refused", "cancelled", "timed_out", "unknown"
]


def read(kind: type[T], reply: Mapping[str, Any]) -> T:
    """A newer server may send more fields."""
    names = {found.name for found in dataclasses.fields(kind)}  # type: ignore[arg-type]
    known = {name: value for name, value in reply.items() if name in names}
    if isinstance(known.get("time"), str):
        known["time"] = dt.datetime.fromisoformat(known["time"])
    return kind(**known)


@dataclass(frozen=True, slots=True)
class Thread:
    """`id` is timetravel's key, and `thread_id` LangGraph's."""

    id: int
    thread_id: str
    source: str
    status: str
    head: str | None
    next: list[str]
    metadata: dict[str, Any]


@dataclass(frozen=True, slots=True)
class Checkpoint:
    """`nodes` made it and changed the fields in `changed`; `next` start from it."""

    id: str
    ns: str
    parent_id: str | None
    step: int | None
    source: str | None
    time: dt.datetime | None
    nodes: list[str]
    next: list[str]
    changed: list[str]


@dataclass(frozen=True, slots=True)
class State:
    checkpoint_id: str
    ns: str
    values: dict[str, Any]
    next: list[str]
    metadata: dict[str, Any]
    unreadable: str | None = None  # why `values` is empty, if it is not really


@dataclass(frozen=True, slots=True)
class Change:
    """A changed list or record has `parts` in place of `before` and `after`."""

    name: str
    kind: Literal["added", "removed", "changed"]
    before: Any = None
    after: Any = None
    parts: list["Change"] = field(default_factory=list)

    @classmethod
    def of(cls, reply: Mapping[str, Any]) -> "Change":
        return read(cls, {**reply, "parts": [cls.of(part) for part in reply.get("parts", ())]})


@dataclass(frozen=True, slots=True)
class Diff:
    changes: list[Change]

    @property
    def changed_fields(self) -> list[str]:
        return [change.name for change in self.changes]


@dataclass(frozen=True, slots=True)
class Review:
    id: int
    thread_id: str
    kind: Literal["interrupt", "breakpoint"]
    value: Any
    title: str
    node: str
    checkpoint_id: str


@dataclass(frozen=True, slots=True)
class Run:
    """`thread` is the `id` of the thread that it runs on. `unknown` waits for a person."""

    id: int
    thread: int
    status: RunStatus = "queued"
    error: str | None = None
    result: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Experiment:
    """It stands for its own thread in `state`, `history`, `diff` and `fork`."""

    id: int
    name: str
    run: Run


@dataclass(frozen=True, slots=True)
class Progress:
    """Where an experiment stands. Only when its `status` is "done" is its state final.

    Each of `held` has an `id`, a `name` and `arguments`; each of `questions` an `id` and a `value`.
    """

    status: str
    next: list[str]
    error: str | None
    held: list[dict[str, Any]]
    questions: list[dict[str, Any]]
