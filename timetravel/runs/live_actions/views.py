"""The pages for live actions, their second approvals, recovering a thread, and bulk retries."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from django.contrib import messages
from django.db import transaction
from django.http import HttpResponse
from django.shortcuts import redirect

from timetravel.accounts.permissions import Permission, may, visible, why_not_theirs
from timetravel.accounts.tokens import person_behind
from timetravel.archive.queries import thread_for
from timetravel.errors import Conflict, Invalid
from timetravel.markup import render
from timetravel.models import Approval, BulkRetry, Experiment, Operation, OperationApproval, Run
from timetravel.pages import Request, page, posted, show, step_url
from timetravel.reviews.filters import ReviewList
from timetravel.reviews.forms.builder import inputs_for
from timetravel.reviews.forms.widgets import Input, edits_of
from timetravel.reviews.history import history_of
from timetravel.reviews.views.detail import team_of
from timetravel.runs.finish import permission_for
from timetravel.runs.forms import SettleForm
from timetravel.runs.unfinished import finished_work
from timetravel.threads.timeline import title_in

from . import actions, forms
from .approvals import first_approval, guarding_queues
from .definitions import DEFINITIONS, Action, ActionRequest
from .preview import ActionPreview
from .recovery import Recovery, Results, recover, require_role

_PREVIEW = "runs/live_actions/_preview"
_GONE = "That approval no longer waits. Look at the thread again."


def _preview_of(request: Request, key: int) -> ActionPreview:
    """The action that the page's address names."""
    thread = thread_for(request.actor, key, Permission.OPERATE)
    asked, experiment = forms.ActionQueryForm(request.GET).require_valid(), None
    if asked["experiment"] is not None:
        known = visible(request.actor, Experiment.objects.filter(deleted=False), "thread__source")
        experiment = known.get(thread=asked["experiment"])
    intent = ActionRequest(asked["action"], asked["checkpoint"], asked["ns"], experiment=experiment)
    return ActionPreview(thread, intent)


def _inputs(preview: ActionPreview, data: Mapping[str, Any]) -> list[Input]:
    if not DEFINITIONS[Action(preview.action)].edits_a_step:
        return []
    return inputs_for("edits", preview.review_context.fields.values(), data, preview.thread.source)


def _intent(preview: ActionPreview, inputs: list[Input]) -> ActionRequest:
    return replace(preview.intent, edits=edits_of(inputs))


@page(Permission.OPERATE, methods="GET POST")
def operate_page(request: Request, key: int) -> HttpResponse:
    preview, form = _preview_of(request, key), forms.ActionForm(posted(request))
    thread, inputs = preview.thread, _inputs(preview, request.POST)
    if form.is_valid():
        with form.showing_refusals():
            given, intent = form.cleaned_data, _intent(preview, inputs)
            run = actions.operate(actor=request.actor, thread=thread, intent=intent, **given)
            if run is None:
                return redirect("timetravel:operation-approval", thread.pk)
            return redirect("timetravel:operation", run.pk)
    step = None if preview.action == Action.ADOPT else preview.history.stored(preview.key)
    return show(
        request,
        "runs/live_actions/operate",
        form.status,
        section="threads",
        thread=thread,
        preview=preview,
        position=preview.position,
        action=preview.action,
        label=Action(preview.action).label,
        step=step,
        step_title=step and title_in(thread, step),
        step_url=thread.get_absolute_url() + (step_url(step.key) if step else ""),
        inputs=inputs,
        touched=any(found.touched for found in inputs),
        form=form,
    )


@page(Permission.OPERATE, methods="POST", once=False)
def start_preview(request: Request, key: int) -> HttpResponse:
    preview = _preview_of(request, key)
    try:
        intent = _intent(preview, _inputs(preview, request.POST))
        run, _ = actions.preview_operation(
            actor=request.actor, thread=preview.thread, intent=intent, seen=request.POST.get("seen")
        )
    except (Invalid, Conflict) as error:
        return show(request, _PREVIEW, thread=preview.thread, problem=str(error))
    return show(request, _PREVIEW, thread=preview.thread, run=run)


@page(Permission.OPERATE)
def preview_result(request: Request, key: int) -> HttpResponse:
    previews = Operation.objects.filter(run__live=False).select_related("run", "thread__source")
    operation = visible(request.actor, previews, "thread__source", Permission.OPERATE).get(run=key)
    run, thread = operation.run, operation.thread
    if run.active or run.error:
        return show(request, _PREVIEW, thread=thread, run=run, problem=run.error)
    preview = ActionPreview(thread, ActionRequest.of(operation))
    return show(
        request,
        _PREVIEW,
        thread=thread,
        run=run,
        preview=preview,
        changes=preview.changes(operation.edits),
        takes_two=bool(guarding_queues(preview, operation.edits)),
        notes=run.result.get("rehearsal", {}).get("notes"),
    )


@page(Permission.OPERATE, methods="GET POST")
def approval_page(request: Request, key: int) -> HttpResponse:
    thread = thread_for(request.actor, key, Permission.OPERATE)
    form = forms.SecondApprovalForm(posted(request))
    if form.is_valid():
        with form.showing_refusals():
            given = form.cleaned_data
            if (first := thread.operation_approvals.filter(pk=given["approval"]).first()) is None:
                raise Conflict(_GONE)
            if given["verdict"] == "approve":
                return redirect("timetravel:operation", _approve(request, first, given).pk)
            actions.turn_down(actor=request.actor, approval=first)
            messages.success(request, "The action was turned down, and nothing was written.")
            return redirect(thread)
    context: dict[str, Any] = {"section": "threads", "thread": thread, "form": form}
    if first := first_approval(thread):
        preview = ActionPreview(thread, _approved_intent(first))
        context |= {
            "first": first,
            "preview": preview,
            "changes": preview.changes(first.edits),
            "own": first.person == person_behind(request.actor),
            "step_url": thread.get_absolute_url() + step_url(preview.key),
        }
    return show(request, "runs/live_actions/approval", form.status, **context)


def _approved_intent(first: OperationApproval) -> ActionRequest:
    first.require_readable()
    if first.action == Action.ADOPT and first.adopted is None:
        raise Conflict(_GONE)
    return ActionRequest.of(first)


@transaction.atomic
def _approve(request: Request, first: OperationApproval, given: dict[str, Any]) -> Run:
    """Give the second approval. If it turns out to be a first one, it is undone."""
    intent = _approved_intent(first)
    shared = {
        "actor": request.actor,
        "thread": first.thread,
        "reason": given["reason"],
        **dict.fromkeys(first.confirmed, True),
    }
    if first.action == Action.RESULT:
        run = recover(action=first.action, results=first.results, **shared)
    else:
        run = actions.operate(intent=intent, seen=first.seen, **shared)
    first.refresh_from_db(fields=["voided"])
    if run is None or first.voided:
        raise Conflict(_GONE)
    return run


@page(methods="GET POST")
def recovery_page(request: Request, key: int) -> HttpResponse:
    recovery = Recovery(thread_for(request.actor, key))
    form, settle_form = (
        forms.RecoveryForm(recovery, typed=_refused(request, recovery)),
        SettleForm(),
    )
    if request.method != "POST":
        return _show_recovery(request, recovery, form, settle_form)
    require_role(request.actor, recovery.thread)
    here = request.path + ReviewList.named_in(request.GET).query
    if "settle" in request.GET:
        run, settle_form = recovery.unsettled, SettleForm(request.POST)
        if run is None or str(run.pk) != request.GET["settle"]:
            settle_form.refuse(Conflict("That run has already been settled."))
        elif settle_form.settle(request.actor, run):
            return redirect(here)
    elif (form := forms.RecoveryForm(recovery, request.POST)).is_valid():
        with form.showing_refusals():
            if run := _recover(request, recovery, form):
                return redirect("timetravel:operation", run.pk)
            messages.success(request, "You gave the first approval. Nothing runs until the second.")
            if recovery.review is None:
                return redirect("timetravel:operation-approval", recovery.thread.pk)
            return redirect(here)
    return _show_recovery(request, Recovery(recovery.thread), form, settle_form)


def _refused(request: Request, recovery: Recovery) -> Results:
    """What this person gave in a last attempt that was refused."""
    run = recovery.last_run
    operation = getattr(run, "operation", None)
    if run and operation and run.status == Run.Status.REFUSED:
        return operation.results if operation.actor == request.actor.key else {}
    return {}


def _recover(request: Request, recovery: Recovery, form: forms.RecoveryForm) -> Run | None:
    given = form.cleaned_data
    if given["do"] == "second":
        results = _approved_first(recovery, form)
    else:
        results = form.results(ending=given["do"] == "end")
    going_on = Action.RESULT if results else Action.RETRY
    return recover(
        actor=request.actor,
        thread=recovery.thread,
        action=Action.END if given["do"] == "end" else going_on,
        results=results,
        reason=given["reason"],
        seen=given["seen"],
        confirm_stalled=given["confirm_stalled"],
        confirm_repeat=given["confirm_repeat"],
    )


def _approved_first(recovery: Recovery, form: forms.RecoveryForm) -> Results:
    """The results of the first approval that the page showed."""
    if any(form.cleaned_data[row.text.name] for row in form.rows):
        raise Invalid(
            "You wrote a result, and a second approval sends only what was approved first. Clear "
            "it, or send yours instead."
        )
    for approval in Approval.objects.filter(review__thread=recovery.thread, voided=False):
        if approval.recovery and str(approval.pk) == form.cleaned_data["approval"]:
            return dict(approval.recovery["results"])
    raise Conflict("The first approval was changed while you were looking at it. Check it again.")


def _show_recovery(
    request: Request, recovery: Recovery, form: forms.RecoveryForm, settle_form: SettleForm
) -> HttpResponse:
    actor, thread, review = request.actor, recovery.thread, recovery.review
    position, run, first = recovery.position, recovery.unsettled, recovery.first_approval
    blocked = recovery.left_to_others or recovery.why_not_theirs(actor)
    unfinished = bool(position.standing.heads) and position.standing.status != "done"
    offers = unfinished and not (blocked or run)
    sent = settle_form if settle_form.is_bound else form
    context = team_of(request, review) if review else {"thread": thread}
    return show(
        request,
        "runs/live_actions/recover",
        sent.status,
        **context,
        section="reviews" if review else "threads",
        view=ReviewList.named_in(request.GET),
        recovery=recovery,
        position=position,
        unfinished=unfinished,
        finished=finished_work(position.history),
        run=run,
        settle_url=f"{request.path}?settle={run.pk}" if run else "",
        may_settle=run and _may_settle(request, run),
        blocked=blocked,
        offers=offers,
        cannot_go_on=offers and recovery.preview(Action.RETRY).obstacle,
        cannot_end=offers and recovery.preview(Action.END).obstacle,
        history=history_of(review) if review else [],
        instructions=review and review.policy.instructions and render(review.policy.instructions),
        first=first,
        first_results=first and list(first.recovery["results"].values()),
        first_is_own=first and first.person == person_behind(actor),
        form=form,
        sent=sent,
        settle_form=settle_form,
    )


def _may_settle(request: Request, run: Run) -> bool:
    theirs = run.review is None or not why_not_theirs(request.actor, run.review)
    return theirs and may(request.actor, permission_for(run), run.thread.source)


@page(Permission.OPERATE, methods="GET POST")
def retry_page(request: Request) -> HttpResponse:
    query, form = forms.RetryQueryForm(request.GET), forms.RetryForm(posted(request))
    if not query.is_valid():
        raise Invalid("Open a failed thread, and choose to retry all that have its error.")
    error = query.cleaned_data["error"]
    if form.is_valid():
        with form.showing_refusals():
            retry = actions.retry_all(
                actor=request.actor,
                error=error,
                seen=form.cleaned_data["thread"],
                reason=form.cleaned_data["reason"],
            )
            return redirect(retry)
    found = actions.candidates(request.actor, error, query.cleaned_data["after"] or 0)
    threads = actions.failed_with(request.actor, error)
    ready = {candidate.thread.pk for candidate in found if not candidate.obstacle}
    return show(
        request,
        "runs/live_actions/retries",
        form.status,
        section="threads",
        error=error,
        error_text=actions.error_text(request.actor, error),
        count=threads.count(),
        candidates=found,
        ready=ready,
        ticked=ready & form.cleaned_data.get("thread", {}).keys() if form.is_bound else ready,
        later=threads.filter(pk__gt=found[-1].thread.pk).count() if found else 0,
        form=form,
    )


@page()
def retry_results(request: Request, key: int) -> HttpResponse:
    retry = BulkRetry.objects.get(pk=key)
    found = actions.results_of(request.actor, retry)
    counts = Counter(result.status for result in found)
    active = sum(counts[status] for status in Run.ACTIVE)
    return show(
        request,
        "runs/live_actions/retry_results",
        section="threads",
        retry=retry,
        error_text=actions.error_text(request.actor, retry.error),
        results=found,
        counts=[(status, status.replace("_", " "), n) for status, n in sorted(counts.items())],
        active=active,
        ended=len(found) - active,
    )
