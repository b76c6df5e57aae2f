"""The retention page, legal holds, and the confirmation of an erasure."""

from typing import Any

from django.contrib import messages
from django.http import HttpResponse
from django.shortcuts import redirect

from timetravel import conf
from timetravel.accounts.permissions import Permission, may, require, visible
from timetravel.archive.erasure import holds_on
from timetravel.archive.queries import thread_for
from timetravel.errors import Conflict, Invalid
from timetravel.formats.english import counted, size
from timetravel.models import Source, Thread
from timetravel.pages import Request, is_local, page, paged, show

from . import compaction, erasure, holds, rounds
from .erasure import erase
from .reports import RetentionCounts
from .targets import BusinessKey, Preview, Target, has_store_copy, target_of
from .trimming import why_untouchable

_ADMIN: dict[str, Any] = {"section": "admin", "tab": "retention"}
_LISTED = 200


@page(Permission.ADMINISTER)
def overview(request: Request) -> HttpResponse:
    return _overview(request)


def _overview(request: Request, status: int = 200, **more: Any) -> HttpResponse:
    """An admin of some sources only may erase and hold there, and sees nothing of the others."""
    found = holds.holds_of(request.actor)
    context: dict[str, Any] = {"holds": found[:5], "hold_count": found.count()}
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
    actor, action = request.actor, request.POST.get("action")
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
    return show(request, "audit/retention/holds", section="threads", holds=found)


@page(Permission.HOLD, methods="GET POST")
def thread_holds(request: Request, key: int) -> HttpResponse:
    thread, error = thread_for(request.actor, key), ""
    require(request.actor, Permission.HOLD, thread.source)
    if request.method == "POST":
        try:
            holds.place_hold(actor=request.actor, thread=thread, reason=_typed(request, "reason"))
            return redirect(thread)
        except Invalid as problem:
            error = str(problem)
    found = holds_on(thread).select_related("thread__source").order_by("-pk")
    context = {"thread": thread, "holds": found, "error": error, "typed": request.POST}
    return show(
        request, "audit/retention/hold", 400 if error else 200, section="threads", **context
    )


@page(Permission.HOLD, methods="POST")
def lift(request: Request, key: int) -> HttpResponse:
    hold, back = holds.holds_of(request.actor).get(pk=key), _typed(request, "back")
    holds.lift_hold(actor=request.actor, hold=hold, reason=_typed(request, "reason"))
    messages.success(request, "The hold was lifted.")
    return redirect(back if is_local(back) else hold.thread)


@page(Permission.ADMINISTER, methods="GET POST")
def erase_thread(request: Request, key: int) -> HttpResponse:
    thread = thread_for(request.actor, key)
    require(request.actor, Permission.ADMINISTER, thread.source)
    target = target_of(request.actor, Thread.objects.filter(pk=key))
    return _confirm(request, target, section="threads", thread=thread)


@page(Permission.ADMINISTER, methods="POST")
def erase_key(request: Request) -> HttpResponse:
    """Even the preview is posted, which keeps the key out of histories and proxies' logs."""
    try:
        key = BusinessKey.parse(text := _typed(request, "key"))
    except Invalid as error:
        return _overview(request, 400, key_error=str(error), typed=request.POST)
    target = target_of(request.actor, key)
    if not (target.threads or target.lines):
        nothing = f"No thread or log line has {key.name} = {key.value}."
        return _overview(request, 400, key_error=nothing, typed=request.POST)
    return _confirm(request, target, key=key, key_text=text, **_ADMIN)


@page(Permission.ADMINISTER, methods="GET POST")
def erase_deleted(request: Request, key: int) -> HttpResponse:
    source = _source(request, key)
    try:
        target = erasure.waiting_target(request.actor, source)
    except Conflict as settled:
        messages.info(request, str(settled))
        return redirect("timetravel:retention")
    return _confirm(request, target, source=source, **_ADMIN)


@page(Permission.ADMINISTER, methods="POST")
def keep_deleted(request: Request, key: int) -> HttpResponse:
    try:
        count = erasure.keep_deleted(actor=request.actor, source=_source(request, key))
        messages.success(request, f"The archive keeps {counted(count, 'thread')}.")
    except Conflict as settled:
        messages.info(request, str(settled))
    return redirect("timetravel:retention")


def _source(request: Request, key: int) -> Source:
    return visible(request.actor, Source.objects.all(), "pk", Permission.ADMINISTER).get(pk=key)


def _confirm(request: Request, target: Target, **context: Any) -> HttpResponse:
    error = ""
    if "confirm" in request.POST:
        try:
            return _erase(request, target)
        except Invalid as problem:
            error = str(problem)
    preview = Preview(target)
    stored = {thread.source for thread in preview.erasable if has_store_copy(thread)}
    context |= {
        "preview": preview,
        "extents": preview.extents[:_LISTED],
        "unlisted": len(preview.extents[_LISTED:]),
        "elsewhere": any(thread.still_at_source for thread in preview.erasable),
        "stored": stored,
        "store_obstacle": next(filter(None, map(why_untouchable, stored)), ""),
    }
    status = 400 if error else 200
    return show(
        request, "audit/retention/erase", status, error=error, typed=request.POST, **context
    )


def _erase(request: Request, target: Target) -> HttpResponse:
    if _typed(request, "confirm").strip().lower() != "erase":
        raise Invalid("Type the word erase to confirm.")
    reason, in_store = _typed(request, "reason"), "in_store" in request.POST
    target = target.as_previewed(_typed(request, "preview"))
    erased = erase(actor=request.actor, target=target, reason=reason, in_store=in_store)
    if erased.refused and not (erased.threads or erased.log_lines):
        raise Invalid(erased.refused[0][1])
    # Shown at once, not after a redirect: a message would pass through the session.
    return show(request, "audit/retention/erased", erased=erased, **_ADMIN)


def _typed(request: Request, name: str) -> str:
    return request.POST.get(name, "")
