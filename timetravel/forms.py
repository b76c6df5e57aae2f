"""The base class of the pages' forms. Templates render a field with `_field.html`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from django import forms

from .errors import Invalid, TimetravelError
from .pages import status_of


class Form(forms.Form):
    """A Django form that also shows why an action refused its data.

    The form checks the shape of the input. Rules are the action's, since the API and the commands
    must keep them too.
    """

    _refusal: TimetravelError | None = None

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **{"label_suffix": "", **options})

    @contextmanager
    def showing_refusals(self) -> Iterator[None]:
        """Call the action in this block. Its error goes beside the field that it names, if any."""
        try:
            yield
        except TimetravelError as error:
            self.refuse(error)

    def refuse(self, error: TimetravelError) -> None:
        self._refusal = error
        field = error.field if isinstance(error, Invalid) else ""
        self.add_error(field if field in self.fields else None, str(error))

    @property
    def refused_field(self) -> str:
        """The part of the input that the action found at fault, which need not be a form field."""
        return self._refusal.field if isinstance(self._refusal, Invalid) else ""

    @property
    def status(self) -> int:
        """The HTTP status of a page that shows this form."""
        if self._refusal:
            return status_of(self._refusal)
        return 400 if self.errors else 200

    @property
    def error_line(self) -> str:
        """The first error in one line, for a form whose page is not shown again."""
        name, errors = next(iter(self.errors.items()))
        if self._refusal or name not in self.fields:
            return str(errors[0])
        return f"{self[name].label}: {errors[0]}"

    def require_valid(self) -> dict[str, Any]:
        """The cleaned data. Raises `Invalid`, which `page` shows on a page of its own."""
        if not self.is_valid():
            raise Invalid(self.error_line if self.errors else "The form was empty.")
        return self.cleaned_data


class FilesInput(forms.FileInput):
    allow_multiple_selected = True


class ExactTextField(forms.Field):
    """Text as it was sent, with its spaces and any NUL. It is optional."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**{"required": False, **options})

    def to_python(self, value: Any) -> str:
        return "" if value is None else str(value)


def line_field(label: str | None = None, **attributes: object) -> ExactTextField:
    """A line of text whose rules, such as that it is given, are the action's."""
    return ExactTextField(label=label, widget=forms.TextInput(attributes))


class ReasonField(ExactTextField):
    """Why a person acts, for the audit trail. The action says whether it may be empty."""

    def __init__(self, label: str = "Reason", **attributes: Any) -> None:
        widget = forms.Textarea({"rows": 2, "maxlength": 5000, "cols": False, **attributes})
        super().__init__(label=label, widget=widget)

    def to_python(self, value: Any) -> str:
        return super().to_python(value).replace("\r\n", "\n")
