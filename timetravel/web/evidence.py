"""A thread's evidence: its seals, its report and its bundle, and importing a bundle."""

from typing import Any

from django.contrib import messages
from django.http import FileResponse, HttpResponse
from django.http.response import HttpResponseBase
from django.shortcuts import redirect
from django.urls import path

from timetravel.access.permissions import Permission, require
from timetravel.archive.queries import thread_for
from timetravel.audit.events import Event
from timetravel.audit.signing import read_key
from timetravel.errors import Conflict, Invalid
from timetravel.evidence.acknowledging import acknowledge, chosen
from timetravel.evidence.bundles import MAX_BYTES
from timetravel.evidence.bundles.gathering import Evidence
from timetravel.evidence.bundles.importing import import_bundle
from timetravel.evidence.bundles.making import bundle_file, file_name
from timetravel.evidence.bundles.reporting import render_report
from timetravel.evidence.checking import check_thread
from timetravel.evidence.telling import entry_of
from timetravel.models import Thread
from timetravel.models.evidence import ImportedBundle

from . import audit
from .pages import Request, page, show, status_of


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
        "evidence/overview",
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
        found = chosen(check_thread(thread), request.POST.get("findings", "").split())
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
    thread, reveal = thread_for(request.actor, key), audit.reason_to_reveal(request)
    evidence = Evidence(actor=request.actor, thread=thread, reveal=reveal, what="report")
    return HttpResponse(render_report(evidence, standalone=False))


@page(Permission.AUDIT, methods="POST")
def bundle(request: Request, key: int) -> HttpResponseBase:
    thread = thread_for(request.actor, key)
    file = bundle_file(actor=request.actor, thread=thread, reveal=audit.reason_to_reveal(request))
    return FileResponse(file, as_attachment=True, filename=file_name(thread))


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
        "evidence/import",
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


urlpatterns = [
    path("audit/export/", audit.export, name="audit-export"),
    path("audit/head/", audit.head, name="audit-head"),
    path("audit/import/", take_in, name="bundle-import"),
    path("threads/<int:key>/evidence/", overview, name="evidence"),
    path("threads/<int:key>/evidence/acknowledge/", acknowledgement, name="evidence-acknowledge"),
    path("threads/<int:key>/evidence/report/", report, name="evidence-report"),
    path("threads/<int:key>/evidence/bundle/", bundle, name="evidence-bundle"),
]
