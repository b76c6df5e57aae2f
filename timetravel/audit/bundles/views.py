"""A thread's Evidence page, with its seals, report and bundle, and the page that imports one."""

from django.contrib import messages
from django.http import FileResponse, HttpResponse
from django.http.response import HttpResponseBase
from django.shortcuts import redirect

from timetravel.accounts.permissions import Permission, may, require
from timetravel.archive.queries import thread_for
from timetravel.audit.events import Event
from timetravel.audit.forms import AcknowledgementForm, BundleImportForm, RevealForm
from timetravel.audit.seals.actions import acknowledge, chosen_problems
from timetravel.audit.seals.verification import check_thread
from timetravel.audit.signatures import read_key
from timetravel.audit.trail import entry_of
from timetravel.models import Thread
from timetravel.models.audit import ImportedBundle
from timetravel.pages import Request, page, show

from . import MAX_BYTES
from .actions import import_bundle
from .export import bundle_file, bundle_file_name
from .report import Evidence, render_report


@page(Permission.AUDIT)
def overview(request: Request, key: int) -> HttpResponse:
    return _overview(request, _audited_thread(request, key), AcknowledgementForm())


@page(Permission.AUDIT, methods="POST")
def acknowledgement(request: Request, key: int) -> HttpResponse:
    thread, form = _audited_thread(request, key), AcknowledgementForm(request.POST)
    data = form.require_valid()
    with form.showing_refusals():
        found = chosen_problems(check_thread(thread), data["findings"].split())
        acknowledge(actor=request.actor, findings=found, reason=data["reason"])
        messages.success(request, "Your acknowledgement is on the trail.")
        return redirect("timetravel:evidence", thread.pk)
    return _overview(request, thread, form)


def _audited_thread(request: Request, key: int) -> Thread:
    thread = thread_for(request.actor, key)
    require(request.actor, Permission.AUDIT, thread.source)
    return thread


def _overview(request: Request, thread: Thread, form: AcknowledgementForm) -> HttpResponse:
    imported = ImportedBundle.objects.filter(thread=thread).first()
    lines = imported.entries if imported else []
    checked, reveal_form = check_thread(thread), RevealForm()
    reveal_form.fields["unmasked"].disabled = not may(
        request.actor, Permission.UNMASK, thread.source
    )
    return show(
        request,
        "audit/bundles/overview",
        form.status,
        section="threads",
        form=form,
        reveal_form=reveal_form,
        thread=thread,
        report=checked,
        finding_ids=[found.id for found in checked.findings],
        outside=thread.outside_actions.count(),
        imported=imported,
        entries=[entry_of(line, thread.source) for line in lines if line["event"] != Event.SEALED],
    )


@page(Permission.AUDIT, methods="POST")
def report(request: Request, key: int) -> HttpResponse:
    thread, reveal = thread_for(request.actor, key), RevealForm(request.POST).reason()
    evidence = Evidence(actor=request.actor, thread=thread, reveal=reveal, what="report")
    return HttpResponse(render_report(evidence, standalone=False))


@page(Permission.AUDIT, methods="POST")
def bundle(request: Request, key: int) -> HttpResponseBase:
    thread, reveal = thread_for(request.actor, key), RevealForm(request.POST).reason()
    file = bundle_file(actor=request.actor, thread=thread, reveal=reveal)
    return FileResponse(file, as_attachment=True, filename=bundle_file_name(thread))


@page(Permission.ADMINISTER, methods="GET POST")
def bundle_import(request: Request) -> HttpResponse:
    require(request.actor, Permission.ADMINISTER)
    form = BundleImportForm(
        request.POST if request.method == "POST" else None, request.FILES or None
    )
    if form.is_valid():
        file, key, name = (form.cleaned_data[field] for field in ("file", "key", "name"))
        with form.showing_refusals():
            keys = [read_key(key)] if key else []
            thread, sentences = import_bundle(
                actor=request.actor, file=file, filename=file.name, name=name, keys=keys
            )
            # Without the thread's ID: a message may rest in the session, which no erasure reaches.
            said = ["The bundle is intact, and was imported.", *sentences[2:]]
            messages.success(request, " ".join(said))
            return redirect("timetravel:evidence", thread.pk)
    context = {"form": form, "max_bytes": MAX_BYTES}
    return show(request, "audit/bundles/import", form.status, section="audit", **context)
