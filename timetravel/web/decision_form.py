"""The review page's form: an answer, edits and a reason, kept as typed until they are accepted."""

from collections.abc import Mapping
from typing import Any

from timetravel.errors import Invalid
from timetravel.formats.answers import blank_answer
from timetravel.models import Decision, Review
from timetravel.reviews.checking import NO_ANSWER, Proposal, schema_problem
from timetravel.reviews.situation import Situation

from .inputs import UNTOUCHED, Input, input_for, parse_json, to_json


class DecisionForm:
    def __init__(self, situation: Situation, data: Mapping[str, Any] | None = None) -> None:
        data, expected = data or {}, situation.expected
        self.asks = situation.review.kind == Review.Kind.INTERRUPT
        self.choices = [
            (f"choice-{index}", label, answer, to_json(answer))
            for index, (label, answer) in enumerate(expected.choices)
            if not schema_problem(expected.schema, answer)
        ]
        schema = expected.schema if isinstance(expected.schema, dict) else {}
        self.takes_text = not schema or (schema.get("type") == "string" and "enum" not in schema)
        self.answer_kind = data.get("answer", "")
        self.answer_text = data.get("answer_text", "").replace("\r\n", "\n")
        example = blank_answer(expected.schema) if not self.choices else self.choices[0][2]
        structured = isinstance(example, dict | list)
        self.answer_json = data.get("answer_json", to_json(example) if structured else "")
        self.reason = data.get("reason", "").replace("\r\n", "\n")
        self.inputs = [input_for("edits", field) for field in situation.fields.values()]
        self.argument = [input_for("argument_edits", f) for f in situation.argument.values()]
        for found in (*self.inputs, *self.argument):
            found.bind(data)

    def proposal(self, action: str) -> Proposal:
        answers = self.asks and action == Decision.Action.RESUME
        answer = self._answer() if answers else NO_ANSWER
        return Proposal(action, answer, _edits(self.inputs), _edits(self.argument))

    def as_typed(self) -> dict[str, str]:
        """What the person entered, for showing back to them when the form itself is of no use."""
        inputs = [
            part for found in (*self.inputs, *self.argument) for part in found.parts or [found]
        ]
        answer = {"text": self.answer_text, "json": self.answer_json}.get(self.answer_kind, "")
        said = {"answer": answer, "reason": self.reason}
        edited = {found.label: found.text for found in inputs if found.touched}
        return edited | {name: text for name, text in said.items() if text}

    def _answer(self) -> Any:
        if self.answer_kind == "text":
            return self.answer_text
        if self.answer_kind == "json":
            return parse_json(self.answer_json, "The answer", "answer")
        chosen = [answer for key, _, answer, _ in self.choices if key == self.answer_kind]
        if self.answer_kind and not chosen:
            raise Invalid("That is not one of the answers on offer.", field="answer")
        return chosen[0] if chosen else NO_ANSWER


def _edits(inputs: list[Input]) -> dict[str, Any]:
    values = {found.label: found.value() for found in inputs}
    return {name: value for name, value in values.items() if value is not UNTOUCHED}
