"""Values as the plain text of a printed report."""

import datetime as dt
import json
from collections.abc import Iterable, Iterator
from typing import Any

from timetravel.formats.diffing import Change
from timetravel.formats.messages import as_message
from timetravel.formats.values import MASK, plain

MAX_VALUE_CHARS = 4000
_ONE_LINE = 70
Fact = tuple[str, str]


def utc(time: dt.datetime | str | None) -> str:
    if isinstance(time, str) and MASK in time:  # a pattern for dates of birth matches any date
        return time
    time = dt.datetime.fromisoformat(time) if isinstance(time, str) else time
    return f"{time.astimezone(dt.UTC):%Y-%m-%d %H:%M:%S}" if time else "time unknown"


def as_text(value: Any) -> str:
    text = _whole_text(value)
    if (more := len(text) - MAX_VALUE_CHARS) > 0:
        return f"{text[:MAX_VALUE_CHARS]}… ({more:,} more characters are in the bundle's files)"
    return text


def _whole_text(value: Any) -> str:
    if message := as_message(value):
        calls = (call for call in plain(message.tool_calls) if isinstance(call, dict))
        said = [_whole_text(message.content)] if message.content else []
        said += [f"calls {call.get('name')}({_whole_text(call.get('args'))})" for call in calls]
        return f"{message.role}: " + "\n".join(said)
    if isinstance(value, list) and value and all(map(as_message, value)):
        return "\n".join(map(_whole_text, value))
    data = plain(value)
    return data if isinstance(data, str) and data else json.dumps(data, ensure_ascii=False)


def as_facts(values: dict[Any, Any]) -> list[Fact]:
    return [(str(name), as_text(value)) for name, value in values.items()]


def as_edit(before: Any, after: Any) -> str:
    old, new = as_text(before), as_text(after)
    return f"before: {old}\nafter: {new}" if len(old) + len(new) > _ONE_LINE else f"{old} → {new}"


def change_facts(changes: Iterable[Change], path: str = "") -> Iterator[Fact]:
    for change in changes:
        name = f"{path} › {change.name}" if path else change.name
        if change.parts:
            yield from change_facts(change.parts, name)
        elif change.kind == "changed":
            yield name, as_edit(change.before, change.after)
        elif change.kind == "added":
            yield name, as_text(change.after)
        else:
            yield name, f"removed: {as_text(change.before)}"
