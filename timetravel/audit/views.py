"""The audit trail: reading, exporting and verifying it."""

import io
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import urlencode

from django.contrib import messages
from django.http import FileResponse, HttpResponse, StreamingHttpResponse
from django.http.response import HttpResponseBase
from django.shortcuts import redirect
from django.utils import timezone
from django.utils.http import content_disposition_header

from timetravel.accounts.permissions import Permission, require, visible
from timetravel.archive.queries import thread_for
from timetravel.audit.bundles.actions import import_bundle
from timetravel.audit.bundles.export import bundle_file
from timetravel.audit.bundles.export import file_name as export_file_name
from timetravel.audit.bundles.report import Evidence, render_report
from timetravel.audit.seals.actions import acknowledge, chosen_problems
from timetravel.audit.seals.verification import check_recent, check_thread, describe
from timetravel.errors import Conflict, Invalid
from timetravel.formats.rows import Key
from timetravel.models import AuditEntry, Run, Thread
from timetravel.models.audit import ImportedBundle
from timetravel.pages import Request, page, paged, show, status_of, step_url

from .bundles import MAX_BYTES
from .events import Event
from .export import FORMATS, Export
from .signatures import (
    dump_line,
    file_name,
    heads_among,
    heads_folder,
    lines_in,
    public_key,
    read_key,
    signed_head,
)
from .trail import EntryDisplay, Filters, TrailReader, entries_for, entry_of, format_entry
from .verification import examine, export_lines, own_heads, trail_sentences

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
    told: EntryDisplay
    details: dict[str, Any] | None
    thread_url: str
    has_run: bool

    @property
    def tone(self) -> str:
        event = self.entry.event
        return "decision" if event == Event.REVIEW_DECIDED else "outside" * (event in _OUTSIDE)


def _views(entries: list[AuditEntry], reader: TrailReader) -> list[EntryView]:
    threads = Thread.objects.only("pk").in_bulk({entry.thread_key for entry in entries})
    runs = Run.objects.filter(live=True).only("pk").in_bulk({entry.run_key for entry in entries})
    views = []
    for entry in entries:
        details, thread = reader.details(entry), threads.get(entry.thread_key)
        url = thread.get_absolute_url() if thread else ""
        if url and details and entry.event in _OUTSIDE:
            url += step_url(Key(str(details.get("ns", "")), str(details.get("checkpoint_id", ""))))
        told = format_entry(entry.event, details or {}, of_thread=bool(entry.thread_key))
        person = reader.person(entry, details)
        views.append(EntryView(entry, person, told, details, url, entry.run_key in runs))
    return views


@page(Permission.AUDIT)
def trail(request: Request) -> HttpResponse:
    given = {name: request.GET.get(name, "") for name in FILTERS}
    given["event"] = given["event"] if given["event"] in Event.values else ""
    everything, reader, error = entries_for(request.actor, Filters()), TrailReader(), None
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


# MERGED: A thread's evidence: its seals, its report and its bundle, and importing a bundle.


@page(Permission.AUDIT)
def overview(request: Request, key: int) -> HttpResponse:
    thread = thread_for(request.actor, key)
    require(request.actor, Permission.AUDIT, thread.source)
    return _overview(request, thread)


def _overview(
    request: Request, thread: Thread, error: Invalid | Conflict | None = None
) -> HttpResponse:
    return show(
        request,
        "audit/bundles/overview",
        status_of(error) if error else 200,
        error=error,
        reason=request.POST.get("reason", ""),
        section="threads",
        thread=thread,
        report=check_thread(thread),
        outside=thread.outside_actions.count(),
        **_imported(thread),
    )


@page(Permission.AUDIT, methods="POST")
def acknowledgement(request: Request, key: int) -> HttpResponse:
    thread = thread_for(request.actor, key)
    require(request.actor, Permission.AUDIT, thread.source)
    try:
        found = chosen_problems(check_thread(thread), request.POST.get("findings", "").split())
        acknowledge(actor=request.actor, findings=found, reason=request.POST.get("reason", ""))
    except (Invalid, Conflict) as error:
        return _overview(request, thread, error)
    messages.success(request, "Your acknowledgement is on the trail.")
    return redirect("timetravel:evidence", thread.pk)


def _imported(thread: Thread) -> dict[str, Any]:
    if (found := ImportedBundle.objects.filter(thread=thread).first()) is None:
        return {}
    lines = (line for line in found.entries if line["event"] != Event.SEALED)
    return {"imported": found, "entries": [entry_of(line, thread.source) for line in lines]}


@page(Permission.AUDIT, methods="POST")
def report(request: Request, key: int) -> HttpResponse:
    thread, reveal = thread_for(request.actor, key), reason_to_reveal(request)
    evidence = Evidence(actor=request.actor, thread=thread, reveal=reveal, what="report")
    return HttpResponse(render_report(evidence, standalone=False))


@page(Permission.AUDIT, methods="POST")
def bundle(request: Request, key: int) -> HttpResponseBase:
    thread = thread_for(request.actor, key)
    file = bundle_file(actor=request.actor, thread=thread, reveal=reason_to_reveal(request))
    return FileResponse(file, as_attachment=True, filename=export_file_name(thread))


@page(Permission.ADMINISTER, methods="GET POST")
def take_in(request: Request) -> HttpResponse:
    require(request.actor, Permission.ADMINISTER)
    error = None
    if request.method == "POST":
        try:
            return _import(request)
        except (Invalid, Conflict) as problem:
            error = problem
    return show(
        request,
        "audit/bundles/import",
        status_of(error) if error else 200,
        section="audit",
        error=error,
        typed=request.POST,
        max_bytes=MAX_BYTES,
    )


def _import(request: Request) -> HttpResponse:
    if not (files := request.FILES.getlist("file")):
        raise Invalid("Choose the bundle's ZIP file.")
    key = request.POST.get("key", "").strip()
    thread, sentences = import_bundle(
        actor=request.actor,
        file=files[0],
        filename=str(files[0].name),
        name=request.POST.get("name", "").strip(),
        keys=[read_key(key)] if key else [],
    )
    # Without the thread's ID: a message may be kept in the session, which no erasure reaches.
    messages.success(request, " ".join(["The bundle is intact, and was imported.", *sentences[2:]]))
    return redirect("timetravel:evidence", thread.pk)
