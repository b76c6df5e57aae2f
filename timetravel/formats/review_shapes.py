"""The shapes in which agents ask about tool calls, and in which they expect the answer.

To support another one, subclass `ReviewShape` and add it to `SHAPES`. Forms, checks, policies and
receipts work on `Call` and `ToolDecision`, and ask the shape for the rest. A question that has no
shape is a plain one: see `questions`.
"""

import copy
import json
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

from .schemas import branches, resolve
from .tasks import Interrupt
from .tool_calls import KINDS, Call, EditedCall, ToolDecision
from .values import plain

Record = dict[str, Any]
_MAX_JSON_TEXT = 2**20
_OBJECT = {"type": "object"}
_TEXT = {"type": "string"}


@dataclass(frozen=True)
class ReviewShape(ABC):
    """A question about tool calls. Each subclass reads and answers those of one producer."""

    calls: list[Call]

    # For each kind of decision, its button's label and what the page says that it does.
    labels: ClassVar[dict[str, tuple[str, str]]] = {
        "approve": ("Approve", "runs as proposed"),
        "edit": ("Edit", "runs with your corrections"),
        "reject": ("Reject", "does not run, and the agent is told so"),
        "respond": ("Respond", "does not run; your text is its result"),
    }
    rejects_with_message: ClassVar[bool] = True
    # Whether an edit that names another tool must name one that the graph has.
    names_graph_tools: ClassVar[bool] = True
    # Whether an approved call runs as the messages have it, which an edit of the state can change.
    runs_from_messages: ClassVar[bool] = False
    # Whether it is asked inside the one call's own task, which takes its edit from the answer.
    asks_within_call: ClassVar[bool] = False
    # Nodes that a queue's `nodes` matches, besides the one that asks.
    speaks_for_nodes: ClassVar[tuple[str, ...]] = ()
    # Where each request has its arguments, if the node acts on their copy in the answer.
    echoed_arguments: ClassVar[tuple[str, ...]] = ()
    # The key under which an item of the answer has the tool and its `args`.
    action_key: ClassVar[str] = "edited_action"

    @classmethod
    @abstractmethod
    def read(cls, value: Any, schema: Any) -> list[Call] | None:
        """The calls of an interrupt's plain value, or None if it does not have this shape."""

    @abstractmethod
    def answer(self, decisions: list[ToolDecision]) -> Any:
        """Exactly what the producer expects, given a decision for each call."""

    @abstractmethod
    def answer_schema(self, declared: Any) -> Any:
        """The JSON Schema of the answers that are allowed. `declared` is the interrupt's own."""

    @abstractmethod
    def read_decision(self, call: Call, item: Record) -> ToolDecision:
        """What one item of an answer decides. The kind is empty if it is not known."""

    def items(self, answer: Any) -> list[Record]:
        """The part of an answer that belongs to each call."""
        return _records(answer)

    def normalized(self, answer: Any) -> Any:
        """The answer without any other spelling that the producer's own callers use."""
        return answer

    @property
    def covers_all_calls(self) -> bool:
        """Whether no other call of the same task will ask a question of its own."""
        return len(self.calls) > 1

    def decided(self, answer: Any) -> list[tuple[Call, ToolDecision]]:
        """Each call that the answer covers, with its decision."""
        pairs = zip(self.calls, self.items(answer), strict=False)
        return [(call, self.read_decision(call, item)) for call, item in pairs]

    def decisions(self, answer: Any) -> list[ToolDecision]:
        return [decision for _, decision in self.decided(answer)]

    def actions(self, answer: Any) -> list[tuple[Call, Record]]:
        """Each call whose arguments an answer repeats or edits, with the part that has `args`."""
        parts = [_record(item.get(self.action_key)) for item in self.items(answer)]
        pairs = zip(self.calls, parts, strict=False)
        return [(call, part) for call, part in pairs if isinstance(part.get("args"), dict)]


class _Middleware(ReviewShape):
    """The decisions of LangChain's HumanInTheLoopMiddleware, however it asks."""

    def read_decision(self, call: Call, item: Record) -> ToolDecision:
        kind = str(item.get("type"))
        action = _record(item.get(self.action_key)) if kind == "edit" else {}
        return _decision(call, kind if kind in KINDS else "", action, item.get("message"))

    def _item(self, decision: ToolDecision) -> Record:
        if decision.kind == "edit":
            return {"type": "edit", self.action_key: {"name": decision.name, "args": decision.args}}
        if decision.kind == "respond" or (decision.kind == "reject" and decision.message):
            return {"type": decision.kind, "message": decision.message}
        return {"type": decision.kind}

    def _item_schema(self, call: Call) -> Record:
        needs = {
            "edit": _requires(**{self.action_key: _requires(name=_TEXT, args=_OBJECT)}),
            "respond": _requires(message=_TEXT),
            "reject": {"properties": {"message": {"type": ["string", "null"]}}},
        }
        return _one_of(list(call.allowed), needs)


class BatchedMiddleware(_Middleware):
    """HumanInTheLoopMiddleware's one question for all calls, asked from a node of its own."""

    runs_from_messages = True
    speaks_for_nodes = ("tools",)
    keys: ClassVar[tuple[str, ...]] = (
        "action_requests",
        "review_configs",
        "action_name",
        "allowed_decisions",
        "args_schema",
    )

    @classmethod
    def read(cls, value: Any, schema: Any) -> list[Call] | None:
        requests, configs, name, allowed, args_schema = cls.keys
        if not {requests, configs} <= _record(value).keys():
            return None
        by_name = {str(item.get(name)): item for item in _records(value[configs])}
        calls = []
        for action in _records(value[requests]):
            config = by_name.get(str(action.get("name")), {})
            calls.append(_call(action, config.get(allowed), config.get(args_schema)))
        return calls

    def answer(self, decisions: list[ToolDecision]) -> Any:
        return {"decisions": list(map(self._item, decisions))}

    def answer_schema(self, declared: Any) -> Any:
        return _requires(decisions=_list_of(list(map(self._item_schema, self.calls))))

    def items(self, answer: Any) -> list[Record]:
        return _records(_record(answer).get("decisions"))

    @property
    def covers_all_calls(self) -> bool:
        return True


class JavaScriptMiddleware(BatchedMiddleware):
    """The same in langchain.js."""

    action_key = "editedAction"
    keys = ("actionRequests", "reviewConfigs", "actionName", "allowedDecisions", "argsSchema")


class PerCallMiddleware(_Middleware):
    """HumanInTheLoopMiddleware's question for a single call."""

    asks_within_call = True

    @classmethod
    def read(cls, value: Any, schema: Any) -> list[Call] | None:
        if _record(value).get("type") != "tool_approval":
            return None
        # What is allowed, and the tool's own schema, show only in the answer's schema.
        allowed, args = [] if schema else list(KINDS), None
        for branch in branches(schema, schema):
            parts = _record(branch.get("properties"))
            kind = resolve(parts.get("type"), schema)
            allowed += kind.get("enum") or [kind.get("const")]
            action = _record(resolve(parts.get(cls.action_key), schema).get("properties"))
            if "args" in action:
                args = resolve(action["args"], schema) | {"$defs": schema.get("$defs", {})}
        return [_call(value, allowed, args)]

    def answer(self, decisions: list[ToolDecision]) -> Any:
        return self._item(decisions[0])

    def answer_schema(self, declared: Any) -> Any:
        return declared or self._item_schema(self.calls[0])


class AgentInbox(ReviewShape):
    """Agent Inbox's requests, which a node of the application's own asks and acts on."""

    labels = {
        "approve": ("Accept", "as proposed"),
        "edit": ("Edit", "with your corrections"),
        "reject": ("Ignore", "skips this action"),
        "respond": ("Respond", "sends your text instead"),
    }
    rejects_with_message = False
    names_graph_tools = False
    echoed_arguments = ("action_request", "args")
    action_key = "args"
    # What it calls each kind: in its answer, and in a request's `config`.
    _TYPES = {"approve": "accept", "edit": "edit", "reject": "ignore", "respond": "response"}
    _FLAGS = _TYPES | {"respond": "respond"}

    @classmethod
    def read(cls, value: Any, schema: Any) -> list[Call] | None:
        calls = []
        for request in _records(value):
            config, action = request.get("config"), request.get("action_request")
            if isinstance(config, dict) and action:
                allowed = [kind for kind, flag in cls._FLAGS.items() if config.get(f"allow_{flag}")]
                described = _record(action) | {"description": request.get("description")}
                calls.append(_call(described, allowed))
        return calls or None

    def answer(self, decisions: list[ToolDecision]) -> Any:
        return [self._item(*pair) for pair in zip(self.calls, decisions, strict=True)]

    def _item(self, call: Call, decision: ToolDecision) -> Record:
        said: Any = decision.message if decision.kind == "respond" else None
        if decision.runs:
            args = decision.args if decision.kind == "edit" else call.args
            said = {"action": call.name, "args": args}
        return {"type": self._TYPES[decision.kind], "args": said}

    def answer_schema(self, declared: Any) -> Any:
        action = _requires(action=_TEXT, args=_OBJECT)
        needs = {"edit": _requires(args=action), "response": _requires(args=_TEXT)}
        items = [_one_of([self._TYPES[k] for k in call.allowed], needs) for call in self.calls]
        return _list_of(items) | {"minItems": 1}

    def read_decision(self, call: Call, item: Record) -> ToolDecision:
        kind = next((kind for kind, word in self._TYPES.items() if word == item.get("type")), "")
        return _decision(call, kind, _record(item.get("args")), item.get("args"))

    def normalized(self, answer: Any) -> Any:
        """Its documentation has callers who accept repeat the arguments as text."""
        answer = copy.deepcopy(answer)
        for call, item in zip(self.calls, self.items(answer), strict=False):
            said = item.get("args") if item.get("type") == "accept" else None
            if isinstance(said, dict) and _as_texts(said.get("args")) == _as_texts(call.args):
                said["args"] = call.args
        return answer


# The first that reads a question is its shape.
SHAPES: tuple[type[ReviewShape], ...] = (
    BatchedMiddleware,
    JavaScriptMiddleware,
    PerCallMiddleware,
    AgentInbox,
)


def read_calls(interrupt: Interrupt) -> ReviewShape | None:
    """The question in its shape, or None if it is not about tool calls."""
    value, schema = plain(interrupt.value), plain(interrupt.schema)
    if isinstance(value, str) and "action_request" in value and len(value) < _MAX_JSON_TEXT:
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            return None
    for shape in SHAPES:
        if (calls := shape.read(value, schema)) is not None:
            return shape(calls) if calls else None
    return None


def edits_in_answer(asked: ReviewShape | None, answer: Any) -> Iterator[EditedCall]:
    """The tool calls that an answer edits."""
    if asked is None:
        return
    for call, decision in asked.decided(answer):
        if decision.kind != "edit":
            continue
        if decision.name == call.name:
            yield EditedCall(call.name, decision.args, call.args)
        else:
            replaces = call.name if asked.names_graph_tools else ""
            yield EditedCall(decision.name, decision.args, replaces=replaces)


def _record(value: Any) -> Record:
    return value if isinstance(value, dict) else {}


def _records(value: Any) -> list[Record]:
    items = value if isinstance(value, list) else [value]
    return [item for item in items if isinstance(item, dict)]


def _call(action: Record, allowed: Any, schema: Any = None) -> Call:
    return Call(
        name=str(action.get("name") or action.get("action")),
        args=_record(action.get("args")),
        allowed=tuple(kind for kind in KINDS if isinstance(allowed, list) and kind in allowed),
        description=str(action.get("description") or ""),
        schema=schema,
        id=str(action.get("tool_call_id") or ""),
    )


def _decision(call: Call, kind: str, action: Record, message: Any) -> ToolDecision:
    name = str(action.get("name") or action.get("action") or call.name)
    args = _record(action["args"]) if "args" in action else call.args
    return ToolDecision(kind, name, args, message if isinstance(message, str) else "")


def _as_texts(args: Any) -> dict[str, str] | None:
    if not isinstance(args, dict):
        return None
    return {
        name: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        for name, value in args.items()
    }


def _list_of(items: list[Record]) -> Record:
    return {"type": "array", "prefixItems": items, "minItems": len(items), "maxItems": len(items)}


def _one_of(kinds: list[str], needs: Record) -> Record:
    rules = [{"if": _requires(type={"const": kind}), "then": rule} for kind, rule in needs.items()]
    return _requires(type={"enum": kinds}) | {"allOf": rules}


def _requires(**properties: Any) -> Record:
    return _OBJECT | {"properties": properties, "required": list(properties)}
