"""An entry taken apart for people to read, on a page or in a report."""

from dataclasses import dataclass
from typing import Any

from timetravel.audit.chain import read_payload
from timetravel.audit.events import Event
from timetravel.audit.lines import Line
from timetravel.formats.diffing import Change, diff_fields
from timetravel.models import Source

from .trail import EDITS, describe, edits_in, masked_details
from .verdicts import count

_SHOWN_APART = {"actor", "thread_id", "reason", "marks", *EDITS}
_LISTED = 5


@dataclass(frozen=True, slots=True)
class Told:
    what: str
    reason: str
    changes: list[Change]
    facts: dict[str, Any]


def tell(event: str, details: dict[str, Any], *, of_thread: bool) -> Told:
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
    return Told(describe(event, details), str(details.get("reason") or ""), changes, facts)


def entry_of(line: Line, source: Source | None = None) -> dict[str, Any]:
    """An exported line, to be shown. With a source, its masks are applied as well."""
    stored = read_payload(line["payload"]) if line["payload"] else line.get("masked")
    details, event = stored if isinstance(stored, dict) else {}, str(line["event"])
    details = masked_details(event, details, source) if source else details
    return {name: line[name] for name in ("seq", "at", "event")} | {
        "person": details.get("actor", line["actor"]),
        "erased": not details,
        "told": tell(event, details, of_thread=True),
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
