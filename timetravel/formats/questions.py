"""What a question asks, and which answers it can take.

A graph does not say whether yes or no answers a plain question, so that goes by English wording.
It errs towards not offering them: a reviewer can still send `true` as JSON, whereas `true` sent for
a birthdate breaks the thread.
"""

import re
from dataclasses import dataclass
from typing import Any

from .review_shapes import ReviewShape, read_calls
from .schemas import branches
from .tasks import Interrupt
from .tool_calls import Call, ToolDecision
from .values import one_line, plain

MAX_OPTIONS = 100
_OPTION_KEYS = ("options", "choices")
_PROMPT_KEYS = ("question", "prompt", "message", "title", "description", "text", "task")


def _any_of(words: str) -> str:
    return rf"(?:{'|'.join(words.split())})\b"


_AUXILIARIES = _any_of(
    "am is are was were do does did has have had can could may might must shall should will would"
)
_STATES = _any_of("ok okay ready sure correct right good fine happy safe done all looks? sounds?")
# "Send this transfer?" leaves out its "Shall I".
_ACTIONS = _any_of("""
    accept activate add allow apply archive assign ban block book buy call cancel carry change
    charge close commit continue create credit debit delete deploy disable drop email enable erase
    escalate execute export file go grant import install issue keep launch let lock mail make
    merge migrate move notify open overwrite pay permit place post proceed publish purchase purge
    push really refund release remove renew replace reserve reset restart restore resume retry
    revoke roll run save schedule send ship sign start stop submit suspend transfer try unlock
    update upgrade upload use wipe wire write
""")
_DETAILS = _any_of(
    "address amount code date id name number reason size time title type method details?"
)
_WANTS_A_VALUE = re.compile(
    r"\b(?:what|which|who|whom|whose|when|where|why|how)\b[^.?!]*\?"
    r"|(?:^|[.?!:,]\s+)(?:what|which|how)\b"
    r"|(?:^|[.?!:,]\s+|\b(?:please|you|and|or)\s+)"
    + _any_of("tell provide enter type give describe specify explain choose select pick share list")
    + r"(?!:| of\b)"
    + r"|\b(?:confirm|verify|send me|have|know|get|ask for)\s+your\b"
    + rf"|^\w+ {_DETAILS}\?"
    + r"|\bor\b(?! (?:not|no|reject|deny|decline)\b)[^.?!]*\?"
)
_CLOSED = re.compile(rf"(?:^|[.?!:,]\s+)(?:{_AUXILIARIES}|{_STATES}|{_ACTIONS}).*\?")
_APPROVAL = re.compile(r"(?<![a-z])(?:approv|confirm|authori[sz]|consent|permission|sign.?off)")
_SPELLED_OUT = re.compile(r"""\b(y(?:es)?)['"]?\s*(?:/|\bor\b)\s*['"]?(no?)\b""")


@dataclass(frozen=True, slots=True)
class Expected:
    """The answers that a question takes.

    `choices` pairs a label with a whole answer. `schema` is None if any answer may do.
    """

    choices: list[tuple[str, Any]]
    schema: Any = None


def headline(value: Any) -> str:
    """A question in one line, for lists and notifications."""
    if asked := read_calls(Interrupt(value)):
        return one_line(f"Allow {', '.join(map(_in_brief, asked.calls))}?")
    data = plain(value)
    return one_line(prompt_of(data) or data)


def expected_answer(interrupt: Interrupt, node: str = "") -> Expected:
    """The answers on offer. The name of the `node` that asks may show that it wants approval."""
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


def prompt_of(value: Any) -> str:
    """The sentence that a payload puts to the reviewer, if it has one."""
    if isinstance(value, dict):
        value = next((value[key] for key in _PROMPT_KEYS if isinstance(value.get(key), str)), None)
    return value if isinstance(value, str) else ""


def yes_and_no(value: Any, node: str = "") -> tuple[Any, Any] | None:
    """What to send for Yes and for No, or None if the question does not call for them."""
    text = " ".join(prompt_of(value).lower().split())
    text = text if len(text) <= 1000 else f"{text[:500]} {text[-500:]}"
    if words := _SPELLED_OUT.search(text):
        return words[1], words[2]
    if _WANTS_A_VALUE.search(text):
        return None
    fields = value if isinstance(value, dict) else {}
    labels = [node, *fields, *(fields.get(key) for key in ("type", "kind", "action"))]
    about_approval = _APPROVAL.search(f"{text} {labels}".lower())
    return (True, False) if about_approval or _CLOSED.search(text) else None


def _in_brief(call: Call) -> str:
    """The tool with its first short arguments, which tell one call from the next."""
    texts = (one_line(arg, 31) for arg in call.args.values() if type(arg) in (str, int, float))
    short = [text for text in texts if 0 < len(text) <= 30][:2]
    return f"{call.name} ({', '.join(short)})" if short else call.name


def _for_calls(asked: ReviewShape, schema: Any) -> Expected:
    count, choices = len(asked.calls), []
    for kind in ("approve", "reject"):
        label, _ = asked.labels[kind]
        answer = asked.answer([ToolDecision(kind)] * count)
        choices.append((f"{label} all" if count > 1 else label, answer))
    return Expected(choices, asked.answer_schema(schema))
