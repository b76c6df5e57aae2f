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
            self._refusal = error
            field = error.field if isinstance(error, Invalid) else ""
            self.add_error(field if field in self.fields else None, str(error))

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
