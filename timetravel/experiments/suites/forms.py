"""The forms that save a case, build a suite from a search, and export one."""

import json
from collections.abc import Sequence
from typing import Any

from django import forms
from django.utils.html import format_html

from timetravel.accounts.masking import masks_for
from timetravel.errors import Invalid
from timetravel.experiments.forms import LongForm, number_field, option_field
from timetravel.experiments.options import FORK_OPTIONS
from timetravel.experiments.validation import MAX_NAME, StartingPoint
from timetravel.formats.json_input import exact_float
from timetravel.forms import ExactTextField, Form, line_field
from timetravel.models import Source
from timetravel.reviews.forms.builder import inputs_for
from timetravel.reviews.forms.widgets import edits_of, parse_json
from timetravel.runner.protocol.cases import MAX_ENTRIES, PARTS, Definition, Entry, describe

from .actions import MAX_THREADS, STARTS, root_fields
from .results import masked_entry

_KINDS = {
    "faults": {
        "empty": "A field is empty",
        "missing": "A field is missing",
        "raises": "A node raises",
    },
    "results": {"node": "A node returns", "tool": "A tool replies"},
    "expectations": {
        "visits": "The path visits",
        "avoids": "The path avoids",
        "equals": "A field equals",
        "contains": "A field contains",
        "unchanged": "A field is unchanged",
        "no_error": "No error",
        "no_drift": "No drift",
    },
}
_JUDGES = {
    "no_drift": "It goes as it was recorded",
    "no_error": "It raises no error, however it goes",
}
# What the rows of each part name, and an example of their values.
_PLACEHOLDERS = {
    "faults": ("node or field", "TimeoutError: no answer"),
    "results": ("node or tool", '{"paid": true}'),
    "expectations": ("node or field", "text, a number or JSON"),
}


def _noted(label: str, note: str) -> str:
    return format_html('<span>{} <span class="muted">{}</span></span>', label, note)


def _suite_field(**attributes: Any) -> forms.Field:
    return line_field(_noted("Suite", "new or existing"), list="suites", maxlength=80, **attributes)


def _optional_number(label: str, subject: str, *, whole: bool = True) -> forms.Field:
    widget = forms.TextInput({"inputmode": "numeric" if whole else "decimal"})
    return number_field(label, subject, whole=whole, required=False, widget=widget)


class EntryForm(Form):
    """A row for a new fault, result or expectation. Its inputs are named like `faults.0.kind`."""

    kind = ExactTextField(widget=forms.Select)
    target = ExactTextField(widget=forms.TextInput({"class": "code target", "list": "targets"}))
    value = ExactTextField(widget=forms.TextInput({"class": "code value"}))

    def __init__(self, *, part: str, number: int, focused: bool, **options: Any) -> None:
        super().__init__(**options)
        self.part, (names, example) = part, _PLACEHOLDERS[part]
        row = f"{part.removesuffix('s')} {number}"
        kind, target, value = (field.widget for field in self.fields.values())
        kind.choices = [("", "Choose…"), *_KINDS[part].items()]
        kind.attrs |= {"aria-label": row.capitalize(), "autofocus": focused}
        target.attrs |= {"aria-label": f"{names.capitalize()} of {row}", "placeholder": names}
        value.attrs |= {"aria-label": f"Value of {row}", "placeholder": example}

    def add_prefix(self, field_name: str) -> str:
        return f"{self.prefix}.{field_name}"

    def entry(self) -> Entry | None:
        """What the row says, or None if it is blank."""
        part, data = self.part, self.require_valid()
        kind, target, value = (data.get(name, "").strip() for name in self.fields)
        if kind not in _KINDS[part]:
            if target or value:
                raise Invalid(f"Choose what the row with {target or value} means.", field=part)
            return None
        keys = PARTS[part][kind][0]
        if keys and not target:
            raise Invalid(f"Name the {keys[0]} for “{_KINDS[part][kind]}”.", field=part)
        error = value or "RuntimeError: an injected fault"
        given = {"node": target, "field": target, "value": _json_or_text(value), "error": error}
        if kind == "tool":  # a reply is text
            given |= {"tool": target, "value": value}
        if kind == "node":
            given["value"] = parse_json(value or "{}", f"The result of {target}", part)
        if kind == "contains" and isinstance(given["value"], float):
            given["value"] = value if str(given["value"]) != value else given["value"]  # 2.50
        return {"kind": kind} | {key: given[key] for key in keys}


class BaseEntryFormSet(forms.BaseFormSet):  # type: ignore[type-arg]
    """The rows of one part of a case: those that were sent, and one more if that was asked for."""

    def __init__(self, part: str, data: Any) -> None:
        self.kept: list[forms.BoundField] = []  # a box to remove each entry that the case has
        sent = (at + 1 for at in range(MAX_ENTRIES) if f"{part}.{at}.kind" in data)
        self.sent = max(sent, default=0)
        count = min(self.sent + 1, MAX_ENTRIES) if data.get("add") == part else max(self.sent, 1)
        counts = {f"{part}-TOTAL_FORMS": count, f"{part}-INITIAL_FORMS": 0}
        super().__init__(dict(data.items()) | counts, prefix=part)

    def add_prefix(self, index: Any) -> str:
        return f"{self.prefix}.{index}"

    def get_form_kwargs(self, index: Any) -> dict[str, Any]:
        return {"part": self.prefix, "number": index + 1, "focused": 0 < index == self.sent}


EntryFormSet: Any = forms.formset_factory(EntryForm, BaseEntryFormSet)


class RevisionForm(LongForm):
    """The revision of a case that the person was looking at."""

    revision = number_field("Revision", "The revision", required=False, widget=forms.HiddenInput)


class CaseForm(RevisionForm):
    """A case: the entries that it has, each with a box to remove it, and rows for new ones."""

    add = ExactTextField()  # the part whose "Add another" was pressed
    name = line_field(maxlength=MAX_NAME)
    suite = _suite_field()
    ignore = ExactTextField(
        label=_noted("Ignore drift in", "fields, with commas between them"),
        widget=forms.TextInput({"class": "code", "placeholder": "reply, messages.content, *_at"}),
    )
    reuse_recorded = option_field(FORK_OPTIONS["reuse_recorded"])
    timeout = _optional_number("Timeout, in seconds", "The timeout", whole=False)
    step_limit = _optional_number("Step limit", "The step limit")

    def __init__(
        self, point: StartingPoint, old: dict[str, Any], data: Any, **initial: Any
    ) -> None:
        self.point, self.old = point, Definition.read(old).dump()
        typed = {"ignore": ", ".join(self.old["ignore"]), "timeout": f"{self.old['timeout']:g}"}
        super().__init__(data, initial=self.old | typed | initial)
        masks = masks_for(point.thread.source)
        self.inputs = inputs_for("wrong", point.fields.values(), self.data, point.thread.source)
        self.rows = {part: EntryFormSet(part, self.data) for part in PARTS}
        for part in PARTS:
            for at, entry in enumerate(self.old[part]):
                name, text = f"drop.{part}.{at}", describe(masked_entry(entry, masks))
                self.fields[name] = forms.BooleanField(label=text, required=False)
                self.rows[part].kept.append(self[name])

    @property
    def submitted(self) -> bool:
        """Whether it was sent to be saved, and not for another row."""
        return self.is_bound and not self["add"].data

    @property
    def touched(self) -> bool:
        return any(found.touched for found in self.inputs)

    @property
    def uses_more(self) -> bool:
        """Whether something is set among the inputs that are folded away."""
        return bool(self["ignore"].value() or self["reuse_recorded"].value())

    @property
    def targets(self) -> list[tuple[str, str]]:
        """The names that a row may have, each with what it is."""
        point = self.point
        names = {
            "node": point.node_paths,
            "field": dict.fromkeys([*root_fields(point), *point.fields]),
            "tool": point.graph.info.get("tools", ()) if point.graph else (),
        }
        return [(name, kind) for kind, found in names.items() for name in found]

    def definition(self) -> dict[str, Any]:
        wrong, data = edits_of(self.inputs), self.require_valid()
        found: dict[str, Any] = {part: self._entries(part) for part in PARTS}
        found["faults"] = [
            *(f for f in found["faults"] if not (f["kind"] == "wrong" and f["field"] in wrong)),
            *({"kind": "wrong", "field": name, "value": value} for name, value in wrong.items()),
        ]
        found["ignore"] = list(filter(None, map(str.strip, data["ignore"].split(","))))
        for name in ("reuse_recorded", "timeout", "step_limit"):
            found[name] = self.old[name] if data[name] is None else data[name]
        return found

    def _entries(self, part: str) -> list[Entry]:
        pairs = zip(self.old[part], self.rows[part].kept, strict=True)
        kept = [entry for entry, drop in pairs if not self.cleaned_data[drop.name]]
        return [*kept, *filter(None, (row.entry() for row in self.rows[part]))]


class BuildSuiteForm(LongForm):
    """How to make a case of each thread that a search found."""

    suite = _suite_field(autofocus=True)
    limit = _optional_number(
        _noted("Newest threads to take", f"up to {MAX_THREADS}"), "The number of threads"
    )
    source = ExactTextField(label=_noted("Source", "a suite has one"), widget=forms.Select)
    start = ExactTextField(widget=forms.RadioSelect(choices=list(STARTS.items())))
    node = ExactTextField(widget=forms.TextInput({"class": "code"}))
    judge = ExactTextField(widget=forms.RadioSelect(choices=list(_JUDGES.items())))

    def __init__(self, sources: Sequence[Source], node: str, data: Any) -> None:
        initial = {"limit": 20, "start": "last_turn", "node": node, "judge": "no_drift"}
        super().__init__(data, initial=initial)
        self.sources = sources
        self.fields["source"].widget.choices = [(source.name, source.name) for source in sources]

    def arguments(self) -> dict[str, Any]:
        """What `build_suite` takes, apart from the threads."""
        data, expected = self.require_valid(), [{"kind": "no_error"}]
        return {
            "suite": data["suite"],
            "source": next((s for s in self.sources if s.name == data["source"]), self.sources[0]),
            "start": data["start"] or self.initial["start"],
            "node": data["node"].strip() if data["start"] == "node" else "",
            "limit": self.initial["limit"] if data["limit"] is None else data["limit"],
            "definition": {"expectations": expected} if data["judge"] == "no_error" else {},
        }


class SuiteExportForm(Form):
    unmasked = forms.BooleanField(label="Include masked values as they are", required=False)
    reason = ExactTextField(label=_noted("Reason", "for the audit trail"))


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text, parse_float=exact_float, parse_constant=str)
    except (ValueError, RecursionError, Invalid):
        return text
