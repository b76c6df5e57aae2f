"""States without what differs between two runs that say the same: IDs, usage and timing."""

from typing import Any

from .diffing import Change, diff_fields
from .messages import as_message
from .values import plain, same

# Where HumanInTheLoopMiddleware keeps a reviewer's versions of calls, by their IDs.
EDITED_CALLS = "hitl_edited_tool_calls"
_NOISE = {"id", "tool_call_id", "response_metadata", "usage_metadata"}


def gist(state: dict[str, Any]) -> dict[str, Any]:
    """Messages are found at any depth."""
    found = {name: _essence(plain(value)) for name, value in state.items()}
    if isinstance(edited := found.get(EDITED_CALLS), dict):
        found[EDITED_CALLS] = list(edited.values())
    return found


def _essence(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_essence, value))
    if not isinstance(value, dict):
        return value
    return said(value) if as_message(value) else {k: _essence(v) for k, v in value.items()}


def differences(before: dict[str, Any], after: dict[str, Any]) -> list[Change]:
    """Between the states of two runs, leaving out the fields in which they say the same."""
    old, new = gist(before), gist(after)
    skipped = {name for name in old.keys() & new if same(old[name], new[name])}
    return [change for change in diff_fields(before, after) if change.name not in skipped]


def said(message: dict[str, Any]) -> dict[str, Any]:
    """Providers repeat tool calls, IDs and all, in `additional_kwargs` and in content blocks."""
    kept = {k: v for k, v in message.items() if k not in _NOISE and (v or k == "content")}
    if isinstance(extra := kept.pop("additional_kwargs", None), dict):
        extra = {k: v for k, v in extra.items() if v and k not in ("tool_calls", "reasoning")}
        kept |= {"additional_kwargs": extra} if extra else {}
    for name in ("tool_calls", "invalid_tool_calls", "content"):
        if isinstance(kept.get(name), list):
            kept[name] = [_without_ids(part) for part in kept[name]]
    return kept


def _without_ids(part: Any) -> Any:
    noise = ("id", "call_id", "tool_use_id", "signature")
    return {k: v for k, v in part.items() if k not in noise} if isinstance(part, dict) else part
