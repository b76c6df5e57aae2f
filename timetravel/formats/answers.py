"""What a question asks, and which answers its producer can take."""

from dataclasses import dataclass
from typing import Any

from .interrupts import Interrupt
from .values import one_line, plain

_PROMPT_KEYS = ("question", "prompt", "message", "title", "description", "text", "task")
_OPTION_KEYS = ("options", "choices")
_OBJECT = {"type": "object"}


@dataclass(frozen=True, slots=True)
class Expected:
    """`choices` pairs a label with a whole answer. `schema` is None if any answer may do."""

    choices: list[tuple[str, Any]]
    schema: Any = None


def prompt_of(value: Any) -> str:
    """The sentence that a payload puts to the reviewer, if it has one."""
    if isinstance(value, dict):
        value = next((value[key] for key in _PROMPT_KEYS if isinstance(value.get(key), str)), None)
    return value if isinstance(value, str) else ""


def headline(value: Any) -> str:
    data = plain(value)
    if actions := [str(call.get("name") or call.get("action")) for call in _calls(data)]:
        return one_line(f"Allow {', '.join(actions)}?")
    return one_line(prompt_of(data) or data)


def expected_answer(interrupt: Interrupt) -> Expected:
    data, schema = plain(interrupt.value), plain(interrupt.schema)
    calls, fields = _calls(data), data if isinstance(data, dict) else {}
    if calls and "review_configs" in fields:
        return _batched(calls, _records(fields["review_configs"]))
    if calls and fields.get("type") == "tool_approval":
        return Expected([(kind.title(), {"type": kind}) for kind in ("approve", "reject")], schema)
    if calls:
        return _inbox(_records(data)[0])
    options = next((fields[key] for key in _OPTION_KEYS if isinstance(fields.get(key), list)), None)
    if isinstance(schema, dict) and isinstance(schema.get("enum"), list):
        options = schema["enum"]
    if options and len(options) <= 12:
        return Expected([(one_line(option, 60), option) for option in options], schema)
    return Expected([("Approve", True), ("Reject", False)], schema)


def blank_answer(schema: Any) -> Any:
    """An empty answer of the schema's shape, for a person to fill in."""
    properties = schema.get("properties") if isinstance(schema, dict) else None
    if not isinstance(properties, dict):
        return None
    return {
        name: part.get("default", part.get("const")) if isinstance(part, dict) else None
        for name, part in properties.items()
    }


def _records(value: Any) -> list[dict[str, Any]]:
    items = value if isinstance(value, list) else [value]
    return [item for item in items if isinstance(item, dict)]


def _calls(data: Any) -> list[dict[str, Any]]:
    """The tool calls that HumanInTheLoopMiddleware or an Agent Inbox request asks about."""
    if isinstance(data, dict) and {"action_requests", "review_configs"} <= data.keys():
        return _records(data["action_requests"])
    if isinstance(data, dict) and data.get("type") == "tool_approval":
        return [data]
    requests = [item for item in _records(data) if isinstance(item.get("config"), dict)]
    return _records([item.get("action_request") for item in requests])


def _batched(calls: list[dict[str, Any]], configs: list[dict[str, Any]]) -> Expected:
    by_name = {
        str(config.get("action_name")): config.get("allowed_decisions") for config in configs
    }
    allowed = [by_name.get(str(call.get("name"))) or [] for call in calls]
    edited = _requires(name={"type": "string"}, args=_OBJECT)
    needs = {"edit": {"edited_action": edited}, "respond": {"message": {"type": "string"}}}
    decisions = [
        _requires(type={"enum": kinds})
        | {
            "allOf": [
                {"if": _requires(type={"const": kind}), "then": _requires(**fields)}
                for kind, fields in needs.items()
            ]
        }
        for kinds in allowed
    ]
    count, suffix = len(calls), " all" if len(calls) > 1 else ""
    listed = {"type": "array", "prefixItems": decisions, "minItems": count, "maxItems": count}
    choices = [
        (kind.title() + suffix, {"decisions": [{"type": kind}] * count})
        for kind in ("approve", "reject")
    ]
    return Expected(choices, _requires(decisions=listed))


def _inbox(request: dict[str, Any]) -> Expected:
    flags = {"accept": "accept", "edit": "edit", "response": "respond", "ignore": "ignore"}
    config = _records(request.get("config")) or [{}]
    kinds = [kind for kind, flag in flags.items() if config[0].get(f"allow_{flag}")]
    choices = [
        ("Accept", [{"type": "accept", "args": request.get("action_request")}]),
        ("Ignore", [{"type": "ignore", "args": None}]),
    ]
    return Expected(
        choices, {"type": "array", "minItems": 1, "items": _requires(type={"enum": kinds})}
    )


def _requires(**properties: Any) -> dict[str, Any]:
    return _OBJECT | {"properties": properties, "required": list(properties)}
