"""The choices of the Health page, as its query string has them."""

from collections.abc import Iterable
from typing import Any

from django import forms

from timetravel.forms import Form


class HealthForm(Form):
    source = forms.CharField(required=False, strip=False, widget=forms.Select)
    window = forms.CharField(required=False, widget=forms.HiddenInput)
    view = forms.CharField(required=False, widget=forms.HiddenInput)  # "numbers", or else charts
    nodes = forms.CharField(required=False)  # "all", or else the first few

    def __init__(self, data: Any, sources: Iterable[str]) -> None:
        super().__init__(data)
        choices = [("", "All sources"), *((name, name) for name in sources)]
        self.fields["source"].widget.choices = choices
