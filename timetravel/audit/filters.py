"""The filters of the audit trail, for its page, the API, exports and the command."""

import datetime as dt
import json
import re
from typing import Any

from django import forms
from django.contrib.auth import get_user_model
from django.db.models import Q, QuerySet
from django.utils import timezone
from django.utils.text import capfirst
from django_filters import ChoiceFilter, Filter, FilterSet
from drf_spectacular.utils import extend_schema_field

from timetravel.errors import Invalid
from timetravel.forms import ExactTextField, Form
from timetravel.models import AuditEntry, Token

from .events import SHELL, SYSTEM, Event
from .log import with_experiments
from .trail import Selection, threads_with_id

Entries = QuerySet[AuditEntry]
# The groups are named as `timedelta` names its units.
_UNITS = re.compile(
    r"(?P<days>\d{4}-\d\d-\d\d)"
    r"(?P<hours>[Tt ]\d\d(?P<minutes>:?\d\d(?P<seconds>:?\d\d(?P<microseconds>[.,]\d+)?)?)?)?"
)
_EVENTS = [(event.value, capfirst(event.label)) for event in sorted(Event, key=lambda e: e.label)]
_SEARCH = {"autocomplete": "off", "spellcheck": "false"}
_NOT_A_KEY = "thread must be a thread's key, a whole number."


class _TrimmedField(ExactTextField):
    def to_python(self, value: Any) -> str:
        return super().to_python(value).strip()


class _TimeField(_TrimmedField):
    """An ISO date or time, local unless it names a zone. `until` is the end of what it names."""

    def __init__(self, *, name: str, **options: Any) -> None:
        super().__init__(**options)
        self.name = name

    def to_python(self, value: Any) -> Any:
        if not (text := super().to_python(value)):
            return None
        try:
            if not (found := _UNITS.match(text)):
                raise ValueError
            time = dt.datetime.fromisoformat(text)
            if self.name == "until":
                finest = [unit for unit, given in found.groupdict().items() if given][-1]
                time += dt.timedelta(**{finest: 1})
            return (time if time.tzinfo else timezone.make_aware(time)).astimezone(dt.UTC)
        except (ValueError, OverflowError):
            problem = "must be a date or a time, as in 2026-03-31 or 2026-03-31T14:30."
            raise forms.ValidationError(f"{self.name} {problem}") from None


class _TrailForm(Form):
    def __init__(self, data: Any, **options: Any) -> None:
        super().__init__(data, auto_id=False, **options)
        for name in ("since", "until"):
            # A date picker would show a time from the address as blank, and drop it.
            if len(str(data.get(name) or "")) in (0, len("2026-03-31")):
                self.fields[name].widget.input_type = "date"

    def clean(self) -> None:
        since, until = map(self.cleaned_data.get, ("since", "until"))
        if since and until and since >= until:
            self.add_error("until", "The period ends before it starts.")


def _filter(field_class: type[forms.Field], *args: Any, **options: Any) -> Filter:
    found = Filter(*args, **options)
    found.field_class = field_class
    return found


def _time_filter(name: str, lookup: str, help_text: str) -> Any:
    found: Any = _filter(_TimeField, "at", lookup, name=name, help_text=help_text)
    return extend_schema_field(str)(found)  # not only a date-time


class TrailFilter(FilterSet):
    """Filters on the trail. Those on a thread include its experiments' entries."""

    event = ChoiceFilter(
        choices=_EVENTS,
        empty_label="Everything but seals",
        error_messages={"invalid_choice": "No action is named %(value).60r."},
    )
    thread = _filter(
        forms.IntegerField,
        method="by_thread",
        help_text="A thread's key. It also finds an erased thread's entries.",
        min_value=0,
        max_value=10**18,
        error_messages=dict.fromkeys(("invalid", "min_value", "max_value"), _NOT_A_KEY),
        widget=forms.HiddenInput,
    )
    person = _filter(
        _TrimmedField,
        method="by_person",
        help_text="A user's or a token's name.",
        widget=forms.SearchInput({"list": "people", "placeholder": "Anyone", **_SEARCH}),
    )
    thread_id = _filter(
        ExactTextField,
        method="by_thread_id",
        label="Thread ID",
        widget=forms.SearchInput({"placeholder": "Any", **_SEARCH}),
    )
    since = _time_filter("since", "gte", "A date or a time in ISO 8601.")
    until = _time_filter("until", "lt", "A date or a time in ISO 8601. It is included.")

    class Meta:
        model = AuditEntry
        fields = ()
        form = _TrailForm

    def require_valid(self) -> dict[str, Any]:
        """The cleaned values. Raises `Invalid` for the first that is wrong. It makes no query."""
        for name, errors in self.errors.items():
            raise Invalid(errors[0], field=name)
        return dict(self.form.cleaned_data)

    def selection(self, *, seals: bool = True) -> Selection:
        """What matches. Without `seals`, a filter leaves those out unless it names an event."""
        values, entries = self.require_valid(), self.qs
        values["before"] = values["until"]
        names = ("person", "thread_id", "thread", "event", "since", "before")
        given = {name: str(values[name]) for name in names if values[name] not in ("", None)}
        if given and not (seals or values["event"]):
            entries, given["seals"] = entries.exclude(event=Event.SEALED), "left out"
        return Selection(entries, given)

    def by_thread(self, entries: Entries, name: str, value: int) -> Entries:
        return entries.filter(thread_key__in=with_experiments([value]))

    def by_thread_id(self, entries: Entries, name: str, value: str) -> Entries:
        keys = threads_with_id(value).values_list("pk", flat=True)
        return entries.filter(thread_key__in=with_experiments(keys))

    def by_person(self, entries: Entries, name: str, value: str) -> Entries:
        """Match the name that was recorded, and the key, which outlives a rename and an erasure."""
        named = Q(payload__text__istartswith=f'{{"actor":{json.dumps(value)}')
        if not value.isprintable():
            return entries.filter(named)
        model = get_user_model()
        users = model.objects.filter(**{f"{model.USERNAME_FIELD}__iexact": value})
        tokens = Token.objects.filter(name__iexact=value)
        keys = [value, *(actor.key for actor in (SHELL, SYSTEM) if actor.name == value.lower())]
        keys += [f"user:{key}"[:40] for key in users.values_list("pk", flat=True)]
        keys += [f"token:{key}" for key in tokens.values_list("pk", flat=True)]
        return entries.filter(named | Q(actor__in=keys))
