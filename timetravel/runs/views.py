"""Following a decision's run to its outcome, and its receipt."""

from typing import Any

from django.http import HttpResponse
from django.shortcuts import redirect

from timetravel.accounts.permissions import Permission, may, visible
from timetravel.archive.history import ArchivedHistory
from timetravel.errors import Invalid
from timetravel.formats.channels import START
from timetravel.formats.diffs import diff_fields
from timetravel.formats.english import tally
from timetravel.formats.review_shapes import read_calls
from timetravel.formats.rows import Key
from timetravel.models import Review, Run
from timetravel.models.live_actions import Operation
from timetravel.pages import Request, page, show, step_url
from timetravel.reviews.forms.answers import describe_tool_decisions
from timetravel.reviews.forms.decision import typed_like
from timetravel.reviews.queries import reviews_for, work
from timetravel.reviews.receipts import receipt_of
from timetravel.reviews.views.queue import ListView
from timetravel.runs.live_actions.jobs import written_by

from .finish import cancel_run, permission_for, settle_run
from .unfinished import last_decision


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
        verdicts=describe_tool_decisions(read_calls(review.interrupt), decision.answer),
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


# MERGED: Following a live action to its outcome.


def _operation(request: Request, key: int) -> Operation:
    live = Operation.objects.filter(run__live=True).select_related("run", "thread__source")
    return visible(request.actor, live, "thread__source").get(run=key)


@page()
def operation_page(request: Request, key: int) -> HttpResponse:
    return _show(request, _operation(request, key))


def _show(request: Request, operation: Operation, status: int = 200, **more: Any) -> HttpResponse:
    run, thread = operation.run, operation.thread
    holders = thread.runs.filter(live=True, status__in=Run.LOCKING).exclude(pk=run.pk)
    return show(
        request,
        "runs/live_actions/operation",
        status,
        section="threads",
        operation=operation,
        run=run,
        thread=thread,
        may_operate=may(request.actor, permission_for(run), thread.source),
        results=list(operation.results.values()),
        receipt_url=_receipt_url(run),
        holder=holders.first() if run.status == Run.Status.QUEUED else None,
        review=thread.reviews.filter(status__in=Review.WAITING).order_by("pk").first(),
        step_url=thread.get_absolute_url() + step_url(operation.key),
        **_effect(operation),
        **more,
    )


def _receipt_url(run: Run) -> str:
    """That of the decision which a recovery sees through."""
    decision = last_decision(run.review) if run.review else None
    return decision.run.get_absolute_url() if decision else ""


def _effect(operation: Operation) -> dict[str, Any]:
    """How the state that the run left differs from the one that it found."""
    run, thread = operation.run, operation.thread
    if run.active or not run.started_at or not (written := written_by(run, thread)):
        return {}
    history, end = ArchivedHistory(thread), written[-1][0]
    start = operation.key if end.ns else Key("", run.request["head"])
    nodes = _ran(operation, [summary for _, summary in written])
    if start.ns != end.ns or history.stored(start) is None:
        return {"nodes": nodes}
    before, after = history.state(start), history.state(end)
    readable = not (before.problem or after.problem)
    return {"nodes": nodes, "changes": readable and diff_fields(before.values, after.values)}


def _ran(operation: Operation, summaries: list[dict[str, Any]]) -> list[str]:
    """By step. The first one's checkpoint also names the siblings that had finished before."""
    steps = [[node for node in found.get("nodes", ()) if node != START] for found in summaries]
    if operation.action in Operation.RUNS_NODES:
        steps[0] = [node for node in operation.nodes if node in steps[0]] or steps[0]
    return [tally(step) for step in steps if step]


@page(Permission.OPERATE, methods="POST")
def operation_runs_cancel(request: Request, key: int) -> HttpResponse:
    operation = _operation(request, key)
    cancel_run(actor=request.actor, run=operation.run)
    return redirect(operation)


@page(Permission.OPERATE, methods="POST")
def operation_runs_settle(request: Request, key: int) -> HttpResponse:
    operation = _operation(request, key)
    finding, reason = request.POST.get("finding"), request.POST.get("reason", "")
    try:
        if finding not in ("effect", "no-effect"):
            raise Invalid("Choose what you found.")
        took_effect = finding == "effect"
        settle_run(actor=request.actor, run=operation.run, took_effect=took_effect, reason=reason)
    except Invalid as error:
        return _show(request, operation, 400, error=str(error), finding=finding, reason=reason)
    return redirect(operation)
