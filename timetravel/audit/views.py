"""The pages for the audit trail, a thread's evidence, retention, legal holds and erasure."""

from dataclasses import dataclass
from typing import Any
from urllib.parse import urlencode

from django.contrib import messages
from django.http import FileResponse, HttpResponse, StreamingHttpResponse
from django.http.response import HttpResponseBase
from django.shortcuts import redirect
from django.utils import timezone

from timetravel import conf, markup
from timetravel.accounts.permissions import Permission, may, require, visible
from timetravel.archive.erasure import holds_on
from timetravel.archive.queries import thread_for
from timetravel.errors import Conflict, Invalid
from timetravel.formats.english import counted, size
from timetravel.formats.rows import Key
from timetravel.models import AuditEntry, ImportedBundle, Run, Source, Thread
from timetravel.pages import (
    Request,
    attachment,
    is_local,
    page,
    page_address,
    paged,
    posted,
    show,
    step_url,
)

from . import forms, signatures
from .bundles import MAX_BYTES
from .bundles.actions import bundle_file, bundle_file_name, import_bundle
from .bundles.report import Evidence, render_report
from .events import Actor, Event
from .export import FORMATS, Export
from .filters import TrailFilter
from .retention import compaction, erasure, holds, rounds, targets
from .retention.reports import RetentionCounts
from .retention.trimming import why_untouchable
from .seals.actions import acknowledge, chosen_problems
from .seals.verification import check_recent, check_thread, describe_problems
from .trail import EntryDisplay, TrailReader, entries_for, entry_of, format_entry
from .verification import examine, export_lines, own_heads, trail_sentences

_CHECKED_THREADS = 200
_SUGGESTED_PEOPLE = 50
_LISTED_EXTENTS = 200
_OUTSIDE = (Event.RESUMED_OUTSIDE, Event.EDITED_OUTSIDE)
_ADMIN: dict[str, Any] = {"section": "admin", "tab": "retention"}


@dataclass(frozen=True, slots=True)
class _EntryRow:
    """An entry in the list. It links to no thread that is gone, and to no run without a page."""

    entry: AuditEntry
    person: str
    display: EntryDisplay
    details: dict[str, Any] | None
    thread_url: str
    has_run: bool

    @property
    def thread_name(self) -> str:
        unnamed = "its thread" if self.thread_url else f"thread #{self.entry.thread_key}"
        return str((self.details or {}).get("thread_id") or unnamed)

    @property
    def tone(self) -> str:
        if self.entry.event in _OUTSIDE:
            return "outside"
        return "decision" if self.entry.event == Event.REVIEW_DECIDED else ""


def _rows(entries: list[AuditEntry], reader: TrailReader) -> list[_EntryRow]:
    threads = Thread.objects.only("pk").in_bulk({entry.thread_key for entry in entries})
    runs = Run.objects.filter(live=True).only("pk").in_bulk({entry.run_key for entry in entries})
    rows = []
    for entry in entries:
        details, thread = reader.details(entry), threads.get(entry.thread_key)
        url = thread.get_absolute_url() if thread else ""
        if url and details and entry.event in _OUTSIDE:
            url += step_url(Key(str(details.get("ns", "")), str(details.get("checkpoint_id", ""))))
        display = format_entry(entry.event, details or {}, of_thread=bool(entry.thread_key))
        person = reader.person(entry, details)
        rows.append(_EntryRow(entry, person, display, details, url, entry.run_key in runs))
    return rows


@page(Permission.AUDIT)
def trail(request: Request) -> HttpResponse:
    given = {name: request.GET.get(name, "") for name in TrailFilter.base_filters}
    given["event"] = given["event"] if given["event"] in Event.values else ""
    everything, reader = entries_for(request.actor), TrailReader()
    filters = TrailFilter(given, everything)
    found = filters.qs if filters.is_valid() else everything.none()
    entries = paged(request, found if given["event"] else found.exclude(event=Event.SEALED))
    people = everything.order_by("actor").values_list("actor", flat=True).distinct()
    return show(
        request,
        "audit/trail",
        400 if filters.errors else 200,
        form=filters.form,
        export_form=forms.AuditExportForm(),
        entries=entries,
        rows=_rows(list(entries), reader),
        people=sorted(reader.names(people[:_SUGGESTED_PEOPLE])),
        query=urlencode({name: text for name, text in given.items() if text}, errors="replace"),
        zone=timezone.get_current_timezone_name(),
    )


@page(Permission.AUDIT, methods="POST", once=False)
def export(request: Request) -> HttpResponseBase:
    """Download what the filters match. It is a POST, since it is recorded."""
    form = forms.AuditExportForm(request.POST)
    kind = form.require_valid()["format"] or "jsonl"
    filters = TrailFilter(request.GET.dict() | request.POST.dict(), entries_for(request.actor))
    selection = filters.selection(seals=False)  # as on the page; only the whole trail needs them
    made = Export(actor=request.actor, selection=selection, form=kind, reveal=form.reason())
    return StreamingHttpResponse(made, FORMATS[kind], headers=attachment(made.file_name))


@page(Permission.AUDIT)
def head(request: Request) -> HttpResponse:
    line = signatures.signed_head()
    headers = attachment(signatures.head_file_name(line))
    return HttpResponse(signatures.dump_line(line), "application/json", headers=headers)


@page(Permission.AUDIT, methods="GET POST")
def verify(request: Request) -> HttpResponse:
    form, context = forms.HeadsForm(), {}
    if request.method == "POST":
        form = forms.HeadsForm(request.POST, request.FILES)
        with form.showing_refusals():
            context = _verify(request.actor, form.saved_heads())
    context |= {"key": signatures.public_key(), "saving": signatures.heads_folder() is not None}
    return show(request, "audit/verify", form.status, form=form, **context)


def _verify(actor: Actor, heads: list[signatures.SavedHead]) -> dict[str, Any]:
    try:
        result = examine(export_lines(), [*heads, *own_heads()])
    except Invalid as error:
        return {"broken": str(error)}
    report, total = check_recent(entries_for(actor), _CHECKED_THREADS)
    return {
        "result": result,
        "sentences": trail_sentences(result)[1:],
        "report": report,
        "findings": describe_problems(report.findings),
        "limit": _CHECKED_THREADS,
        "left": max(total - _CHECKED_THREADS, 0),
    }


# A thread's seals, report and bundle


@page(Permission.AUDIT)
def overview(request: Request, key: int) -> HttpResponse:
    thread = thread_for(request.actor, key, Permission.AUDIT)
    return _overview(request, thread, forms.AcknowledgementForm())


@page(Permission.AUDIT, methods="POST")
def explain(request: Request, key: int) -> HttpResponse:
    thread = thread_for(request.actor, key, Permission.AUDIT)
    form = forms.AcknowledgementForm(request.POST)
    data = form.require_valid()
    with form.showing_refusals():
        found = chosen_problems(check_thread(thread), data["findings"].split())
        acknowledge(actor=request.actor, findings=found, reason=data["reason"])
        messages.success(request, "Your acknowledgement is on the trail.")
        return redirect("timetravel:evidence", thread.pk)
    return _overview(request, thread, form)


def _overview(request: Request, thread: Thread, form: forms.AcknowledgementForm) -> HttpResponse:
    imported = ImportedBundle.objects.filter(thread=thread).first()
    lines = imported.entries if imported else []
    checked, reveal_form = check_thread(thread), forms.RevealForm()
    may_unmask = may(request.actor, Permission.UNMASK, thread.source)
    reveal_form.fields["unmasked"].disabled = not may_unmask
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


@page(Permission.AUDIT, methods="POST", once=False)
def report(request: Request, key: int) -> HttpResponse:
    thread, reveal = thread_for(request.actor, key), forms.RevealForm(request.POST).reason()
    evidence = Evidence(actor=request.actor, thread=thread, reveal=reveal, what="report")
    html = render_report(evidence, standalone=False, reload_address=page_address(request))
    return HttpResponse(html)


@page(Permission.AUDIT, methods="POST", once=False)
def bundle(request: Request, key: int) -> HttpResponseBase:
    thread, reveal = thread_for(request.actor, key), forms.RevealForm(request.POST).reason()
    file = bundle_file(actor=request.actor, thread=thread, reveal=reveal)
    return FileResponse(file, as_attachment=True, filename=bundle_file_name(thread))


@page(Permission.ADMINISTER, methods="GET POST")
def bundle_import(request: Request) -> HttpResponse:
    require(request.actor, Permission.ADMINISTER)
    form = forms.BundleImportForm(posted(request), request.FILES or None)
    if form.is_valid():
        file, key, name = (form.cleaned_data[field] for field in ("file", "key", "name"))
        with form.showing_refusals():
            keys = [signatures.read_key(key)] if key else []
            thread, sentences = import_bundle(
                actor=request.actor, file=file, filename=file.name, name=name, keys=keys
            )
            # Without the thread's ID: a message may rest in the session, which no erasure reaches.
            said = ["The bundle is intact, and was imported.", *sentences[2:]]
            messages.success(request, " ".join(said))
            return redirect("timetravel:evidence", thread.pk)
    context = {"form": form, "max_bytes": MAX_BYTES}
    return show(request, "audit/bundles/import", form.status, **context)


# Retention, legal holds and erasure


@page(Permission.ADMINISTER)
def retention_overview(request: Request) -> HttpResponse:
    return _show_retention(request)


def _show_retention(request: Request, status: int = 200, **more: Any) -> HttpResponse:
    """The retention page. An admin of some sources sees only its erasures and legal holds."""
    found = holds.holds_of(request.actor)
    context: dict[str, Any] = {"holds": found[:5], "hold_count": found.count()}
    context |= {"key_form": forms.BusinessKeyForm(), "lift_form": forms.LiftForm(auto_id=False)}
    if may(request.actor, Permission.ADMINISTER):
        last = rounds.last_round()
        context |= {
            "settings": conf.current().retention,
            "thinned": rounds.thinned_sources(),
            "archive_size": size(compaction.archive_size()),
            "compaction_due": compaction.is_due(),
            "too_large": compaction.would_stall_an_application(),
            "last": last,
            "tallies": last and list(map(RetentionCounts.load, last.report["tallies"])),
            "batch": rounds.BATCH,
        }
    return show(request, "audit/retention/overview", status, **_ADMIN, **context | more)


@page(Permission.ADMINISTER, methods="POST")
def run_round(request: Request) -> HttpResponse:
    actor, action = request.actor, forms.RoundForm(request.POST).require_valid()["action"]
    if action == "compact":
        messages.info(request, compaction.compact_now(actor=actor).value)
        return redirect("timetravel:retention")
    report = rounds.apply_retention(actor=actor, dry_run=action != "apply", limit=rounds.BATCH)
    if report.dry_run:
        return _show_retention(request, report=report, tallies=report.tallies)
    messages.success(request, "Retention was applied.")
    return redirect("timetravel:retention")


@page(Permission.HOLD)
def hold_list(request: Request) -> HttpResponse:
    found = paged(request, holds.holds_of(request.actor))
    form = forms.LiftForm(auto_id=False)
    return show(request, "audit/retention/holds", section="threads", holds=found, lift_form=form)


@page(Permission.HOLD, methods="GET POST")
def thread_holds(request: Request, key: int) -> HttpResponse:
    thread = thread_for(request.actor, key, Permission.HOLD)
    form = forms.HoldForm(posted(request))
    if form.is_valid():
        with form.showing_refusals():
            holds.place_hold(actor=request.actor, thread=thread, **form.cleaned_data)
            return redirect(thread)
    found = holds_on(thread).select_related("thread__source").order_by("-pk")
    context = {
        "thread": thread,
        "holds": found,
        "form": form,
        "lift_form": forms.LiftForm(auto_id=False),
    }
    return show(request, "audit/retention/hold", form.status, section="threads", **context)


@page(Permission.HOLD, methods="POST")
def lift(request: Request, key: int) -> HttpResponse:
    hold, data = (
        holds.holds_of(request.actor).get(pk=key),
        forms.LiftForm(request.POST).require_valid(),
    )
    holds.lift_hold(actor=request.actor, hold=hold, reason=data["reason"])
    messages.success(request, "The hold was lifted.")
    return redirect(data["back"] if is_local(data["back"]) else hold.thread)


@page(Permission.ADMINISTER, methods="GET POST")
def erase_thread(request: Request, key: int) -> HttpResponse:
    erased = AuditEntry.objects.filter(thread_key=key, event=Event.THREAD_ERASED)
    if erased.filter(actor=request.actor.key).exists():  # as after Back from the result
        messages.info(request, "You have erased that thread.")
        return redirect("timetravel:retention")
    thread = thread_for(request.actor, key, Permission.ADMINISTER)
    target = targets.target_of(request.actor, Thread.objects.filter(pk=key))
    return _confirm(request, target, section="threads", thread=thread)


@page(Permission.ADMINISTER, methods="POST")
def erase_key(request: Request) -> HttpResponse:
    """Erase by business key. Even the preview is posted, which keeps the key out of logs."""
    form = forms.BusinessKeyForm(request.POST)
    text = form.require_valid()["key"]
    with form.showing_refusals():
        key = targets.BusinessKey.parse(text)
        target = targets.target_of(request.actor, key)
        if not (target.threads or target.lines):
            raise Invalid(
                markup.visible(f"No thread or log line has {key.name} = {key.value}."), field="key"
            )
    if form.errors:
        form.fields["key"].widget.attrs["autofocus"] = True
        return _show_retention(request, form.status, key_form=form)
    return _confirm(request, target, key=key, key_text=text, **_ADMIN)


@page(Permission.ADMINISTER, methods="GET POST")
def erase_deleted(request: Request, key: int) -> HttpResponse:
    source = _source(request, key)
    try:
        target = erasure.waiting_target(request.actor, source)
    except Conflict as error:
        messages.info(request, str(error))
        return redirect("timetravel:retention")
    return _confirm(request, target, source=source, **_ADMIN)


@page(Permission.ADMINISTER, methods="POST")
def keep_deleted(request: Request, key: int) -> HttpResponse:
    try:
        count = erasure.keep_deleted(actor=request.actor, source=_source(request, key))
        messages.success(request, f"The archive keeps {counted(count, 'thread')}.")
    except Conflict as error:
        messages.info(request, str(error))
    return redirect("timetravel:retention")


def _source(request: Request, key: int) -> Source:
    return visible(request.actor, Source.objects.all(), "pk", Permission.ADMINISTER).get(pk=key)


def _confirm(request: Request, target: targets.Target, **context: Any) -> HttpResponse:
    """Preview an erasure, or carry it out once it is confirmed."""
    form = forms.ErasureForm(request.POST if "confirm" in request.POST else None, auto_id=False)
    if form.is_valid():
        with form.showing_refusals():
            return _erase(request, target, form.cleaned_data)
    preview = targets.Preview(target)
    stored = {thread.source for thread in preview.erasable if targets.has_store_copy(thread)}
    obstacle = next(filter(None, map(why_untouchable, stored)), "")
    form.fields["in_store"].disabled = bool(obstacle)
    if form.errors:
        form.fields["confirm"].widget.attrs["aria-describedby"] = "error"
    context |= {
        "form": form,
        "preview": preview,
        "extents": preview.extents[:_LISTED_EXTENTS],
        "unlisted": len(preview.extents[_LISTED_EXTENTS:]),
        "elsewhere": any(thread.still_at_source for thread in preview.erasable),
        "stored": stored,
        "store_obstacle": obstacle,
    }
    return show(request, "audit/retention/erase", form.status, **context)


def _erase(request: Request, target: targets.Target, data: dict[str, Any]) -> HttpResponse:
    target = target.as_previewed(data["preview"])
    reason, in_store = data["reason"], data["in_store"]
    erased = erasure.erase(actor=request.actor, target=target, reason=reason, in_store=in_store)
    if erased.refused and not (erased.threads or erased.log_lines):
        raise Invalid(erased.refused[0].reason)
    # A page of its own: a message would pass through the session, which no erasure reaches.
    return show(request, "audit/retention/erased", erased=erased, **_ADMIN)
