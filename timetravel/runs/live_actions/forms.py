"""The forms of live actions, second approvals, bulk retries and recoveries."""

import json
from dataclasses import dataclass
from typing import Any

from django import forms

from timetravel.archive.graph_match import level_of
from timetravel.errors import Invalid
from timetravel.forms import Form, ReasonField
from timetravel.runs.unfinished import Work, WorkProgress

from .preconditions import Position
from .recovery import Recovery, Results

_KEYS: dict[str, Any] = {"min_value": 0, "max_value": 2**63 - 1}


class _ReasonedForm(Form):
    """A form whose page shows its first error at the top, in the element with the ID `error`."""

    reason = ReasonField(required=True)

    def __init__(self, data: Any = None) -> None:
        super().__init__(data, auto_id=False)

    def add_error(self, field: str | None, error: Any) -> None:
        super().add_error(field, error)
        if field == "reason":
            self.fields[field].widget.attrs |= {"aria-describedby": "error", "autofocus": True}


class ActionQueryForm(Form):
    """Which live action a page is about, as its address says."""

    action = forms.CharField(required=False)
    checkpoint = forms.CharField(required=False, strip=False, empty_value=None)
    ns = forms.CharField(required=False, strip=False)
    experiment = forms.IntegerField(required=False, **_KEYS)

    def clean_ns(self) -> str | None:
        """An empty namespace names the root graph, and a missing one names none."""
        return self.cleaned_data["ns"] if "ns" in self.data else None


class ActionForm(_ReasonedForm):
    seen = forms.CharField(required=False)
    reason = ReasonField(required=True, form="operation")
    confirm_stalled = forms.BooleanField(required=False)
    confirm_repeat = forms.BooleanField(required=False)


class SecondApprovalForm(_ReasonedForm):
    approval = forms.IntegerField(**_KEYS)
    verdict = forms.ChoiceField(choices=[("approve", "Approve"), ("decline", "Turn down")])


class RetryQueryForm(Form):
    """Which error a bulk retry is about, and after which thread its page begins."""

    error = forms.IntegerField(min_value=-(2**63), max_value=2**63 - 1)
    after = forms.IntegerField(required=False, **_KEYS)


class RetryForm(_ReasonedForm):
    thread = forms.Field(required=False, widget=forms.CheckboxSelectMultiple)

    def clean_thread(self) -> dict[int, str]:
        """Each ticked thread's key, with how the page saw that thread."""
        ticked = (value.partition(":") for value in self.cleaned_data["thread"])
        return {forms.IntegerField(**_KEYS).clean(key): seen for key, _, seen in ticked}


@dataclass(frozen=True, slots=True)
class WorkRow:
    """One unfinished tool call or node, with its fields of the form."""

    work: Work
    choice: forms.BoundField
    text: forms.BoundField
    goto: forms.BoundField | None
    state_fields: list[str]


class RecoveryForm(ActionForm):
    """What is to become of each unfinished tool call or node."""

    reason = ReasonField()
    approval = forms.CharField(required=False)
    do = forms.ChoiceField(
        label="The button",
        choices=[(name, name) for name in ("go", "second", "end")],
        error_messages={"required": "Choose whether to go on or to end the run."},
    )

    def __init__(self, recovery: Recovery, data: Any = None, typed: Results | None = None) -> None:
        """Add a row for each. `typed` is what a refused attempt gave, to be offered again."""
        super().__init__(data)
        graph = recovery.position.catalog.match(recovery.thread).graph
        self.rows = []
        for number, work in enumerate(recovery.position.work):
            level = level_of(graph, work.key.ns) if graph else {}
            said = (typed or {}).get(work.id, {})
            chosen = _first_choice(work, said, recovery.position)
            self.rows.append(self._add_row(f"work{number}", work, level, said, chosen))

    def _add_row(
        self, name: str, work: Work, level: dict[str, Any], said: dict[str, Any], chosen: str
    ) -> WorkRow:
        started = work.progress != WorkProgress.NOT_STARTED
        choices = [("run", "Try it again" if started else "Run it")]
        if not work.why_no_result:
            choices.append(("result", "Give its result"))
            if work.call_id or f"__error_handler__{work.node}" in level.get("nodes", ()):
                choices.append(("error", "Give an error"))
        self.fields[name] = forms.ChoiceField(
            choices=choices, initial=chosen, required=False, widget=forms.RadioSelect
        )
        value = said.get(chosen, "")
        self.fields[f"{name}_text"] = forms.CharField(
            initial=value if isinstance(value, str) else json.dumps(value, ensure_ascii=False),
            required=False,
            widget=forms.Textarea({"rows": 2, "placeholder": " "}),  # lets CSS see that it is empty
        )
        edges = () if work.call_id else level.get("edges", ())
        ends = [(to, to) for start, to, conditional in edges if conditional and start == work.node]
        if ends:
            self.fields[f"{name}_goto"] = forms.ChoiceField(
                choices=[("", "Where its edges lead"), *ends],
                initial=said.get("goto"),
                required=False,
            )
        goto = self[f"{name}_goto"] if ends else None
        return WorkRow(work, self[name], self[f"{name}_text"], goto, list(level.get("fields", ())))

    def results(self, *, ending: bool) -> Results:
        """The results given. Text that would not be sent is refused: the step would run instead."""
        found: Results = {}
        for row in self.rows:
            work, choice = row.work, self.cleaned_data[row.choice.name]
            text = self.cleaned_data[row.text.name].replace("\r\n", "\n")
            where = f"results.{work.id}"
            if choice not in ("result", "error"):
                if text:
                    raise Invalid(
                        f"You wrote something for {work.name}, but did not choose to give it. "
                        "Choose that, or clear the text.",
                        field=where,
                    )
                if not (choice or ending or work.why_no_result):
                    raise Invalid(f"Choose what to do about {work.name}.", field=where)
            elif text or not ending:
                as_text = work.call_id or choice == "error"
                found[work.id] = {choice: text if as_text else _parsed(text, work)}
                if row.goto and choice == "result":
                    found[work.id]["goto"] = self.cleaned_data[row.goto.name]
        return found


def _first_choice(work: Work, said: dict[str, Any], position: Position) -> str:
    """What the form starts with. Repeating what may have had its effect is never preselected."""
    if said:
        return "error" if "error" in said else "result"
    if work.why_no_result or position.had_no_effect:
        return "run"
    return "result" if position.took_effect else ""


def _parsed(text: str, work: Work) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise Invalid(
            f'The result for {work.name} must be JSON, such as {{"field": "value"}}. Give {{}} if '
            "it sets nothing.",
            field=f"results.{work.id}",
        ) from None
