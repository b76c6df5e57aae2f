"""Questions about tool calls, and their answers, in one form whoever produced them."""

import json
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from .interrupts import Interrupt
from .schemas import branches, resolve
from .values import plain, same

KINDS = ("approve", "edit", "reject", "respond")
# What Agent Inbox calls each kind: in its answer, and in its `allow_` flag.
_INBOX = {
    "approve": ("accept", "accept"),
    "edit": ("edit", "edit"),
    "reject": ("ignore", "ignore"),
    "respond": ("response", "respond"),
}
_MAX_JSON_TEXT = 2**20
_PYTHON_KEYS = (
    "action_requests",
    "review_configs",
    "action_name",
    "allowed_decisions",
    "args_schema",
)
_JAVASCRIPT_KEYS = (
    "actionRequests",
    "reviewConfigs",
    "actionName",
    "allowedDecisions",
    "argsSchema",
)


class Producer(StrEnum):
    BATCHED = "batched"  # HumanInTheLoopMiddleware, one question for all calls
    PER_CALL = "per_call"
    INBOX = "inbox"


@dataclass(frozen=True, slots=True)
class Call:
    """`args` is plain JSON data. `schema` describes it, if the question says how."""

    name: str
    args: dict[str, Any]
    allowed: tuple[str, ...]
    description: str = ""
    schema: Any = None
    id: str = ""

    def is_same(self, name: Any, args: Any) -> bool:
        return self.name == name and same(self.args, args)


@dataclass(frozen=True, slots=True)
class Verdict:
    """What is decided for one call. An edit has the `name` and all `args` that are to run."""

    kind: str
    name: str = ""
    args: dict[str, Any] = field(default_factory=dict)
    message: str = ""

    @property
    def runs(self) -> bool:
        return self.kind in ("approve", "edit")


@dataclass(frozen=True, slots=True)
class Calls:
    producer: Producer
    calls: list[Call]
    edit_key: str = "edited_action"  # langchain.js reads "editedAction"

    def answer(self, verdicts: list[Verdict]) -> Any:
        """Exactly what the producer expects."""
        if self.producer == Producer.INBOX:
            pairs = zip(self.calls, verdicts, strict=True)
            return [_inbox_answer(call, verdict) for call, verdict in pairs]
        decisions = [_decision(verdict, self.edit_key) for verdict in verdicts]
        return {"decisions": decisions} if self.producer == Producer.BATCHED else decisions[0]

    def items(self, answer: Any) -> list[dict[str, Any]]:
        """The part of an answer that belongs to each call."""
        if self.producer == Producer.BATCHED:
            answer = answer.get("decisions") if isinstance(answer, dict) else None
        return _records(answer)

    def actions(self, answer: Any) -> list[tuple[Call, dict[str, Any]]]:
        """Each call whose arguments an answer repeats or edits, with the part that holds `args`."""
        key = "args" if self.producer == Producer.INBOX else self.edit_key
        parts = [_record(item.get(key)) for item in self.items(answer)]
        pairs = zip(self.calls, parts, strict=False)
        return [(call, part) for call, part in pairs if isinstance(part.get("args"), dict)]

    def verdicts(self, answer: Any) -> list[Verdict]:
        """One for each call that the answer covers. The kind is empty if it is not known."""
        words = {word: kind for kind, (word, _) in _INBOX.items()}
        found = []
        for call, item in zip(self.calls, self.items(answer), strict=False):
            kind = str(item.get("type"))
            if self.producer == Producer.INBOX:
                kind, said = words.get(kind, ""), item.get("args")
                action = said if isinstance(said, dict) else {}
            else:
                said, action = item.get("message"), _record(item.get(self.edit_key))
                action = action if kind == "edit" else {}
            name = str(action.get("name") or action.get("action") or call.name)
            args = _record(action["args"]) if "args" in action else call.args
            message = said if isinstance(said, str) else ""
            found.append(Verdict(kind if kind in KINDS else "", name, args, message))
        return found

    def changed(self, call: Call, verdict: Verdict) -> list[str]:
        """The arguments that differ."""
        before, after = call.args, verdict.args
        return [
            name
            for name in before | after
            if name not in before or name not in after or not same(before[name], after[name])
        ]


def read_calls(interrupt: Interrupt) -> Calls | None:
    data, schema = plain(interrupt.value), plain(interrupt.schema)
    if isinstance(data, str) and "action_request" in data and len(data) < _MAX_JSON_TEXT:
        try:
            data = json.loads(data)
        except (ValueError, RecursionError):
            return None
    fields = _record(data)
    if {"action_requests", "review_configs"} <= fields.keys():
        found = Calls(Producer.BATCHED, _batched(fields, *_PYTHON_KEYS))
    elif {"actionRequests", "reviewConfigs"} <= fields.keys():
        found = Calls(Producer.BATCHED, _batched(fields, *_JAVASCRIPT_KEYS), "editedAction")
    elif fields.get("type") == "tool_approval":
        found = Calls(Producer.PER_CALL, [_per_call(fields, schema)])
    else:
        requests = [item for item in _records(data) if isinstance(item.get("config"), dict)]
        found = Calls(Producer.INBOX, [_inbox(r) for r in requests if r.get("action_request")])
    return found if found.calls else None


def _record(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _records(value: Any) -> list[dict[str, Any]]:
    items = value if isinstance(value, list) else [value]
    return [item for item in items if isinstance(item, dict)]


def _call(action: dict[str, Any], allowed: Any, schema: Any = None) -> Call:
    return Call(
        name=str(action.get("name") or action.get("action")),
        args=_record(action.get("args")),
        allowed=tuple(kind for kind in KINDS if isinstance(allowed, list) and kind in allowed),
        description=str(action.get("description") or ""),
        schema=schema,
        id=str(action.get("tool_call_id") or ""),
    )


def _batched(
    fields: dict[str, Any], requests: str, configs: str, name: str, allowed: str, schema: str
) -> list[Call]:
    by_name = {str(item.get(name)): item for item in _records(fields[configs])}
    return [
        _call(action, config.get(allowed), config.get(schema))
        for action in _records(fields[requests])
        for config in [by_name.get(str(action.get("name")), {})]
    ]


def _per_call(fields: dict[str, Any], schema: Any) -> Call:
    """What is allowed, and the tool's own schema, show only in the answer's schema."""
    allowed, args = [] if schema else list(KINDS), None
    for branch in branches(schema, schema):
        parts = _record(branch.get("properties"))
        kind = resolve(parts.get("type"), schema)
        allowed += kind.get("enum") or [kind.get("const")]
        action = _record(resolve(parts.get("edited_action"), schema).get("properties"))
        if "args" in action:
            args = resolve(action["args"], schema) | {"$defs": schema.get("$defs", {})}
    return _call(fields, allowed, args)


def _inbox(request: dict[str, Any]) -> Call:
    allowed = [kind for kind, (_, flag) in _INBOX.items() if request["config"].get(f"allow_{flag}")]
    action = _record(request["action_request"]) | {"description": request.get("description")}
    return _call(action, allowed)


def _decision(verdict: Verdict, edit_key: str) -> dict[str, Any]:
    if verdict.kind == "edit":
        return {"type": "edit", edit_key: {"name": verdict.name, "args": verdict.args}}
    says = verdict.kind == "respond" or (verdict.kind == "reject" and verdict.message)
    return {"type": verdict.kind} | ({"message": verdict.message} if says else {})


def _inbox_answer(call: Call, verdict: Verdict) -> dict[str, Any]:
    said: Any = verdict.message if verdict.kind == "respond" else None
    if verdict.runs:
        args = verdict.args if verdict.kind == "edit" else call.args
        said = {"action": call.name, "args": args}
    return {"type": _INBOX[verdict.kind][0], "args": said}
