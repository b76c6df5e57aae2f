"""The forms for the trail, bundles, retention, legal holds and erasure."""

from typing import Any

from django import forms

from timetravel.errors import Invalid
from timetravel.forms import ExactTextField, FilesInput, Form, line_field

from .export import FORMATS
from .signatures import SavedHead, heads_among, lines_in, public_key

_MAX_HEADS_BYTES = 2**20
_PLAIN = {"autocomplete": "off"}


class RevealForm(Form):
    """Whether to leave the masks off a report or a bundle, and why."""

    unmasked = forms.BooleanField(required=False)
    reveal = line_field("Why it has to be unmasked", **_PLAIN)

    def reason(self) -> str | None:
        """None for masks. A blank reason is for the action to refuse."""
        data = self.require_valid()
        return data["reveal"] if data["unmasked"] else None


class AuditExportForm(RevealForm):
    format = forms.ChoiceField(choices={name: name for name in FORMATS}, required=False)

    def __init__(self, data: Any = None) -> None:
        super().__init__(data)
        reveal = self.fields["reveal"]
        reveal.widget.attrs |= {"class": "why", "placeholder": "Why? This is recorded."}
        reveal.widget.attrs["aria-label"] = reveal.label


class HeadsForm(Form):
    heads = forms.Field(required=False, widget=FilesInput)

    def saved_heads(self) -> list[SavedHead]:
        """Read the uploaded files. Raises `Invalid` for one that is no head of this trail."""
        heads = []
        for file in self.require_valid()["heads"] or ():
            if file.size > _MAX_HEADS_BYTES:
                limit = f"{_MAX_HEADS_BYTES >> 20} MiB"
                raise Invalid(f"{file.name} is larger than {limit}: it is no head.")
            heads += heads_among(lines_in(file, file.name), file.name, {public_key()})
        return heads


class AcknowledgementForm(Form):
    findings = ExactTextField()  # their IDs, with spaces between
    reason = line_field(required=True, maxlength=2000, **_PLAIN)


class BundleImportForm(Form):
    file = forms.FileField(
        label="The bundle's ZIP file",
        allow_empty_file=True,
        error_messages={"required": "Choose the bundle's ZIP file."},
        widget=forms.FileInput({"accept": ".zip"}),
    )
    key = forms.CharField(
        required=False,
        widget=forms.TextInput(
            {"class": "code", "placeholder": "64 hexadecimal digits", "spellcheck": "false"}
            | _PLAIN
        ),
    )
    name = forms.CharField(required=False, widget=forms.TextInput({"maxlength": 100, **_PLAIN}))


class RoundForm(Form):
    action = line_field()  # "apply" or "compact"; anything else is a dry run


class HoldForm(Form):
    reason = line_field(
        "What it is for",
        placeholder="Case 2026-114, disputed refund",
        maxlength=2000,
        required=True,
    )


class LiftForm(Form):
    reason = line_field(maxlength=2000)
    back = line_field()


class BusinessKeyForm(Form):
    key = line_field(
        "Business key",
        placeholder="user_id=u-77",
        required=True,
        spellcheck="false",
        **{"class": "code"},
    )


class _ConfirmationInput(forms.TextInput):
    """A text box that is always shown empty, so that each new preview is confirmed afresh."""

    def format_value(self, value: Any) -> None:
        return None


class ErasureForm(Form):
    preview = line_field()  # a `Preview.token`
    in_store = forms.BooleanField(required=False)
    reason = line_field(placeholder="Erasure request 2026-114", maxlength=2000)
    confirm = ExactTextField(widget=_ConfirmationInput({"required": True, "spellcheck": "false"}))

    def clean_confirm(self) -> None:
        if self.cleaned_data["confirm"].strip().lower() != "erase":
            raise forms.ValidationError("Type the word erase to confirm.")
