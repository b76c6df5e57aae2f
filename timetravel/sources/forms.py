"""The forms of the Sources page."""

from typing import Any

from django import forms

from timetravel.forms import FilesInput, Form
from timetravel.models import Source

from .agent_servers.connection import API_KEY_HEADER
from .backends import without_password


class _AddressInput(forms.TextInput):
    """An input that never sends a password back. The browser keeps what was typed."""

    def __init__(self, placeholder: str | bool = False) -> None:
        super().__init__({"class": "code", "spellcheck": "false", "placeholder": placeholder})

    def format_value(self, value: Any) -> str | None:
        return without_password(value) if value else None


class _HeadersInput(forms.Textarea):
    """A box whose text is never sent back."""

    def __init__(self) -> None:
        hint = "Authorization: Bearer …"
        super().__init__({"class": "code", "rows": 2, "spellcheck": "false", "placeholder": hint})

    def format_value(self, value: Any) -> None:
        return None


class _PlaceForm(Form):
    """Where a store is. Secrets are typed in, since a page must not name the server's variables."""

    api_key = forms.CharField(
        label="API key", required=False, widget=forms.PasswordInput({"autocomplete": "off"})
    )
    headers = forms.CharField(label="Headers, one to a line", required=False, widget=_HeadersInput)

    def clean_headers(self) -> dict[str, str]:
        lines = [line.partition(":") for line in self.cleaned_data["headers"].splitlines() if line]
        if not all(colon for _, colon, _ in lines):
            raise forms.ValidationError("Write each as a name, a colon and a value.")
        return {name: value for name, _, value in lines}

    def clean(self) -> dict[str, Any]:
        typed = self.cleaned_data
        if key := typed.pop("api_key", ""):
            typed["headers"] = typed.get("headers", {}) | {API_KEY_HEADER: key}
        return typed


class AttachForm(_PlaceForm):
    address = forms.CharField(
        label="A SQLite path on the server, or the URL of Postgres, MongoDB or an Agent Server",
        widget=_AddressInput("postgresql://user:password@host/database"),
    )
    name = forms.CharField(required=False)
    schema = forms.CharField(label="Schema, or MongoDB database", required=False)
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
    resume_as_own_user = forms.BooleanField(
        label="Resume other users' runs as its own user, whom the graphs' nodes then see",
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


class MoveForm(_PlaceForm):
    address = forms.CharField(label="Its new address", widget=_AddressInput())
    schema = forms.CharField(label="Its schema there", required=False)


class PairForm(_PlaceForm):
    server = forms.CharField(
        label="Its server's URL", widget=_AddressInput("http://127.0.0.1:2026")
    )


class RemoveForm(Form):
    confirm = forms.CharField(
        label="Type its name to confirm",
        widget=forms.TextInput({"autocomplete": "off"}),
        error_messages={"required": "Nothing was removed."},
    )
