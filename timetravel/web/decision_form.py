"""The review page's form: an answer, edits and a reason, kept as typed until they are accepted."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from timetravel.models import Decision, Review
from timetravel.reviews.checking import NO_ANSWER, Proposal
from timetravel.reviews.policies import may_edit
from timetravel.reviews.situation import Situation

from .desk.answers import AnswerForm, answer_form
from .desk.fields import inputs_for
from .inputs import UNTOUCHED, Input


def answer_form_for(situation: Situation, data: Mapping[str, Any], prefix: str = "") -> AnswerForm:
    return answer_form(
        situation.review.interrupt,
        data,
        source=situation.thread.source,
        prefix=prefix,
        named=situation.expected if situation.buttons else None,
        may_edit=partial(may_edit, situation.review),
    )


class DecisionForm:
    def __init__(self, situation: Situation, data: Mapping[str, Any] | None = None) -> None:
        data, source = data or {}, situation.thread.source
        allowed = partial(may_edit, situation.review)
        self.asks = situation.review.kind == Review.Kind.INTERRUPT
        self.answer = answer_form_for(situation, data) if self.asks else None
        self.reason = data.get("reason", "").replace("\r\n", "\n")
        self.inputs = inputs_for("edits", situation.fields.values(), data, source, allowed)
        self.argument = inputs_for(
            "argument_edits", situation.argument.values(), data, source, allowed
        )

    @property
    def editable(self) -> bool:
        return any(found.kind != "locked" for found in (*self.inputs, *self.argument))

    @property
    def edited(self) -> bool:
        return any(found.touched for found in (*self.inputs, *self.argument))

    @property
    def touched(self) -> bool:
        return self.edited or bool(self.answer and self.answer.touched)

    def draft(self) -> Proposal:
        """The edits alone, since the answer may be half written."""
        return Proposal(
            Decision.Action.RESUME, NO_ANSWER, _edits(self.inputs), _edits(self.argument)
        )

    def proposal(self, action: str) -> Proposal:
        answers = self.answer if action == Decision.Action.RESUME else None
        answer = answers.answer() if answers else NO_ANSWER
        return Proposal(action, answer, _edits(self.inputs), _edits(self.argument))

    def as_typed(self) -> dict[str, Any]:
        """What the person entered, for showing back to them when the form itself is of no use."""
        inputs = [
            part for found in (*self.inputs, *self.argument) for part in found.parts or [found]
        ]
        said = {"answer": self.answer and self.answer.as_typed(), "reason": self.reason}
        edited = {found.label: found.as_typed() for found in inputs if found.touched}
        return edited | {name: text for name, text in said.items() if text not in (None, "")}


def _edits(inputs: list[Input]) -> dict[str, Any]:
    values = {found.label: found.value() for found in inputs}
    return {name: value for name, value in values.items() if value is not UNTOUCHED}
