"""Following a run to its outcome."""

from typing import Any

from django.http import HttpResponse
from django.shortcuts import redirect

from timetravel.access.permissions import Permission
from timetravel.archive.history import ArchivedHistory
from timetravel.archive.queries import queued_reviews
from timetravel.errors import Invalid
from timetravel.executor.ending import cancel_run, settle_run
from timetravel.formats.diffing import diff_fields
from timetravel.formats.rows import Key
from timetravel.models import Run

from .pages import Request, page, show


def _live(key: int) -> Run:
    return Run.objects.select_related("thread__source", "review", "decision").get(pk=key, live=True)


@page()
def run_page(request: Request, key: int) -> HttpResponse:
    return _show_run(request, _live(key))


def _show_run(request: Request, run: Run, status: int = 200, **context: Any) -> HttpResponse:
    waiting = queued_reviews().exclude(pk=run.review_id or 0)
    holders = run.thread.runs.filter(live=True, status__in=Run.LOCKING).exclude(pk=run.pk)
    return show(
        request,
        "runs/run",
        status,
        section="reviews",
        run=run,
        decision=run.decision,
        review=run.review,
        thread=run.thread,
        holder=holders.first() if run.status == Run.Status.QUEUED else None,
        asks_again=waiting.filter(thread=run.thread).first(),
        next_review=waiting.first(),
        **_effect(run),
        **context,
    )


def _effect(run: Run) -> dict[str, Any]:
    """How the state at the last checkpoint that this run wrote differs from the one reviewed."""
    if run.active or not (run.started_at and run.decision and run.review):
        return {}
    history, decision = ArchivedHistory(run.thread), run.decision
    reviewed = history.stored(Key(run.review.ns, decision.checkpoint_id))
    later = run.thread.checkpoint_set.filter(checkpoint_id__gt=decision.checkpoint_id)
    found = later.order_by("checkpoint_id").values_list("ns", "checkpoint_id", "summary")[:1000]
    ours = [(Key(ns, id_), summary) for ns, id_, summary in found if summary.get("run") == run.pk]
    if not (ours and reviewed):
        return {}
    start, end = reviewed, ours[-1][0]
    while start.ns != end.ns and (
        outer := history.stored(Key(start.enclosing_ns, start.enclosing_id))
    ):
        if len(outer.ns) >= len(start.ns):
            break
        start = outer
    before, after = history.state(start.key), history.state(end)
    comparable = start.ns == end.ns and not (before.problem or after.problem)
    nodes = [
        node for _, summary in ours for node in summary.get("nodes", ()) if node != "__start__"
    ]
    return {"nodes": nodes, "changes": comparable and diff_fields(before.values, after.values)}


@page(Permission.DECIDE, methods="POST")
def cancel(request: Request, key: int) -> HttpResponse:
    run = _live(key)
    cancel_run(actor=request.actor, run=run)
    return redirect(run)


@page(Permission.DECIDE, methods="POST")
def settle(request: Request, key: int) -> HttpResponse:
    run, finding, reason = _live(key), request.POST.get("finding"), request.POST.get("reason", "")
    try:
        if finding not in ("effect", "no-effect"):
            raise Invalid("Choose what you found.")
        settle_run(actor=request.actor, run=run, took_effect=finding == "effect", reason=reason)
    except Invalid as error:
        return _show_run(request, run, 400, error=str(error), finding=finding, reason=reason)
    return redirect(run)
