"""The forms of the pages for people and tokens."""

from typing import Any

from django import forms

from timetravel.audit.events import Actor
from timetravel.forms import Form
from timetravel.models import Role

from . import tokens
from .permissions import ABOUT

_PROGRAMS_FIRST = sorted(Role.values, key=lambda role: role not in tokens.PROGRAM_ROLES)
_LIFETIMES = {"7d": "7 days", "30d": "30 days", "90d": "90 days", "365d": "A year"}


class TokenForm(Form):
    name = forms.CharField(
        max_length=100,
        widget=forms.TextInput({"placeholder": "What will use it", "autocomplete": "off"}),
    )
    role = forms.ChoiceField(choices=[(role, f"{role}: {ABOUT[role]}") for role in _PROGRAMS_FIRST])
    everywhere = forms.BooleanField(label="All sources", required=False)
    # Any name passes here, since `create_token` decides which ones the admin may give.
    sources = forms.Field(required=False, widget=forms.CheckboxSelectMultiple)
    new_source = forms.CharField(
        label="Or a new source, which its first push makes",
        required=False,
        max_length=100,
        widget=forms.TextInput({"autocomplete": "off", "spellcheck": "false"}),
    )
    expires = forms.ChoiceField(
        label="Expires after", choices=_LIFETIMES | {"never": "Never"}, initial="90d"
    )

    def __init__(self, actor: Actor, data: Any = None) -> None:
        super().__init__(data)
        names = [source.name for source in tokens.administered_sources(actor)]
        self.fields["sources"].widget.choices = [(name, name) for name in names]

    def clean(self) -> dict[str, Any]:
        data = self.cleaned_data
        if data.get("new_source"):
            data["sources"].append(data["new_source"])
        # No ticks must not quietly mean the widest token.
        if bool(data["sources"]) == data["everywhere"]:
            self.add_error("sources", "Choose either all sources, or the ones that it needs.")
        return data
