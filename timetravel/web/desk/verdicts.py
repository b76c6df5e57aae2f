"""An answer to tool calls, in words."""

from dataclasses import dataclass
from typing import Any

from timetravel.formats.calls import Calls
from timetravel.formats.diffing import Change, diff_fields


@dataclass(frozen=True, slots=True)
class Said:
    tool: str
    kind: str
    message: str
    changes: list[Change]


def verdicts_of(asked: Calls | None, answer: Any) -> list[Said]:
    found = []
    for call, verdict in zip(asked.calls, asked.verdicts(answer), strict=False) if asked else ():
        names = asked.changed(call, verdict) if asked else []
        before, after = ({n: a[n] for n in names if n in a} for a in (call.args, verdict.args))
        tool = call.name if verdict.name == call.name else f"{verdict.name} in place of {call.name}"
        found.append(Said(tool, verdict.kind, verdict.message, diff_fields(before, after)))
    return found
