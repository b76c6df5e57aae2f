"""Reading the trail for people: which entries they may see, masked and put into words."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from django.contrib.auth import get_user_model
from django.core.exceptions import ValidationError
from django.db.models import QuerySet

from timetravel.accounts.masking import masked, masked_field
from timetravel.accounts.permissions import Permission, visible
from timetravel.formats.diffs import Change, diff_fields
from timetravel.formats.english import counted
from timetravel.formats.values import MASK
from timetravel.models import AuditEntry, Source, Thread, Token

from .events import SHELL, SYSTEM, Actor, Event
from .log import details_of, find_entries, read_payload
from .signatures import Line

_EDITS = ("changes", "argument_changes")
_LABELS = dict(Event.choices)
_VERBS = {"resume": "resume", "save": "edit", "reject": "reject"}

_SHOWN_APART = {"actor", "thread_id", "reason", "marks", *_EDITS}
_LISTED = 5


@dataclass(frozen=True)
class Selection:
    """The entries that some filters match, and those filters as an export names them."""

    entries: QuerySet[AuditEntry]
    filters: dict[str, str]


def entries_for(actor: Actor) -> QuerySet[AuditEntry]:
    """The entries that the actor may read, newest first. A sign-in takes a role on all sources."""
    return visible(actor, find_entries(), "source_key", Permission.AUDIT)


def threads_with_id(thread_id: str) -> QuerySet[Thread]:
    """The threads with this ID, which may have been pasted with spaces around it."""
    return Thread.objects.filter(
        digest__in=[*map(Thread.digest_of, {thread_id, thread_id.strip()})]
    )


def describe(event: str, details: Mapping[str, Any]) -> str:
    """What happened, in words that read on from the actor's name."""
    if event == Event.REVIEW_DECIDED and (verb := _VERBS.get(str(details.get("action")))):
        return f"{'answered and ' if 'answer' in details else ''}decided to {verb} a paused run"
    return str(_LABELS.get(event, event))


def _masked_details(event: str, details: dict[str, Any], source: Source | None) -> dict[str, Any]:
    if event == Event.SEALED:
        return details  # only numbers and digests, which a pattern could match by chance
    shown = dict(masked(details, source))
    for group in _EDITS:
        # A path such as `card.number` would not match across the `before` and `after` between.
        for name, edit in _edits_in(shown, group).items():
            edit |= {side: masked_field(name, value, source) for side, value in edit.items()}
        # A field that is masked whole stays an edit, from one mask to another.
        for name, edit in _edits_in(details, group).items():
            if isinstance(shown.get(group), dict) and shown[group].get(name) == MASK:
                shown[group][name] = dict.fromkeys(edit, MASK)
    if event == Event.THREAD_ERASED and "erased_entries" in details:
        shown["erased_entries"] = details["erased_entries"]
    return shown


def _edits_in(details: Mapping[str, Any], group: str) -> dict[str, dict[str, Any]]:
    """Each edited field, with its `before` and `after`."""
    edits = details.get(group)
    found = edits.items() if isinstance(edits, dict) else ()
    return {name: edit for name, edit in found if isinstance(edit, dict)}


class TrailReader:
    """Reads entries for one page or export, and looks each source and person up once."""

    def __init__(self, *, unmasked: bool = False) -> None:
        self._unmasked = unmasked
        self._names = {SHELL.key: SHELL.name, SYSTEM.key: SYSTEM.name}

    @cached_property
    def _sources(self) -> dict[int | None, Source]:
        return {source.pk: source for source in Source.objects.select_related("origin")}

    def masked(self, event: str, details: dict[str, Any], source_key: int | None) -> dict[str, Any]:
        if self._unmasked:
            return details
        return _masked_details(event, details, self._sources.get(source_key))

    def details(self, entry: AuditEntry) -> dict[str, Any] | None:
        """The entry's details, masked, or None if they were erased."""
        details = details_of(entry)
        return details and self.masked(entry.event, details, entry.source_key)

    def person(self, entry: AuditEntry, details: dict[str, Any] | None) -> str:
        return str((details or {}).get("actor") or self.names([entry.actor]).pop())

    def names(self, keys: Iterable[str]) -> set[str]:
        """What the actors with these keys are called now."""
        keys = list(keys)
        wanted: dict[str, list[str]] = defaultdict(list)
        for kind, _, key in (key.partition(":") for key in keys if key not in self._names):
            wanted[kind].append(key)
        model = get_user_model()
        for kind, rows, name in (
            ("user", model.objects.all(), model.USERNAME_FIELD),
            ("token", Token.objects.all(), "name"),
        ):
            with suppress(ValueError, ValidationError):  # not a key of that table
                found = rows.filter(pk__in=wanted[kind]).values_list("pk", name)
                self._names |= {f"{kind}:{key}": str(called) for key, called in found}
        return {self._names.setdefault(key, key) for key in keys}


@dataclass(frozen=True, slots=True)
class EntryDisplay:
    """An entry taken apart for a page or a report."""

    what: str
    reason: str
    changes: list[Change]
    facts: dict[str, Any]


def format_entry(event: str, details: dict[str, Any], *, of_thread: bool) -> EntryDisplay:
    """Take an entry's masked details apart for display."""
    hidden = _SHOWN_APART | ({"source"} if of_thread else set())
    hidden |= {"action"} if event == Event.REVIEW_DECIDED else set()
    hidden |= {"ns"} if not details.get("ns") else set()
    edits = _edits_in(details, "changes") | {
        f"{name} (Send argument)": edit
        for name, edit in _edits_in(details, "argument_changes").items()
    }
    # Where `changes` is not field by field, it is shown as it is.
    hidden -= {group for group in _EDITS if details.get(group) and not _edits_in(details, group)}
    facts = {
        name.replace("_", " "): _brief(event, name, value)
        for name, value in details.items()
        if name not in hidden and (value not in ("", None, [], {}) or name == "answer")
    }
    changes = [change for name, edit in edits.items() for change in _changes(name, edit)]
    return EntryDisplay(describe(event, details), str(details.get("reason") or ""), changes, facts)


def entry_of(line: Line, source: Source | None = None) -> dict[str, Any]:
    """An exported line, ready for display. With a source, its masks are applied as well."""
    stored = read_payload(line["payload"]) if line["payload"] else line.get("masked")
    details, event = stored if isinstance(stored, dict) else {}, str(line["event"])
    details = _masked_details(event, details, source) if source else details
    return {name: line[name] for name in ("seq", "at", "event")} | {
        "person": details.get("actor", line["actor"]),
        "erased": not details,
        "display": format_entry(event, details, of_thread=True),
    }


def _changes(name: str, edit: dict[str, Any]) -> list[Change]:
    """The changes of one edit. There is one even if both sides are masks that look alike."""
    before, after = ({name: edit[side]} if side in edit else {} for side in ("before", "after"))
    return diff_fields(before, after) or [
        Change(name, "changed", before.get(name), after.get(name))
    ]


def _brief(event: str, name: str, value: Any) -> Any:
    if event == Event.SEALED and name == "threads" and isinstance(value, dict):
        return len(value)
    if name in ("checkpoints", "erased_entries", "findings") and isinstance(value, list):
        return (
            value if len(value) <= _LISTED else f"{counted(len(value), 'item')}, listed in exports"
        )
    return value
