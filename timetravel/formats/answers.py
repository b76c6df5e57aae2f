"""What a question asks, and which answers its producer can take."""

from dataclasses import dataclass
from typing import Any

from .calls import Call, Calls, Producer, Verdict, read_calls
from .interrupts import Interrupt
from .prompts import prompt_of, yes_and_no
from .schemas import branches
from .values import one_line, plain

_OPTION_KEYS = ("options", "choices")
MAX_OPTIONS = 100
_OBJECT = {"type": "object"}
_TEXT = {"type": "string"}
_INBOX_LABELS = {"approve": "Accept", "reject": "Ignore"}


@dataclass(frozen=True, slots=True)
class Expected:
    """`choices` pairs a label with a whole answer. `schema` is None if any answer may do."""

    choices: list[tuple[str, Any]]
    schema: Any = None


def headline(value: Any) -> str:
    if asked := read_calls(Interrupt(value)):
        return one_line(f"Allow {', '.join(map(_in_brief, asked.calls))}?")
    data = plain(value)
    return one_line(prompt_of(data) or data)


def expected_answer(interrupt: Interrupt, node: str = "") -> Expected:
    """`node` is the name of the node that asks, which may show that it asks for approval."""
    data, schema = plain(interrupt.value), plain(interrupt.schema)
    if asked := read_calls(interrupt):
        return _for_calls(asked, schema)
    fields = data if isinstance(data, dict) else {}
    options = next((fields[key] for key in _OPTION_KEYS if isinstance(fields.get(key), list)), None)
    if isinstance(schema, dict) and isinstance(schema.get("enum"), list):
        options = schema["enum"]
    if options and len(options) <= MAX_OPTIONS:
        return Expected([(one_line(option, 60), option) for option in options], schema)
    if schema:
        takes_either = any(part.get("type") == "boolean" for part in branches(schema, schema))
        answers = (True, False) if takes_either else None
    else:
        answers = yes_and_no(data, node)
    return Expected(list(zip(("Yes", "No"), answers or (), strict=False)), schema)


def blank_answer(schema: Any) -> Any:
    """An empty answer of the schema's shape, for a person to fill in."""
    properties = schema.get("properties") if isinstance(schema, dict) else None
    if not isinstance(properties, dict):
        return None
    return {
        name: part.get("default", part.get("const")) if isinstance(part, dict) else None
        for name, part in properties.items()
    }


def _in_brief(call: Call) -> str:
    """With its first short arguments, which tell one call of a tool from the next."""
    texts = (one_line(arg, 31) for arg in call.args.values() if type(arg) in (str, int, float))
    short = [text for text in texts if 0 < len(text) <= 30][:2]
    return f"{call.name} ({', '.join(short)})" if short else call.name


def _for_calls(asked: Calls, schema: Any) -> Expected:
    count, inbox = len(asked.calls), asked.producer == Producer.INBOX
    choices = [
        (
            (_INBOX_LABELS[kind] if inbox else kind.title()) + " all" * (count > 1),
            asked.answer([Verdict(kind)] * count),
        )
        for kind in ("approve", "reject")
    ]
    if asked.producer == Producer.PER_CALL:
        return Expected(choices, schema or _decision(asked, asked.calls[0]))
    items = [_response(asked, call) if inbox else _decision(asked, call) for call in asked.calls]
    listed = {"type": "array", "prefixItems": items, "minItems": count, "maxItems": count}
    return Expected(choices, listed | {"minItems": 1} if inbox else _requires(decisions=listed))


def _decision(asked: Calls, call: Call) -> dict[str, Any]:
    needs = {
        "edit": _requires(**{asked.edit_key: _requires(name=_TEXT, args=_OBJECT)}),
        "respond": _requires(message=_TEXT),
        "reject": {"properties": {"message": {"type": ["string", "null"]}}},
    }
    return _one_of(list(call.allowed), needs)


def _response(asked: Calls, call: Call) -> dict[str, Any]:
    alone = Calls(asked.producer, [call])
    kinds = [alone.answer([Verdict(kind)])[0]["type"] for kind in call.allowed]
    action = _requires(action=_TEXT, args=_OBJECT)
    return _one_of(kinds, {"edit": _requires(args=action), "response": _requires(args=_TEXT)})


def _one_of(kinds: list[str], needs: dict[str, Any]) -> dict[str, Any]:
    rules = [{"if": _requires(type={"const": kind}), "then": rule} for kind, rule in needs.items()]
    return _requires(type={"enum": kinds}) | {"allOf": rules}


def _requires(**properties: Any) -> dict[str, Any]:
    return _OBJECT | {"properties": properties, "required": list(properties)}
