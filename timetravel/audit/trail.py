"""The entries that a person may read, filtered, with their values masked."""

import datetime as dt
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, Self

from django.contrib.auth import get_user_model
from django.core.exceptions import ValidationError
from django.db.models import Q, QuerySet
from django.utils import timezone

from timetravel.accounts.masking import masked, masked_field
from timetravel.accounts.permissions import Permission, visible
from timetravel.errors import Invalid
from timetravel.formats.diffs import Change, diff_fields
from timetravel.formats.values import MASK
from timetravel.models import AuditEntry, Source, Token

from .events import SHELL, SYSTEM, Actor, Event
from .log import details_of, find_entries, read_payload, with_experiments
from .signatures import Line
from .verification import count

EDITS = ("changes", "argument_changes")
_LABELS = dict(Event.choices)
_VERBS = {"resume": "resume", "save": "edit", "reject": "reject"}
_TIME = re.compile(r"\d{4}-\d\d-\d\d(?P<minute>[T ]\d\d:\d\d(?P<second>:\d\d(?P<part>[.,]\d+)?)?)?")


@dataclass(frozen=True)
class Filters:
    """`thread` is a thread's key, which still finds its entries once its ID is erased."""

    person: str = ""
    thread_id: str = ""
    thread: int | None = None
    event: str = ""
    since: dt.datetime | None = None
    before: dt.datetime | None = None
    seals: bool = True

    @classmethod
    def read(cls, given: Mapping[str, Any]) -> Self:
        names = ("person", "thread_id", "thread", "event", "since", "until")
        text = {name: str(given.get(name) or "") for name in names}
        if text["event"] not in ("", *Event.values):
            raise Invalid(f"No action is named {text['event'][:60]!r}.", field="event")
        if text["thread"] and not re.fullmatch("[0-9]{1,18}", text["thread"]):
            raise Invalid("thread must be a thread's key, a whole number.", field="thread")
        since, before = _time(text["since"], "since"), _time(text["until"], "until")
        if since and before and since >= before:
            raise Invalid("The period ends before it starts.", field="until")
        thread = int(text["thread"]) if text["thread"] else None
        return cls(text["person"].strip(), text["thread_id"], thread, text["event"], since, before)

    def __bool__(self) -> bool:
        return self != Filters()

    def as_json(self) -> dict[str, str]:
        given = asdict(self) | {"seals": "" if self.seals else "left out"}
        return {name: str(value) for name, value in given.items() if value}


def _time(text: str, name: str) -> dt.datetime | None:
    """`until` takes in the whole day, minute or second that it names."""
    if not (text := text.strip()):
        return None
    try:
        if not (found := _TIME.match(text)):
            raise ValueError
        time = dt.datetime.fromisoformat(text)
        if name == "until":
            units = {"part": "microseconds", "second": "seconds", "minute": "minutes"}
            unit = next((unit for group, unit in units.items() if found[group]), "days")
            time += dt.timedelta(**{unit: 1})
        return (time if time.tzinfo else timezone.make_aware(time)).astimezone(dt.UTC)
    except (ValueError, OverflowError):
        raise Invalid(
            f"{name} must be a date or a time, as in 2026-03-31 or 2026-03-31T14:30.", field=name
        ) from None


def entries_for(actor: Actor, filters: Filters) -> QuerySet[AuditEntry]:
    """Newest first. Entries about no source, such as sign-ins, take a role on all of them."""
    entries = find_entries(event=filters.event, thread_id=filters.thread_id)
    if filters.thread is not None:
        entries = entries.filter(thread_key__in=with_experiments([filters.thread]))
    if not filters.seals:
        entries = entries.exclude(event=Event.SEALED)
    wanted = {"at__gte": filters.since, "at__lt": filters.before}
    entries = entries.filter(**{name: value for name, value in wanted.items() if value is not None})
    if filters.person:
        entries = entries.filter(_by(filters.person))
    return visible(actor, entries, "source_key", Permission.AUDIT)


def _by(person: str) -> Q:
    """By the name that was recorded, and by key, which outlives a new name and an erasure."""
    found = Q(payload__text__istartswith=f'{{"actor":{json.dumps(person)}')
    if not person.isprintable():
        return found
    model = get_user_model()
    users = model.objects.filter(**{f"{model.USERNAME_FIELD}__iexact": person})
    tokens = Token.objects.filter(name__iexact=person)
    keys = [person, *(actor.key for actor in (SHELL, SYSTEM) if actor.name == person.lower())]
    keys += [f"user:{key}"[:40] for key in users.values_list("pk", flat=True)]
    keys += [f"token:{key}" for key in tokens.values_list("pk", flat=True)]
    return found | Q(actor__in=keys)


def describe(event: str, details: Mapping[str, Any]) -> str:
    """What happened, in words that read on from the actor's name."""
    if event == Event.REVIEW_DECIDED and (verb := _VERBS.get(str(details.get("action")))):
        return f"{'answered and ' * ('answer' in details)}decided to {verb} a paused run"
    return str(_LABELS.get(event, event))


def masked_details(event: str, details: dict[str, Any], source: Source | None) -> dict[str, Any]:
    if event == Event.SEALED:
        return details  # only numbers and digests, which a pattern could match by chance
    shown = dict(masked(details, source))
    for group in EDITS:
        # A path such as `card.number` would not match across the `before` and `after` between.
        for name, edit in edits_in(shown, group).items():
            edit |= {side: masked_field(name, value, source) for side, value in edit.items()}
        # A field that is masked whole stays an edit, from one mask to another.
        for name, edit in edits_in(details, group).items():
            if isinstance(shown.get(group), dict) and shown[group].get(name) == MASK:
                shown[group][name] = dict.fromkeys(edit, MASK)
    if event == Event.THREAD_ERASED and "erased_entries" in details:
        shown["erased_entries"] = details["erased_entries"]
    return shown


def edits_in(details: Mapping[str, Any], group: str) -> dict[str, dict[str, Any]]:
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
        return masked_details(event, details, self._sources.get(source_key))

    def details(self, entry: AuditEntry) -> dict[str, Any] | None:
        """None if they were erased."""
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


# MERGED: An entry taken apart for people to read, on a page or in a report.

_SHOWN_APART = {"actor", "thread_id", "reason", "marks", *EDITS}
_LISTED = 5


@dataclass(frozen=True, slots=True)
class EntryDisplay:
    what: str
    reason: str
    changes: list[Change]
    facts: dict[str, Any]


def format_entry(event: str, details: dict[str, Any], *, of_thread: bool) -> EntryDisplay:
    """The details are masked already."""
    hidden = _SHOWN_APART | ({"source"} if of_thread else set())
    hidden |= {"action"} if event == Event.REVIEW_DECIDED else set()
    hidden |= {"ns"} if not details.get("ns") else set()
    edits = edits_in(details, "changes") | {
        f"{name} (Send argument)": edit
        for name, edit in edits_in(details, "argument_changes").items()
    }
    # Where `changes` is not field by field, it is shown as it is.
    hidden -= {group for group in EDITS if details.get(group) and not edits_in(details, group)}
    facts = {
        name.replace("_", " "): _brief(event, name, value)
        for name, value in details.items()
        if name not in hidden and (value not in ("", None, [], {}) or name == "answer")
    }
    changes = [change for name, edit in edits.items() for change in _changes(name, edit)]
    return EntryDisplay(describe(event, details), str(details.get("reason") or ""), changes, facts)


def entry_of(line: Line, source: Source | None = None) -> dict[str, Any]:
    """An exported line, to be shown. With a source, its masks are applied as well."""
    stored = read_payload(line["payload"]) if line["payload"] else line.get("masked")
    details, event = stored if isinstance(stored, dict) else {}, str(line["event"])
    details = masked_details(event, details, source) if source else details
    return {name: line[name] for name in ("seq", "at", "event")} | {
        "person": details.get("actor", line["actor"]),
        "erased": not details,
        "told": format_entry(event, details, of_thread=True),
    }


def _changes(name: str, edit: dict[str, Any]) -> list[Change]:
    """Two masks look alike, but the field was edited all the same."""
    before, after = ({name: edit[side]} if side in edit else {} for side in ("before", "after"))
    return diff_fields(before, after) or [
        Change(name, "changed", before.get(name), after.get(name))
    ]


def _brief(event: str, name: str, value: Any) -> Any:
    if event == Event.SEALED and name == "threads" and isinstance(value, dict):
        return len(value)
    if name in ("checkpoints", "erased_entries", "findings") and isinstance(value, list):
        return value if len(value) <= _LISTED else f"{count(len(value), 'item')}, listed in exports"
    return value
