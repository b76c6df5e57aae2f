"""The form for one question. It gives exactly the answer that the question's producer expects."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from timetravel import conf
from timetravel.access.masking import masked, masked_text
from timetravel.errors import Invalid
from timetravel.formats.answers import Expected, blank_answer, expected_answer
from timetravel.formats.calls import Call, Producer, Verdict, read_calls
from timetravel.formats.interrupts import Interrupt
from timetravel.formats.values import one_line, same
from timetravel.models import Source
from timetravel.reviews.checking import NO_ANSWER, schema_problem
from timetravel.web.inputs import parse_json, to_json
from timetravel.web.views.markdown import render

from .building import widget_for
from .widgets import Data, Group, Widget

_MIDDLEWARE = {
    "approve": ("Approve", "runs as proposed"),
    "edit": ("Edit", "runs with your corrections"),
    "reject": ("Reject", "does not run, and the agent is told so"),
    "respond": ("Respond", "does not run; your text is its result"),
}
_INBOX = {
    "approve": ("Accept", "as proposed"),
    "edit": ("Edit", "with your corrections"),
    "reject": ("Ignore", "skips this action"),
    "respond": ("Respond", "sends your text instead"),
}


def _text(data: Data, name: str) -> str:
    return str(data.get(name, "")).replace("\r\n", "\n")


@dataclass
class CallForm:
    name: str
    call: Call
    args: dict[str, Any]  # masked
    description: str
    options: list[tuple[str, str, str]]
    takes_message: bool
    arguments: Widget | None
    locked: list[str]
    kind: str = ""
    message: str = ""
    response: str = ""
    as_json: str = ""

    def bind(self, data: Data) -> None:
        self.kind = data.get(self.name, "")
        self.message, self.response = (_text(data, f"{self.name}.{n}") for n in ("why", "response"))
        self.as_json = data.get(f"{self.name}.json", to_json(self.args))
        if self.arguments:
            self.arguments.bind(data)

    def verdict(self) -> Verdict:
        tool = self.call.name
        if self.kind not in [kind for kind, _, _ in self.options]:
            raise Invalid(f"Choose what to do with {tool}.", field=self.name)
        if self.kind == "respond":
            if not self.response.strip():
                raise Invalid(f"Write your response to {tool}.", field=self.name)
            return Verdict("respond", message=self.response)
        if self.kind != "edit":
            return Verdict(self.kind, message=self.message.strip() * self.takes_message)
        if self.arguments:
            args = self.arguments.value()
        else:
            args = parse_json(self.as_json, "The arguments", self.name)
        if same(args, self.args) and "approve" in self.call.allowed:
            raise Invalid(
                f"No argument of {tool} was changed. Change one, or approve.", field=self.name
            )
        return Verdict("edit", tool, args)


class AnswerForm:
    """`prefix` keeps apart the inputs of several questions on one page."""

    def __init__(
        self,
        interrupt: Interrupt,
        data: Data,
        source: Source | None,
        prefix: str,
        named: Expected | None,
        may_edit: Callable[[str], bool],
    ) -> None:
        self.name, self.source, self.asked = f"{prefix}answer", source, read_calls(interrupt)
        self.keep_types = conf.current().inbox_keeps_types
        expected = named or expected_answer(interrupt, keep_types=self.keep_types)
        schema = expected.schema if isinstance(expected.schema, dict) else {}
        self.answers = {
            f"choice-{at}": answer
            for at, (_, answer) in enumerate(expected.choices)
            if not schema_problem(schema, answer)
        }
        self.choices = [
            self._choice(f"choice-{at}", label, answer)
            for at, (label, answer) in enumerate(expected.choices)
            if f"choice-{at}" in self.answers
        ]
        calls = enumerate(self.asked.calls if self.asked else ())
        self.calls = [self._call(f"{prefix}call.{at}", call, may_edit) for at, call in calls]
        closed = bool(named) or "enum" in schema or schema.get("type") == "boolean"
        closed = closed and bool(self.choices)
        self.fields = (
            widget_for(f"{prefix}form", schema) if schema and not (closed or self.calls) else None
        )
        if self.fields and self.fields.shape == "either":
            self.choices = []
        self.takes_text, self.takes_json = not (schema or closed), not (closed or self.calls)
        self.kind = data.get(self.name, "form" if self.fields and not self.choices else "")
        self.text = _text(data, f"{self.name}_text")
        example = blank_answer(schema)
        self.json = data.get(f"{self.name}_json", to_json(example) if example else "")
        for call in self.calls:
            call.bind(data)
        if self.fields:
            self.fields.bind(data)

    def _choice(self, key: str, label: str, answer: Any) -> tuple[str, str, str]:
        shown = masked(answer, self.source)
        label = one_line(shown, 60) if label == one_line(answer, 60) else label
        return key, label, "" if label == shown else to_json(shown)

    def _call(self, name: str, call: Call, may_edit: Callable[[str], bool]) -> CallForm:
        inbox = bool(self.asked and self.asked.producer == Producer.INBOX)
        args = masked(call.args, self.source)
        arguments = (
            widget_for(f"{name}.args", call.schema, args) if "edit" in call.allowed else None
        )
        locked, allowed = [], list(call.allowed)
        if isinstance(arguments, Group):
            locked = [key for key in arguments.parts if not may_edit(f"args.{key}")]
            arguments.parts = {k: part for k, part in arguments.parts.items() if k not in locked}
            if not arguments.parts and "approve" in allowed:
                allowed.remove("edit")
        # By default the middleware only repeats the tool and its arguments.
        said = call.description.partition(f"\n\nTool: {call.name}\nArgs: ")[0]
        said = "" if said == "Tool execution requires approval" else said
        words = _INBOX if inbox else _MIDDLEWARE
        options = [(kind, *words[kind]) for kind in allowed]
        description = render(masked_text(said, self.source)) if said else ""
        return CallForm(name, call, args, description, options, not inbox, arguments, locked)

    @property
    def sends_text(self) -> bool:
        return bool(self.asked and self.asked.producer == Producer.INBOX and not self.keep_types)

    @property
    def touched(self) -> bool:
        if self.kind == "form":
            return bool(self.fields and self.fields.touched)
        return bool(self.kind) or any(call.kind for call in self.calls)

    def answer(self) -> Any:
        """NO_ANSWER if nothing was chosen. It still has to pass `check_answer`."""
        if self.kind == "text":
            return self.text
        if self.kind == "json":
            return parse_json(self.json, "The answer", self.name)
        if self.kind == "form" and self.fields:
            return self.fields.value()
        if self.kind in self.answers:
            return self.answers[self.kind]
        if self.kind:
            raise Invalid("That is not one of the answers on offer.", field=self.name)
        if self.asked:
            verdicts = [call.verdict() for call in self.calls]
            return self.asked.answer(verdicts, keep_types=self.keep_types)
        return NO_ANSWER

    def as_typed(self) -> Any:
        """What was entered, to show back when the form is of no more use."""
        try:
            return self.answer() if self.touched else None
        except Invalid:
            return {"text": self.text, "json": self.json}.get(self.kind)


def answer_form(
    interrupt: Interrupt,
    data: Data | None = None,
    *,
    source: Source | None = None,
    prefix: str = "",
    named: Expected | None = None,
    may_edit: Callable[[str], bool] = lambda name: True,
) -> AnswerForm:
    """Render it inside a form, as `answer`, with `timetravel/reviews/_answer.html`."""
    return AnswerForm(interrupt, data or {}, source, prefix, named, may_edit)
