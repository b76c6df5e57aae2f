"""The retention page, legal holds, and the confirmation of an erasure."""

from typing import Any

from django.contrib import messages
from django.http import HttpResponse
from django.shortcuts import redirect

from timetravel import conf, markup
from timetravel.accounts.permissions import Permission, may, visible
from timetravel.archive.erasure import holds_on
from timetravel.archive.queries import thread_for
from timetravel.errors import Conflict, Invalid
from timetravel.formats.english import counted, size
from timetravel.models import Source, Thread
from timetravel.pages import Request, is_local, page, paged, show

from . import compaction, erasure, holds, rounds
from .forms import BusinessKeyForm, ErasureForm, HoldForm, LiftForm, RoundForm
from .reports import RetentionCounts
from .targets import BusinessKey, Preview, Target, has_store_copy, target_of
from .trimming import why_untouchable

_ADMIN: dict[str, Any] = {"section": "admin", "tab": "retention"}
_LISTED = 200


@page(Permission.ADMINISTER)
def overview(request: Request) -> HttpResponse:
    return _overview(request)


def _overview(request: Request, status: int = 200, **more: Any) -> HttpResponse:
    """The retention page. An admin of some sources sees only its erasures and legal holds."""
    found = holds.holds_of(request.actor)
    context: dict[str, Any] = {"holds": found[:5], "hold_count": found.count()}
    context |= {"key_form": BusinessKeyForm(), "lift_form": LiftForm(auto_id=False)}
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
    actor, action = request.actor, RoundForm(request.POST).require_valid()["action"]
    if action == "compact":
        messages.info(request, compaction.compact_now(actor=actor).value)
        return redirect("timetravel:retention")
    report = rounds.apply_retention(actor=actor, dry_run=action != "apply", limit=rounds.BATCH)
    if report.dry_run:
        return _overview(request, report=report, tallies=report.tallies)
    messages.success(request, "Retention was applied.")
    return redirect("timetravel:retention")


@page(Permission.HOLD)
def hold_list(request: Request) -> HttpResponse:
    found = paged(request, holds.holds_of(request.actor))
    form = LiftForm(auto_id=False)
    return show(request, "audit/retention/holds", section="threads", holds=found, lift_form=form)


@page(Permission.HOLD, methods="GET POST")
def thread_holds(request: Request, key: int) -> HttpResponse:
    thread = thread_for(request.actor, key, Permission.HOLD)
    form = HoldForm(request.POST if request.method == "POST" else None)
    if form.is_valid():
        with form.showing_refusals():
            holds.place_hold(actor=request.actor, thread=thread, **form.cleaned_data)
            return redirect(thread)
    found = holds_on(thread).select_related("thread__source").order_by("-pk")
    context = {"thread": thread, "holds": found, "form": form, "lift_form": LiftForm(auto_id=False)}
    return show(request, "audit/retention/hold", form.status, section="threads", **context)


@page(Permission.HOLD, methods="POST")
def lift(request: Request, key: int) -> HttpResponse:
    hold, data = holds.holds_of(request.actor).get(pk=key), LiftForm(request.POST).require_valid()
    holds.lift_hold(actor=request.actor, hold=hold, reason=data["reason"])
    messages.success(request, "The hold was lifted.")
    return redirect(data["back"] if is_local(data["back"]) else hold.thread)


@page(Permission.ADMINISTER, methods="GET POST")
def erase_thread(request: Request, key: int) -> HttpResponse:
    thread = thread_for(request.actor, key, Permission.ADMINISTER)
    target = target_of(request.actor, Thread.objects.filter(pk=key))
    return _confirm(request, target, section="threads", thread=thread)


@page(Permission.ADMINISTER, methods="POST")
def erase_key(request: Request) -> HttpResponse:
    """Erase by business key. Even the preview is posted, which keeps the key out of logs."""
    form = BusinessKeyForm(request.POST)
    text = form.require_valid()["key"]
    with form.showing_refusals():
        key = BusinessKey.parse(text)
        target = target_of(request.actor, key)
        if not (target.threads or target.lines):
            raise Invalid(
                markup.visible(f"No thread or log line has {key.name} = {key.value}."), field="key"
            )
    if form.errors:
        form.fields["key"].widget.attrs["autofocus"] = True
        return _overview(request, form.status, key_form=form)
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


def _confirm(request: Request, target: Target, **context: Any) -> HttpResponse:
    """Preview an erasure, or carry it out once it is confirmed."""
    form = ErasureForm(request.POST if "confirm" in request.POST else None, auto_id=False)
    if form.is_valid():
        with form.showing_refusals():
            return _erase(request, target, form.cleaned_data)
    preview = Preview(target)
    stored = {thread.source for thread in preview.erasable if has_store_copy(thread)}
    obstacle = next(filter(None, map(why_untouchable, stored)), "")
    form.fields["in_store"].disabled = bool(obstacle)
    if form.errors:
        form.fields["confirm"].widget.attrs["aria-describedby"] = "error"
    context |= {
        "form": form,
        "preview": preview,
        "extents": preview.extents[:_LISTED],
        "unlisted": len(preview.extents[_LISTED:]),
        "elsewhere": any(thread.still_at_source for thread in preview.erasable),
        "stored": stored,
        "store_obstacle": obstacle,
    }
    return show(request, "audit/retention/erase", form.status, **context)


def _erase(request: Request, target: Target, data: dict[str, Any]) -> HttpResponse:
    target = target.as_previewed(data["preview"])
    reason, in_store = data["reason"], data["in_store"]
    erased = erasure.erase(actor=request.actor, target=target, reason=reason, in_store=in_store)
    if erased.refused and not (erased.threads or erased.log_lines):
        raise Invalid(erased.refused[0].reason)
    # Shown at once, not after a redirect: a message would pass through the session.
    return show(request, "audit/retention/erased", erased=erased, **_ADMIN)
