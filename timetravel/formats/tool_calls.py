"""Questions about tool calls, and their answers, in one form whoever produced them."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Generic, TypeVar

from jsonschema.exceptions import ValidationError

from .schemas import Mask, branches, main_error, resolve, schema_errors
from .tasks import Interrupt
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
class ToolDecision:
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

    def answer(self, verdicts: list[ToolDecision]) -> Any:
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

    def verdicts(self, answer: Any) -> list[ToolDecision]:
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
            found.append(ToolDecision(kind if kind in KINDS else "", name, args, message))
        return found

    def changed(self, call: Call, verdict: ToolDecision) -> list[str]:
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


def _decision(verdict: ToolDecision, edit_key: str) -> dict[str, Any]:
    if verdict.kind == "edit":
        return {"type": "edit", edit_key: {"name": verdict.name, "args": verdict.args}}
    says = verdict.kind == "respond" or (verdict.kind == "reject" and verdict.message)
    return {"type": verdict.kind} | ({"message": verdict.message} if says else {})


def _inbox_answer(call: Call, verdict: ToolDecision) -> dict[str, Any]:
    said: Any = verdict.message if verdict.kind == "respond" else None
    if verdict.runs:
        args = verdict.args if verdict.kind == "edit" else call.args
        said = {"action": call.name, "args": args}
    return {"type": _INBOX[verdict.kind][0], "args": said}


# MERGED: Edited tool calls, and whether their arguments fit the tool.
#
# A tool that gets bad arguments fails only after the review is used up and its siblings have run.
# Only what the edit breaks counts: middleware may add arguments, and a question may show other
# arguments than the tool takes.

Tool = TypeVar("Tool")
NUL_ANSWER = "The answer holds a NUL character, which Postgres cannot store. Remove it."


@dataclass(frozen=True, slots=True)
class Toolbox(Generic[Tool]):
    """The tools of one graph, by name. `path` is None for an agent that a tool calls."""

    path: str | None
    agent: str
    tools: dict[str, Tool]


@dataclass(frozen=True, slots=True)
class EditedCall:
    """`proposed` is None unless the same tool was called before the edit.

    `replaces` names the tool that was proposed, where the edit must name one of its fellows.
    """

    name: str
    args: dict[str, Any]
    proposed: dict[str, Any] | None = None
    replaces: str = ""


def edits_in_answer(asked: Calls | None, answer: Any) -> Iterator[EditedCall]:
    if asked is None:
        return
    for call, verdict in zip(asked.calls, asked.verdicts(answer), strict=False):
        if verdict.kind != "edit":
            continue
        if verdict.name == call.name:
            yield EditedCall(call.name, verdict.args, call.args)
        else:
            replaces = "" if asked.producer == Producer.INBOX else call.name
            yield EditedCall(verdict.name, verdict.args, replaces=replaces)


def edits_in_value(old: Any, new: Any) -> Iterator[EditedCall]:
    """The tool calls that an edit changes or adds, in messages or in a Send's argument."""
    before = {call["id"]: call for call in _calls_in(old)}
    untouched = list(_calls_in(old))
    for call in _calls_in(new):
        if any(same(call, other) for other in untouched):
            continue
        was = before.get(call["id"])
        if was and was["name"] == call["name"]:
            yield EditedCall(call["name"], call["args"], was["args"])
        else:
            yield EditedCall(call["name"], call["args"], replaces=was["name"] if was else "")


def _calls_in(value: Any) -> Iterator[dict[str, Any]]:
    if isinstance(value, dict):
        if isinstance(value.get("name"), str) and isinstance(value.get("args"), dict):
            yield {"id": str(value.get("id")), "name": value["name"], "args": value["args"]}
            return
        value = list(value.values())
    for part in value if isinstance(value, list) else ():
        yield from _calls_in(part)


def tools_named(name: str, boxes: Sequence[Toolbox[Tool]], path: str, agent: str) -> list[Tool]:
    """The tools that a name may mean at a pause. Agents can each have their own of one name."""
    hidden = [box for box in boxes if box.path is None]
    for nearest in (
        [box for box in boxes if box.path == path],
        [box for box in hidden if box.agent == agent],
        hidden,
        boxes,
    ):
        if found := [box.tools[name] for box in nearest if name in box.tools]:
            return found
    return []


def unknown_tool(edit: EditedCall, boxes: Sequence[Toolbox[Any]], path: str, agent: str) -> str:
    """Why the edit cannot name this tool in place of the proposed one, or an empty string."""
    fellows = [Toolbox(box.path, box.agent, dict.fromkeys(box.tools, box)) for box in boxes]
    owners = tools_named(edit.replaces, fellows, path, agent)
    names = sorted({name for box in owners for name in box.tools})
    if not names or edit.name in names:
        return ""
    return f"There is no tool named {edit.name!r} here. There are: {', '.join(names)}."


def argument_problem(edit: EditedCall, schema: Any, mask: Mask = str) -> str:
    """How the edit breaks the JSON Schema of the tool's arguments, or an empty string."""
    declared = schema.get("properties") if isinstance(schema, dict) else None
    if isinstance(declared, dict) and not schema.get("additionalProperties"):
        # Pydantic would ignore it, and the tool would run without the correction.
        unknown = edit.args.keys() - declared.keys() - (edit.proposed or {}).keys()
        if unknown:
            known = ", ".join(declared) or "none"
            return f"there is no argument named {min(unknown)!r}. There are: {known}."
    errors = schema_errors(schema, edit.args)
    if edit.proposed is not None:
        before = set(map(_identity, schema_errors(schema, edit.proposed)))
        errors = [error for error in errors if _identity(error) not in before]
    return main_error(errors, mask)


def misfit(edit: EditedCall, problems: Sequence[str]) -> str:
    """The refusal, given the problem with each tool that the edit may mean."""
    if not problems or not all(problems):
        return ""
    return f"The arguments do not fit the tool {edit.name}: {problems[0]}"


def _identity(error: ValidationError) -> tuple[Any, ...]:
    return *error.absolute_path, error.message
