"""The audit trail: reading, exporting and verifying it."""

import io
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import urlencode

from django.http import HttpResponse, StreamingHttpResponse
from django.http.response import HttpResponseBase
from django.utils import timezone
from django.utils.http import content_disposition_header

from timetravel.access.permissions import Permission, visible
from timetravel.audit.events import Event
from timetravel.audit.heads import file_name, heads_among, heads_folder, signed_head
from timetravel.audit.lines import dump_line, lines_in
from timetravel.audit.signing import public_key
from timetravel.audit.verifying import examine, export_lines
from timetravel.errors import Invalid
from timetravel.evidence.checking import check_recent, describe
from timetravel.evidence.exporting import FORMATS, Export
from timetravel.evidence.telling import Told, tell
from timetravel.evidence.trail import Filters, Reader, entries_for
from timetravel.evidence.verdicts import own_heads, trail_sentences
from timetravel.formats.rows import Key
from timetravel.models import AuditEntry, Run, Thread

from .addresses import step_url
from .pages import Request, page, paged, show

FILTERS = ("person", "thread_id", "thread", "event", "since", "until")
CHECKED_THREADS = 200
MAX_HEADS_BYTES = 2**20
_SUGGESTED_PEOPLE = 50
_OUTSIDE = (Event.RESUMED_OUTSIDE, Event.EDITED_OUTSIDE)


@dataclass(frozen=True, slots=True)
class EntryView:
    """There is no link to a thread that is gone, or to a run that has no page."""

    entry: AuditEntry
    person: str
    told: Told
    details: dict[str, Any] | None
    thread_url: str
    has_run: bool

    @property
    def tone(self) -> str:
        event = self.entry.event
        return "decision" if event == Event.REVIEW_DECIDED else "outside" * (event in _OUTSIDE)


def _views(entries: list[AuditEntry], reader: Reader) -> list[EntryView]:
    threads = Thread.objects.only("pk").in_bulk({entry.thread_key for entry in entries})
    runs = Run.objects.filter(live=True).only("pk").in_bulk({entry.run_key for entry in entries})
    views = []
    for entry in entries:
        details, thread = reader.details(entry), threads.get(entry.thread_key)
        url = thread.get_absolute_url() if thread else ""
        if url and details and entry.event in _OUTSIDE:
            url += step_url(Key(str(details.get("ns", "")), str(details.get("checkpoint_id", ""))))
        told = tell(entry.event, details or {}, of_thread=bool(entry.thread_key))
        person = reader.person(entry, details)
        views.append(EntryView(entry, person, told, details, url, entry.run_key in runs))
    return views


@page(Permission.AUDIT)
def trail(request: Request) -> HttpResponse:
    given = {name: request.GET.get(name, "") for name in FILTERS}
    given["event"] = given["event"] if given["event"] in Event.values else ""
    everything, reader, error = entries_for(request.actor, Filters()), Reader(), None
    try:
        found = entries_for(request.actor, Filters.read(given))
    except Invalid as problem:
        found, error = everything.none(), problem
    entries = paged(request, found if given["event"] else found.exclude(event=Event.SEALED))
    people = everything.order_by("actor").values_list("actor", flat=True).distinct()
    return show(
        request,
        "audit/trail",
        400 if error else 200,
        section="audit",
        entries=entries,
        views=_views(list(entries), reader),
        events=sorted(Event.choices, key=lambda choice: choice[1]),
        people=sorted(reader.names(people[:_SUGGESTED_PEOPLE])),
        given=given,
        inputs={name: _input_for(given[name]) for name in ("since", "until")},
        query=urlencode({name: text for name, text in given.items() if text}, errors="replace"),
        zone=timezone.get_current_timezone_name(),
        error=error,
    )


def _input_for(time: str) -> str:
    """A date picker would show a time from the address as blank, and drop it."""
    return "date" if len(time) in (0, len("2026-03-31")) else "text"


def reason_to_reveal(request: Request) -> str | None:
    return request.POST.get("reveal", "") if "unmasked" in request.POST else None


def attachment(name: str) -> dict[str, str]:
    return {"Content-Disposition": str(content_disposition_header(True, name))}


@page(Permission.AUDIT, methods="POST")
def export(request: Request) -> HttpResponseBase:
    """A POST, since it is recorded: no link on another site can make an auditor export."""
    form, reveal = request.POST.get("format", "jsonl"), reason_to_reveal(request)
    filters = Filters.read(request.GET.dict() | request.POST.dict())
    if filters and not filters.event:  # as on the page; only the whole trail needs its seals
        filters = replace(filters, seals=False)
    made = Export(actor=request.actor, filters=filters, form=form, reveal=reveal)
    return StreamingHttpResponse(
        made, content_type=FORMATS[form], headers=attachment(made.file_name)
    )


@page(Permission.AUDIT)
def head(request: Request) -> HttpResponse:
    line = signed_head()
    return HttpResponse(
        dump_line(line), content_type="application/json", headers=attachment(file_name(line))
    )


@page(Permission.AUDIT, methods="GET POST")
def check(request: Request) -> HttpResponse:
    result = _verify(request) if request.method == "POST" else {}
    return show(
        request,
        "audit/verify",
        400 if "bad_head" in result else 200,
        section="audit",
        key=public_key(),
        saving=heads_folder() is not None,
        limit=CHECKED_THREADS,
        **result,
    )


def _verify(request: Request) -> dict[str, Any]:
    heads = []
    try:
        for file in request.FILES.getlist("heads"):
            name = str(file.name)
            if (file.size or 0) > MAX_HEADS_BYTES:
                raise Invalid(f"{name} is larger than {MAX_HEADS_BYTES >> 20} MiB: it is no head.")
            heads += heads_among(lines_in(io.BytesIO(file.read()), name), name, {public_key()})
    except Invalid as error:
        return {"bad_head": str(error)}
    try:
        verdict = examine(export_lines(), [*heads, *own_heads()])
    except Invalid as error:
        return {"broken": str(error)}
    seals = visible(request.actor, AuditEntry.objects.all(), "source_key", Permission.AUDIT)
    report, total = check_recent(seals, CHECKED_THREADS)
    return {
        "verdict": verdict,
        "sentences": trail_sentences(verdict)[1:],
        "report": report,
        "findings": describe(report.findings),
        "left": max(total - CHECKED_THREADS, 0),
    }
