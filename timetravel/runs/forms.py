"""The forms that settle an unknown run, and that set a graph up."""

from dataclasses import dataclass
from typing import Any

from django import forms

from timetravel.accounts.masking import masks_for
from timetravel.audit.events import Actor
from timetravel.errors import Invalid
from timetravel.formats.source_code import masked_code
from timetravel.forms import Form, ReasonField
from timetravel.models import Run

from .finish import settle_run
from .graphs.setup import DEFAULT, Answer, FieldSetup, GraphSetup, Kind, NodeSetup

_NODE_CHOICES = [
    ("safe", "Safe", "It only reads, computes or asks a model. Experiments run it."),
    ("guarded", "Guarded", "It pays, sends or writes. Experiments never run it unasked."),
]
_FIELD_CHOICES = [
    (DEFAULT, "The default is right", "The application never passes another value."),
    ("", "It has to be supplied", "Runs are refused unless a hook or the thread has it."),
]


class SettleForm(Form):
    finding = forms.ChoiceField(
        label="What you found",
        choices=[("effect", "It took effect"), ("no-effect", "It had no effect")],
        widget=forms.RadioSelect,
        error_messages=dict.fromkeys(["required", "invalid_choice"], "Choose what you found."),
    )
    reason = ReasonField("How did you check?", required=True)

    def settle(self, actor: Actor, run: Run) -> bool:
        """Settle the run, and say whether that worked. If not, the form has the reason."""
        if self.is_valid():
            with self.showing_refusals():
                finding, reason = self.cleaned_data["finding"], self.cleaned_data["reason"]
                settle_run(actor=actor, run=run, took_effect=finding == "effect", reason=reason)
        return self.is_valid()


@dataclass(frozen=True, slots=True)
class SetupQuestion:
    """One node or field on the page. `key` names its radio buttons, if it has any."""

    about: NodeSetup | FieldSetup
    key: str = ""
    choices: tuple[tuple[str, str, str], ...] = ()
    chosen: str | None = None
    code: str = ""


class SetupForm(Form):
    """A graph's questions, each sent with the answer that it showed.

    Only a changed one is saved, so a form that was left open cannot undo a colleague's answer.
    """

    def __init__(self, setup: GraphSetup, data: Any = None) -> None:
        super().__init__(data)
        self.setup = setup
        self.subjects = {f"node:{name}": (Kind.NODE, name) for name in setup.nodes}
        self.subjects |= {f"context:{name}": (Kind.CONTEXT, name) for name in setup.fields}
        for key, (kind, _) in self.subjects.items():
            choices = _NODE_CHOICES if kind == Kind.NODE else _FIELD_CHOICES
            for name in (key, f"seen:{key}"):
                self.fields[name] = forms.ChoiceField(
                    choices=[(value, label) for value, label, _ in choices], required=False
                )

    def answers(self) -> list[Answer]:
        if not self.is_valid():
            raise Invalid("That is not one of the answers on this page. Reload it.")
        given = self.cleaned_data
        return [
            Answer(kind, name, given[key], seen=given[f"seen:{key}"])
            for key, (kind, name) in self.subjects.items()
            if key in self.data and given[key] != given[f"seen:{key}"]
        ]

    def _chosen(self, key: str, answer: str) -> str:
        """What the person chose, unless somebody else's answer came first."""
        current = self.data.get(f"seen:{key}") == answer
        return str(self.data.get(key, answer)) if current else answer

    def node_questions(self) -> list[SetupQuestion]:
        questions = []
        for name, node in self.setup.nodes.items():
            key, choices = f"node:{name}", _NODE_CHOICES
            if node.declared == "builtin" and not node.answer:
                continue
            if node.declared == "guarded":
                key, choices = "", []
            elif node.declared != "unclassified":  # it is safe with no answer
                safe = "safe" if node.answer == "safe" else ""
                choices = [(safe, *choices[0][1:]), choices[1]]
            chosen = self._chosen(key, node.answer)
            code = masked_code(node.code, masks_for(None))
            questions.append(SetupQuestion(node, key, tuple(choices), chosen, code))
        return questions

    def field_questions(self) -> list[SetupQuestion]:
        questions = []
        for name, field in self.setup.fields.items():
            key = f"context:{name}"
            if field.required or field.configured or field.preset:
                questions.append(SetupQuestion(field))
            else:
                chosen = self._chosen(key, field.answer)
                questions.append(SetupQuestion(field, key, tuple(_FIELD_CHOICES), chosen))
        return questions
