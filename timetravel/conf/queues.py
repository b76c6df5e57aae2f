"""The `[queues.NAME]` and `[[buttons]]` tables. `docs/reviewing.md` describes each setting."""

import json
from dataclasses import dataclass, field
from typing import Any

from timetravel.errors import Invalid

from .conditions import check_condition

VERDICTS = ("approve", "reject")


@dataclass(frozen=True)
class QueueConfig:
    """A review joins the first queue that it matches. Periods count from then, in seconds."""

    title: str = ""
    sources: list[str] = field(default_factory=list)
    graphs: list[str] = field(default_factory=list)
    nodes: list[str] = field(default_factory=list)
    when: str = ""
    for_end_user: bool = False

    reviewers: list[str] = field(default_factory=list)
    instructions: str = ""
    notify: list[str] = field(default_factory=list)

    editable: list[str] = field(default_factory=lambda: ["*"])
    require_reason: bool = False
    two_approvals_when: str = ""

    deadline: float = 0
    escalate_after: float = 0
    escalate_to: list[str] = field(default_factory=list)
    escalate_notify: list[str] = field(default_factory=list)
    default_after: float = 0
    default: str = ""
    default_answer: Any = None

    def __post_init__(self) -> None:
        check_condition("when", self.when)
        check_condition("two_approvals_when", self.two_approvals_when)
        _check_verdict("default", self.default)
        _check_json("default_answer", self.default_answer)
        defaults = bool(self.default) + (self.default_answer is not None)
        if defaults != bool(self.default_after):
            raise Invalid("default_after goes with exactly one of default and default_answer.")
        if (self.escalate_to or self.escalate_notify) and not self.escalate_after:
            raise Invalid("escalate_after is missing, so nothing would ever be escalated.")
        if self.for_end_user and (self.default_after or self.deadline or self.escalate_after):
            raise Invalid("for_end_user takes no deadline: nobody here answers those questions.")


@dataclass(frozen=True)
class ButtonConfig:
    """One named answer to the questions of a graph, a node, or both."""

    label: str
    answer: Any
    graph: str = ""
    node: str = ""
    means: str = ""

    def __post_init__(self) -> None:
        _check_verdict("means", self.means)
        _check_json("answer", self.answer)


def _check_verdict(setting: str, value: str) -> None:
    if value and value not in VERDICTS:
        raise Invalid(f'{setting} must be "approve" or "reject".')


def _check_json(setting: str, value: Any) -> None:
    try:
        json.dumps(value, allow_nan=False)
    except (TypeError, ValueError):
        raise Invalid(f"{setting} must be JSON data. Put a date in quotes.") from None
