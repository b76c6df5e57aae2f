"""Following a decision's run to its outcome, and its receipt."""

from typing import Any

from django.http import HttpResponse
from django.shortcuts import redirect

from timetravel.access.permissions import Permission, visible
from timetravel.archive.history import ArchivedHistory
from timetravel.errors import Invalid
from timetravel.executor.ending import cancel_run, settle_run
from timetravel.formats.calls import read_calls
from timetravel.formats.diffing import diff_fields
from timetravel.formats.rows import Key
from timetravel.models import Run
from timetravel.reviews.receipts import receipt_of
from timetravel.reviews.worklist import reviews_for, work

from .addresses import step_url
from .desk.fields import typed_like
from .desk.lists import ListView
from .desk.verdicts import verdicts_of
from .pages import Request, page, show


def _live(request: Request, key: int) -> Run:
    runs = visible(request.actor, Run.objects.filter(live=True), "thread__source")
    return runs.select_related("thread__source", "review", "decision").get(pk=key)


@page()
def run_page(request: Request, key: int) -> HttpResponse:
    return _show_run(request, _live(request, key))


def _show_run(request: Request, run: Run, status: int = 200, **context: Any) -> HttpResponse:
    review, decision, view = run.review, run.decision, ListView.named_in(request.GET)
    if review is None or decision is None:
        return redirect("timetravel:operation", run.pk)
    waiting = work(reviews_for(request.actor)).exclude(pk=review.pk)
    holders = run.thread.runs.filter(live=True, status__in=Run.LOCKING).exclude(pk=run.pk)
    receipt = receipt_of(decision, ArchivedHistory(run.thread))
    edits = {name: pair["after"] for name, pair in receipt.edits.items()}
    before = {name: pair["before"] for name, pair in receipt.edits.items() if "before" in pair}
    return show(
        request,
        "runs/run",
        status,
        section="reviews",
        view=view,
        run=run,
        decision=decision,
        review=review,
        thread=run.thread,
        receipt=receipt,
        edits=diff_fields(before, typed_like(before, edits)),
        verdicts=verdicts_of(read_calls(review.interrupt), decision.answer),
        state_url=run.thread.get_absolute_url()
        + step_url(Key(review.ns, decision.checkpoint_id), "state"),
        holder=holders.first() if run.status == Run.Status.QUEUED else None,
        asks_again=waiting.filter(thread=run.thread).first(),
        next_review=view.after(request.actor, review),
        **context,
    )


@page(Permission.DECIDE, methods="POST")
def cancel(request: Request, key: int) -> HttpResponse:
    run = _live(request, key)
    cancel_run(actor=request.actor, run=run)
    return redirect(run)


@page(Permission.DECIDE, methods="POST")
def settle(request: Request, key: int) -> HttpResponse:
    run, finding, reason = (
        _live(request, key),
        request.POST.get("finding"),
        request.POST.get("reason", ""),
    )
    try:
        if finding not in ("effect", "no-effect"):
            raise Invalid("Choose what you found.")
        settle_run(actor=request.actor, run=run, took_effect=finding == "effect", reason=reason)
    except Invalid as error:
        return _show_run(request, run, 400, error=str(error), finding=finding, reason=reason)
    return redirect(run)
