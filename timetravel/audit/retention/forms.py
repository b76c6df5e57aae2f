"""The forms for retention rounds, legal holds and erasures."""

from django import forms

from timetravel.forms import ExactTextField, Form


def _text(label: str | None = None, **attributes: object) -> ExactTextField:
    """A line of text whose rules, such as that it is given, are the action's."""
    return ExactTextField(label=label, widget=forms.TextInput(attributes))


class RoundForm(Form):
    action = _text()  # "apply" or "compact"; anything else is a dry run


class HoldForm(Form):
    reason = _text(
        "What it is for",
        placeholder="Case 2026-114, disputed refund",
        maxlength=2000,
        required=True,
    )


class LiftForm(Form):
    reason = _text(maxlength=2000)
    back = _text()


class BusinessKeyForm(Form):
    key = _text(
        "Business key",
        placeholder="user_id=u-77",
        required=True,
        spellcheck="false",
        **{"class": "code"},
    )


class ErasureForm(Form):
    preview = _text()  # a `Preview.token`
    in_store = forms.BooleanField(required=False)
    reason = _text(placeholder="Erasure request 2026-114", maxlength=2000)
    confirm = _text(required=True, spellcheck="false")

    def clean_confirm(self) -> None:
        if self.cleaned_data["confirm"].strip().lower() != "erase":
            raise forms.ValidationError("Type the word erase to confirm.")
