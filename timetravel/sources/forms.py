"""The forms of the Sources page."""

from typing import Any

from django import forms

from timetravel.forms import FilesInput, Form
from timetravel.models import Source

from .backends import without_password


class _AddressInput(forms.TextInput):
    """An input that never sends a password back. The browser keeps what was typed."""

    def __init__(self, placeholder: str | bool = False) -> None:
        super().__init__({"class": "code", "spellcheck": "false", "placeholder": placeholder})

    def format_value(self, value: Any) -> str | None:
        return without_password(value) if value else None


class AttachForm(Form):
    address = forms.CharField(
        label="A SQLite path on the server, or a Postgres URL",
        widget=_AddressInput("postgresql://user:password@host/database"),
    )
    name = forms.CharField(required=False)
    schema = forms.CharField(label="Postgres schema", required=False)
    action = forms.CharField(required=False)


class UploadForm(Form):
    files: Any = forms.Field(
        label="A SQLite file, together with its -wal file if it has one", widget=FilesInput
    )
    name = forms.CharField(label="Name for the copy", required=False)

    def clean_files(self) -> tuple[Any, Any]:
        """The database, and its log if it has one."""
        files = self.cleaned_data["files"]
        logs = [file for file in files if file.name.endswith("-wal")]
        databases = [file for file in files if not file.name.endswith(("-wal", "-shm"))]
        if len(databases) != 1 or len(logs) > 1:
            raise forms.ValidationError(
                "Choose one SQLite file, together with its -wal file if it has one."
            )
        name = databases[0].name
        if logs and logs[0].name != f"{name}-wal":
            raise forms.ValidationError(
                f"{logs[0].name} is not the log of {name}. That is {name}-wal."
            )
        return databases[0], logs[0] if logs else None


class SettingsForm(Form):
    """A source's settings, each sent with the value that the page showed for it.

    Only what the admin changed is saved, so a form that was left open undoes nothing newer.
    """

    graph = forms.CharField(
        label="Graph of its threads", required=False, strip=False, widget=forms.Select
    )
    read_only = forms.BooleanField(label="Read-only: never resume its runs", required=False)
    hand_over = forms.BooleanField(
        label="Hand decisions over: its application takes them from the feed and resumes by itself",
        required=False,
    )
    follow_deletions = forms.BooleanField(
        label="Erase threads here when they are deleted there", required=False
    )
    index_encrypted = forms.BooleanField(
        label="Search its encrypted text, which the index then holds in clear", required=False
    )

    @classmethod
    def showing(cls, source: Source, graphs: list[str]) -> "SettingsForm":
        shown = {name: getattr(source, name) for name in cls.base_fields}
        form = cls(initial=shown, auto_id=False)
        choices = {"": "Tell by metadata and node names"}
        if source.graph and source.graph not in graphs:
            choices[source.graph] = f"{source.graph} (not loaded)"
        form.fields["graph"].widget.choices = choices | {name: name for name in graphs}
        return form

    @classmethod
    def sent(cls, data: Any) -> "SettingsForm":
        return cls(data, initial={name: data.get(f"was_{name}") for name in cls.base_fields})


class MoveForm(Form):
    address = forms.CharField(label="Its new address", widget=_AddressInput())
    schema = forms.CharField(label="Its schema there", required=False)


class RemoveForm(Form):
    confirm = forms.CharField(
        label="Type its name to confirm",
        widget=forms.TextInput({"autocomplete": "off"}),
        error_messages={"required": "Nothing was removed."},
    )
