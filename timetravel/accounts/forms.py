"""The forms of the pages for signing in, people and tokens."""

from typing import Any

from django import forms
from django.contrib.auth import get_user_model
from django.contrib.auth.forms import AuthenticationForm, PasswordChangeForm, SetPasswordForm
from django.db.models import QuerySet
from django_filters import Filter, FilterSet

from timetravel.audit.events import Actor
from timetravel.conf import PERSON_ROLES
from timetravel.errors import Forbidden
from timetravel.forms import Form
from timetravel.models import Role, Source

from . import tokens, users
from .actions import Person, SourceRoles
from .permissions import ABOUT, Permission, may

_PROGRAMS_FIRST = sorted(Role.values, key=lambda role: role not in tokens.PROGRAM_ROLES)
_NO_SUCH_ACTION = "That is not something that this page can do."
_LIFETIMES = {"7d": "7 days", "30d": "30 days", "90d": "90 days", "365d": "A year"}


class SignInForm(AuthenticationForm):
    """Show only an unbound one: showing a bound one would check its password, past the throttle."""

    def __init__(self, *args: Any, focus: str = "", **options: Any) -> None:
        super().__init__(*args, **options)
        self.fields["username"].label = "Name"
        self.fields["username"].widget.attrs["spellcheck"] = "false"
        for name, field in self.fields.items():
            field.widget.attrs["autofocus"] = name == focus


def password_form(user: Any, data: Any, *, asks_old: bool) -> "SetPasswordForm[Any]":
    """Django's form for a new password, without its hints."""
    form = (PasswordChangeForm if asks_old else SetPasswordForm)(user, data)
    for field in form.fields.values():
        field.help_text, field.widget.attrs["autofocus"] = "", False
    return form


class NewPersonForm(Form):
    name = forms.CharField(
        error_messages={"required": "Type the name with which they will sign in."},
        max_length=150,
        widget=forms.TextInput(
            {"autocomplete": "off", "autocapitalize": "none", "spellcheck": "false"}
        ),
    )
    role = forms.ChoiceField(choices=[(role, f"{role}: {ABOUT[role]}") for role in PERSON_ROLES])
    # Any name passes here, since `administered_source` decides which ones the admin may give.
    source = forms.Field(required=False, widget=forms.Select)

    def __init__(self, actor: Actor, data: Any = None) -> None:
        super().__init__(data)
        choices = [("", "All sources")] if may(actor, Permission.ADMINISTER) else []
        choices += [(source.name, source.name) for source in tokens.administered_sources(actor)]
        self.fields["source"].widget.choices = choices

    def clean_name(self) -> str:
        name: str = self.cleaned_data["name"]
        if not users.find_user(name) and (twin := users.find_user(name, "iexact")):
            raise forms.ValidationError(f"Somebody is named {twin.get_username()} already.")
        return name


class PersonForm(Form):
    """A person's page. A box's value is a source's key, which is empty for all, and a role."""

    action = forms.ChoiceField(
        choices={name: name for name in ("roles", "link", "disable", "enable")},
        error_messages=dict.fromkeys(("required", "invalid_choice"), _NO_SUCH_ACTION),
    )
    held = forms.Field(required=False, widget=forms.CheckboxSelectMultiple)
    was = forms.Field(required=False, widget=forms.MultipleHiddenInput)

    def __init__(self, actor: Actor, data: Any = None) -> None:
        super().__init__(data)
        self._actor = actor
        self._sources: dict[str, Source | None] = {"": None}
        self._sources |= {str(source.pk): source for source in tokens.administered_sources(actor)}

    def changes(self) -> tuple[list[SourceRoles], list[SourceRoles]]:
        """The roles to add, and those to drop."""
        ticked, was = set(self.cleaned_data["held"]), set(self.cleaned_data["was"])
        return self._roles(ticked - was), self._roles(was - ticked)

    def _roles(self, values: set[str]) -> list[SourceRoles]:
        pairs = [value.partition(":")[::2] for value in sorted(values)]
        if any(key not in self._sources for key, _ in pairs):
            raise Forbidden("One of those sources is gone, or you are not an admin of it.")
        return [(self._sources[key], role) for key, role in pairs]

    def rows(self, person: Person) -> list[dict[str, Any]]:
        """A box for each role on each source. After a refusal, they stay as they were ticked."""
        grants = {(grant.source, grant.role): grant for grant in person.grants}
        shown = {*PERSON_ROLES, *(role for _, role in grants)}
        ticked = self["held"].value() if self["action"].value() == "roles" else None
        rows = []
        for key, source in self._sources.items():
            boxes = []
            for role in (role for role in Role.values if role in shown):
                grant, value = grants.get((source, role)), f"{key}:{role}"
                fixed = bool(grant and grant.from_provider)
                on = bool(grant) if ticked is None or fixed else value in ticked
                boxes.append({"role": role, "value": value, "on": on, "was": grant, "fixed": fixed})
            if source or may(self._actor, Permission.ADMINISTER):
                rows.append({"source": source, "boxes": boxes})
        return rows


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


class PeopleFilter(FilterSet):
    name = Filter(
        method="by_name",
        widget=forms.SearchInput({"placeholder": "Name", "aria-label": "Find a person"}),
    )

    def by_name(self, users: QuerySet[Any], name: str, value: str) -> QuerySet[Any]:
        part = value.replace("\0", "").strip()[:150]
        return users.filter(**{f"{get_user_model().USERNAME_FIELD}__icontains": part})
