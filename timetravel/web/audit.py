"""The audit trail."""

from dataclasses import dataclass
from typing import Any

from django.contrib import messages
from django.http import HttpResponse
from django.shortcuts import redirect

from timetravel.access.permissions import Permission
from timetravel.audit.chain import details_of, find_entries
from timetravel.audit.events import Event
from timetravel.audit.verifying import export_lines, verify
from timetravel.errors import Invalid
from timetravel.formats.diffing import Change, diff_fields
from timetravel.models import AuditEntry

from .pages import Request, page, paged, show

_VERBS = {"resume": "resume", "save": "edit", "reject": "reject"}
_SHOWN_APART = ("actor", "thread_id", "reason", "changes", "argument_changes", "action")


@dataclass(frozen=True, slots=True)
class EntryView:
    entry: AuditEntry
    what: str
    details: dict[str, Any]
    changes: list[Change]
    facts: dict[str, Any]


def _view(entry: AuditEntry) -> EntryView:
    details = details_of(entry) or {}
    edits = details.get("changes", {}) | {
        f"{name} (Send argument)": edit
        for name, edit in details.get("argument_changes", {}).items()
    }
    before, after = (
        {name: edit[side] for name, edit in edits.items() if side in edit}
        for side in ("before", "after")
    )
    what = dict(Event.choices).get(entry.event, entry.event)
    if entry.event == Event.REVIEW_DECIDED and details.get("action") in _VERBS:
        what = f"decided to {_VERBS[details['action']]} a paused run"
        what = f"answered and {what}" if "answer" in details else what
    hidden = {*_SHOWN_APART, *(("source", "ns") if entry.thread_key else ())}
    facts = {
        name.replace("_", " "): value
        for name, value in details.items()
        if name not in hidden and (value != "" or name == "answer")
    }
    return EntryView(entry, str(what), details, diff_fields(before, after), facts)


@page(Permission.AUDIT)
def trail(request: Request) -> HttpResponse:
    event, thread_id = request.GET.get("event", ""), request.GET.get("thread_id", "")
    event = event if event in Event.values else ""
    entries = paged(request, find_entries(event=event, thread_id=thread_id))
    return show(
        request,
        "audit/trail",
        section="audit",
        entries=entries,
        views=list(map(_view, entries)),
        events=Event.choices,
        event=event,
        thread_id=thread_id,
    )


@page(Permission.AUDIT, methods="POST")
def check(request: Request) -> HttpResponse:
    try:
        count, last = verify(export_lines())
        messages.success(request, f"The chain is intact: {count:,} entries, ending in {last[:16]}.")
    except Invalid as error:
        messages.error(request, f"The chain is broken. {error}")
    return redirect("timetravel:audit")
