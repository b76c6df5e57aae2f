"""The form that settles a run whose outcome is unknown."""

from django import forms

from timetravel.audit.events import Actor
from timetravel.forms import Form, ReasonField
from timetravel.models import Run

from .finish import settle_run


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
