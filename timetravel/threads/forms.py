"""The forms of the thread page, and of the page that uploads logs."""

from typing import Any

from django import forms
from django.http import QueryDict

from timetravel.accounts.masking import masked_text
from timetravel.accounts.permissions import Permission, may
from timetravel.audit.events import Actor
from timetravel.formats.rows import Key
from timetravel.forms import ExactTextField, Form, line_field
from timetravel.models import Complaint, Note

from .actions import MAX_REFERENCE
from .logs.storage import pushable

_DATE_ORDERS = {"": "Refuse dates such as 01/02/2026", "dmy": "Day first", "mdy": "Month first"}


class ThreadRevealForm(Form):
    """Why somebody needs a thread's masked values. `allow_reveal` checks the reason."""

    reason = line_field(
        "Why do you need them?",
        maxlength=500,
        required=True,
        pattern=r".*\S.*",
        autofocus=True,
        autocomplete="off",
        placeholder="A ticket, or what you are checking",
    )

    @property
    def ends(self) -> bool:
        """Whether "Mask again" was pressed."""
        return "end" in self.data


class _ReplacingForm(Form):
    """A form that replaces a value, unless somebody else has changed it since the page loaded."""

    was = ExactTextField(widget=forms.HiddenInput)

    def clean_was(self) -> str | None:
        return self.data.get("was")


class ThreadGraphForm(_ReplacingForm):
    """Which graph wrote a thread. `_choose_graph.html` draws it, here and on a review's page."""

    graph = ExactTextField()
    back = ExactTextField()


class NotesForm(_ReplacingForm):
    """A new note and the complaint's reference. `step` is where the note was begun."""

    action = ExactTextField()
    step = ExactTextField(widget=forms.HiddenInput({"data-draft-pin": True}))
    step_name = ExactTextField(widget=forms.HiddenInput({"data-draft-pin": True}))
    keeps_draft = forms.BooleanField(required=False)  # set by the script that keeps drafts
    reference = ExactTextField(
        widget=forms.TextInput(
            {
                "id": "reference",
                "maxlength": MAX_REFERENCE,
                "placeholder": "Complaint reference",
                "aria-label": "Complaint reference",
            }
        )
    )
    text = ExactTextField(
        widget=forms.Textarea(
            {
                "id": "note-text",
                "rows": 2,
                "placeholder": "What did you find? A colleague who opens this link will see it.",
                "aria-label": "A new note",
            }
        )
    )

    def __init__(self, complaint: Complaint | None, data: Any = None) -> None:
        current = complaint.reference if complaint else ""
        super().__init__(data, initial={"was": current, "reference": current})

    def clean_step(self) -> Key | None:
        query = QueryDict(self.cleaned_data["step"].removeprefix("?"))
        return Key(query.get("ns", ""), query.get("checkpoint", "")) if query else None

    def prepare_to_resend(self) -> None:
        """Base the form on the current reference, so that it can be sent again."""
        reference = self.data.get("reference") or self.initial["reference"]
        typed = {name: self.data.get(name) for name in ("text", "step", "step_name")}
        self.data = {**self.initial, "reference": reference, **typed}


class CorrectionForm(_ReplacingForm):
    """A note's text, masked as on the thread page. `action` is "correct" or "withdraw"."""

    action = ExactTextField()
    text = ExactTextField(widget=forms.Textarea({"rows": 6, "aria-label": "The note"}))

    def __init__(self, note: Note, data: Any = None) -> None:
        text = masked_text(note.text, note.thread.source)
        super().__init__(data, initial={"was": note.version, "text": text})

    def prepare_to_resend(self, note: Note) -> None:
        """After a refusal, base the form on the note as the page then shows it."""
        self.data = {"was": note.version, "text": self.data.get("text")}


class LogUploadForm(Form):
    """A log file, with what it may leave unsaid. `import_file` checks the options."""

    file = forms.FileField(
        label="JSON, logfmt, CSV or plain text, gzipped or not",
        allow_empty_file=True,
        error_messages={"required": "Choose one log file."},
    )
    timezone = forms.CharField(
        required=False, widget=forms.TextInput({"placeholder": "UTC", "spellcheck": "false"})
    )
    date_order = forms.CharField(required=False, widget=forms.Select(choices=_DATE_ORDERS.items()))
    source = forms.CharField(required=False, widget=forms.Select)
    encoding = forms.CharField(
        required=False, widget=forms.TextInput({"placeholder": "cp1252", "spellcheck": "false"})
    )

    def __init__(self, actor: Actor, data: Any = None, files: Any = None) -> None:
        super().__init__(data, files)
        anywhere = [("", "Any source")] if may(actor, Permission.PUSH) else []
        names = pushable(actor).values_list("name", "name")
        self.fields["source"].widget.choices = [*anywhere, *names]

    def clean_file(self) -> Any:
        if len(self.files.getlist("file")) > 1:
            raise forms.ValidationError("Choose one log file.")
        return self.cleaned_data["file"]
