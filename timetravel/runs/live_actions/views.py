"""The page that previews a live action and asks for its reason, and the routes of them all."""

import json
import re
import uuid
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from django import forms
from django.contrib import messages
from django.db import transaction
from django.http import HttpResponse
from django.shortcuts import redirect

from timetravel.accounts.permissions import Permission, may, require, visible, why_not_theirs
from timetravel.accounts.tokens import person_behind
from timetravel.archive.graph_match import level_of
from timetravel.archive.queries import thread_for
from timetravel.errors import Conflict, Forbidden, Invalid, TimetravelError
from timetravel.markup import render
from timetravel.models import Approval, Run, Thread
from timetravel.models.experiments import Experiment
from timetravel.models.live_actions import BulkRetry, Operation
from timetravel.models.teamwork import OperationApproval
from timetravel.pages import Request, page, show, status_of, step_url
from timetravel.reviews.attempts import history_of
from timetravel.reviews.claims import colleagues
from timetravel.reviews.forms.builder import inputs_for
from timetravel.reviews.forms.widgets import Input, edits_of
from timetravel.reviews.views.detail import team_of
from timetravel.reviews.views.queue import ListView
from timetravel.runs.finish import permission_for, settle_run
from timetravel.runs.unfinished import Work, WorkProgress, finished_work
from timetravel.threads.timeline import title_in

from . import actions
from .actions import operate, preview_operation, turn_down
from .approvals import first_approval, guarding_queues
from .preconditions import Position
from .preview import ActionPreview, ActionRequest
from .recovery import Recovery, Results, recover, require_role

# MERGED: The page on which a second person approves a live action, or anybody who could turns it
# down.

OperationApprovalsAction = Operation.Action
_GONE = "That approval no longer waits. Look at the thread again."


class SecondApprovalForm(forms.Form):
    approval = forms.IntegerField(min_value=0, max_value=2**63 - 1)
    verdict = forms.ChoiceField(choices=[("approve", "Approve"), ("decline", "Turn down")])
    reason = forms.CharField(required=False)
    submission = forms.CharField(required=False)


@page(Permission.OPERATE, methods="GET POST")
def approval_page(request: Request, key: int) -> HttpResponse:
    thread = thread_for(request.actor, key)
    require(request.actor, Permission.OPERATE, thread.source)
    if request.method != "POST":
        return _show(request, thread)
    form = SecondApprovalForm(request.POST)
    try:
        if not form.is_valid():
            raise Invalid("The form could not be read. Reload the page.")
        given = form.cleaned_data
        if (first := thread.operation_approvals.filter(pk=given["approval"]).first()) is None:
            raise Conflict(_GONE)
        if given["verdict"] == "approve":
            return redirect(_approve(request, first, given).get_absolute_url())
        turn_down(actor=request.actor, approval=first)
    except (Conflict, Forbidden, Invalid) as error:
        return _show(request, thread, status_of(error), error=str(error))
    messages.success(request, "The action was turned down, and nothing was written.")
    return redirect(thread)


def _operation_approvals_intent(first: OperationApproval) -> ActionRequest:
    first.require_readable()
    if first.action == OperationApprovalsAction.ADOPT and first.adopted is None:
        raise Conflict(_GONE)
    if first.action == OperationApprovalsAction.RESULT:
        return ActionRequest(first.action, recovers=True, results=first.results)
    if first.adopted:
        return ActionRequest(first.action, experiment=first.adopted.experiment)
    return ActionRequest(first.action, first.checkpoint_id, first.ns, first.edits)


@transaction.atomic
def _approve(request: Request, first: OperationApproval, given: dict[str, Any]) -> Run:
    """Undone if it turns out to be a first approval, which nobody on this page means to give."""
    intent = _operation_approvals_intent(first)
    shared = {
        "actor": request.actor,
        "thread": first.thread,
        "reason": given["reason"].replace("\r\n", "\n"),
        "idempotency_key": given["submission"],
        **dict.fromkeys(first.confirmed, True),
    }
    if first.action == OperationApprovalsAction.RESULT:
        run = recover(action=first.action, results=first.results, **shared)
    else:
        run = operate(intent=intent, seen=first.seen, **shared)
    first.refresh_from_db(fields=["voided"])
    if run is None or first.voided:
        raise Conflict(_GONE)
    return run


def _show(request: Request, thread: Thread, status: int = 200, **more: Any) -> HttpResponse:
    if first := first_approval(thread):
        outlook = ActionPreview(thread, _operation_approvals_intent(first))
        more |= {
            "outlook": outlook,
            "changes": outlook.changes(first.edits),
            "own": first.person == person_behind(request.actor),
            "step_url": thread.get_absolute_url() + step_url(outlook.key),
            "reason": request.POST.get("reason", ""),
            "submission": uuid.uuid4().hex,
        }
    return show(
        request,
        "runs/live_actions/approval",
        status,
        section="threads",
        thread=thread,
        first=first,
        **more,
    )


# MERGED: Retrying all the threads that have failed with one error.


def _number(text: str) -> int:
    if not re.fullmatch(r"-?[0-9]{1,19}", text) or not -(2**63) <= int(text) < 2**63:
        raise Invalid("Open a failed thread, and choose to retry all that have its error.")
    return int(text)


@page(Permission.OPERATE, methods="GET POST")
def choose(request: Request) -> HttpResponse:
    error, data = _number(request.GET.get("error", "")), request.POST
    if request.method != "POST":
        return _show_candidates(request, error)
    ticked = (value.partition(":") for value in data.getlist("thread"))
    seen = {_number(key): stamp for key, _, stamp in ticked}
    reason = data.get("reason", "").replace("\r\n", "\n")
    try:
        retry = actions.retry_all(
            actor=request.actor,
            error=error,
            seen=seen,
            reason=reason,
            idempotency_key=data.get("submission", ""),
        )
    except Invalid as problem:
        return _show_candidates(request, error, 400, problem=problem, reason=reason, ticked=seen)
    return redirect(retry)


def _show_candidates(request: Request, error: int, status: int = 200, **more: Any) -> HttpResponse:
    found = actions.candidates(request.actor, error, _number(request.GET.get("after", "0")))
    threads = actions.failed_with(request.actor, error)
    return show(
        request,
        "runs/live_actions/retries",
        status,
        section="threads",
        error=error,
        error_text=actions.error_text(request.actor, error),
        count=threads.count(),
        candidates=found,
        ready=[candidate for candidate in found if not candidate.obstacle],
        later=threads.filter(pk__gt=found[-1].thread.pk).count() if found else 0,
        submission=uuid.uuid4().hex,
        **more,
    )


@page()
def results(request: Request, key: int) -> HttpResponse:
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


Action = Operation.Action


def _outlook(request: Request, key: int) -> ActionPreview:
    thread, query = thread_for(request.actor, key), request.GET
    require(request.actor, Permission.OPERATE, thread.source)
    experiment = None
    if (named := query.get("experiment", "")).isdecimal():
        known = visible(request.actor, Experiment.objects.filter(deleted=False), "thread__source")
        experiment = known.get(thread=int(named[:18]))
    place = query.get("checkpoint"), query.get("ns")
    return ActionPreview(
        thread, ActionRequest(query.get("action", ""), *place, experiment=experiment)
    )


def _inputs(outlook: ActionPreview, data: Mapping[str, Any]) -> list[Input]:
    if outlook.action not in (Action.EDIT, Action.ROLLBACK):
        return []
    return inputs_for("edits", outlook.situation.fields.values(), data, outlook.thread.source)


def _intent(outlook: ActionPreview, inputs: list[Input]) -> ActionRequest:
    return replace(outlook.intent, edits=edits_of(inputs))


@page(Permission.OPERATE, methods="GET POST")
def operate_page(request: Request, key: int) -> HttpResponse:
    outlook, data = _outlook(request, key), request.POST
    inputs = _inputs(outlook, data)
    if request.method != "POST":
        return _show_form(request, outlook, inputs)
    try:
        run = operate(
            actor=request.actor,
            thread=outlook.thread,
            intent=_intent(outlook, inputs),
            reason=data.get("reason", "").replace("\r\n", "\n"),
            seen=data.get("seen", ""),
            confirm_stalled="confirm_stalled" in data,
            confirm_repeat="confirm_repeat" in data,
            idempotency_key=data.get("submission", ""),
        )
    except (Invalid, Conflict) as error:
        problem = {"error": str(error), "error_field": getattr(error, "field", "")}
        return _show_form(request, outlook, inputs, status_of(error), **problem)
    if run is None:
        return redirect("timetravel:operation-approval", outlook.thread.pk)
    return redirect("timetravel:operation", run.pk)


def _show_form(
    request: Request, outlook: ActionPreview, inputs: list[Input], status: int = 200, **context: Any
) -> HttpResponse:
    thread, adopts = outlook.thread, outlook.action == Action.ADOPT
    step = None if adopts else outlook.history.stored(outlook.key)
    return show(
        request,
        "runs/live_actions/operate",
        status,
        section="threads",
        thread=thread,
        outlook=outlook,
        position=outlook.position,
        action=outlook.action,
        label=Action(outlook.action).label,
        experiment=outlook.intent.experiment,
        step=step,
        step_title=step and title_in(thread, step),
        step_url=thread.get_absolute_url() + (step_url(step.key) if step else ""),
        failures=[task for _, task in outlook.position.standing.failures],
        inputs=inputs,
        touched=any(found.touched for found in inputs),
        reason=request.POST.get("reason", ""),
        submission=uuid.uuid4().hex,
        **context,
    )


@page(Permission.OPERATE, methods="POST")
def preview(request: Request, key: int) -> HttpResponse:
    outlook = _outlook(request, key)
    try:
        intent = _intent(outlook, _inputs(outlook, request.POST))
        run, _ = preview_operation(
            actor=request.actor, thread=outlook.thread, intent=intent, seen=request.POST.get("seen")
        )
    except (Invalid, Conflict) as error:
        return show(
            request, "runs/live_actions/_preview", thread=outlook.thread, problem=str(error)
        )
    return show(request, "runs/live_actions/_preview", thread=outlook.thread, run=run)


@page(Permission.OPERATE)
def preview_result(request: Request, key: int) -> HttpResponse:
    previews = Operation.objects.filter(run__live=False).select_related("run", "thread__source")
    operation = visible(request.actor, previews, "thread__source", Permission.OPERATE).get(run=key)
    run, thread = operation.run, operation.thread
    if run.active or run.error:
        return show(
            request, "runs/live_actions/_preview", thread=thread, run=run, problem=run.error
        )
    if operation.action == Action.ADOPT:
        intent = ActionRequest(
            Action.ADOPT, experiment=Experiment.objects.get(thread=operation.adopted)
        )
    elif operation.action in Operation.RUNS_NODES:
        intent = ActionRequest(operation.action)
    else:
        intent = ActionRequest(operation.action, operation.checkpoint_id, operation.ns)
    outlook = ActionPreview(thread, intent)
    return show(
        request,
        "runs/live_actions/_preview",
        thread=thread,
        run=run,
        outlook=outlook,
        changes=outlook.changes(operation.edits),
        takes_two=bool(guarding_queues(outlook, operation.edits)),
        notes=run.result.get("rehearsal", {}).get("notes"),
    )


# MERGED: The page on which a thread that a run left unfinished is dealt with.

RecoveryAction = Operation.Action
_API_NAME = re.compile(r" \(confirm_\w+\)")  # the page has a box to tick in its place


@dataclass(frozen=True, slots=True)
class WorkRow:
    """One unfinished tool call or node, with its fields of the form."""

    work: Work
    choice: forms.BoundField
    text: forms.BoundField
    goto: forms.BoundField | None
    state_fields: list[str]


class RecoveryForm(forms.Form):
    """What is to become of each unfinished tool call or node."""

    seen = forms.CharField(required=False)
    submission = forms.CharField(required=False)
    reason = forms.CharField(required=False, widget=forms.Textarea({"rows": 2, "maxlength": 5000}))
    confirm_repeat = forms.BooleanField(required=False)
    confirm_stalled = forms.BooleanField(required=False)

    def __init__(self, recovery: Recovery, data: Any = None, typed: Results | None = None) -> None:
        """`typed` is what an attempt that was refused had given, to be offered again."""
        super().__init__(data)
        graph = recovery.position.catalog.match(recovery.thread).graph
        self.rows = []
        for number, work in enumerate(recovery.position.work):
            level = level_of(graph, work.key.ns) if graph else {}
            said = (typed or {}).get(work.id, {})
            chosen = _first_choice(work, said, recovery.position)
            self.rows.append(self._add_row(f"work{number}", work, level, said, chosen))

    def _add_row(
        self, name: str, work: Work, level: dict[str, Any], said: dict[str, Any], chosen: str
    ) -> WorkRow:
        choices = [
            ("run", "Run it" if work.progress == WorkProgress.NOT_STARTED else "Try it again")
        ]
        if not work.why_no_result:
            choices.append(("result", "Give its result"))
            if work.call_id or f"__error_handler__{work.node}" in level.get("nodes", ()):
                choices.append(("error", "Give an error"))
        self.fields[name] = forms.ChoiceField(
            choices=choices, initial=chosen, required=False, widget=forms.RadioSelect
        )
        value = said.get(chosen, "")
        self.fields[f"{name}_text"] = forms.CharField(
            initial=value if isinstance(value, str) else json.dumps(value, ensure_ascii=False),
            required=False,
            widget=forms.Textarea({"rows": 2, "placeholder": " "}),  # lets CSS see that it is empty
        )
        edges = () if work.call_id else level.get("edges", ())
        ends = [(to, to) for start, to, conditional in edges if conditional and start == work.node]
        if ends:
            self.fields[f"{name}_goto"] = forms.ChoiceField(
                choices=[("", "Where its edges lead"), *ends],
                initial=said.get("goto"),
                required=False,
            )
        goto = self[f"{name}_goto"] if ends else None
        return WorkRow(work, self[name], self[f"{name}_text"], goto, list(level.get("fields", ())))

    def results(self, *, ending: bool) -> Results:
        """Text that would not be sent is refused, since the step would run in its place."""
        if not self.is_valid():
            name, problems = next(iter(self.errors.items()))
            raise Invalid(f"The form could not be read. {problems[0]}", field=name)
        found: Results = {}
        for row in self.rows:
            work, choice = row.work, self.cleaned_data[row.choice.name]
            text = self.cleaned_data[row.text.name].replace("\r\n", "\n")
            where = f"results.{work.id}"
            if choice not in ("result", "error"):
                if text:
                    raise Invalid(
                        f"You wrote something for {work.name}, but did not choose to give it. "
                        "Choose that, or clear the text.",
                        field=where,
                    )
                if not (choice or ending or work.why_no_result):
                    raise Invalid(f"Choose what to do about {work.name}.", field=where)
            elif text or not ending:
                as_text = work.call_id or choice == "error"
                found[work.id] = {choice: text if as_text else _parsed(text, work)}
                if row.goto and choice == "result":
                    found[work.id]["goto"] = self.cleaned_data[row.goto.name]
        return found


def _first_choice(work: Work, said: dict[str, Any], position: Position) -> str:
    """What the form starts with. Repeating what may have had its effect is never preselected."""
    if said:
        return "error" if "error" in said else "result"
    if work.why_no_result or position.had_no_effect:
        return "run"
    return "result" if position.took_effect else ""


def _parsed(text: str, work: Work) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise Invalid(
            f'The result for {work.name} must be JSON, such as {{"field": "value"}}. Give {{}} if '
            "it sets nothing.",
            field=f"results.{work.id}",
        ) from None


@page(methods="GET POST")
def recovery_page(request: Request, key: int) -> HttpResponse:
    recovery = Recovery(thread_for(request.actor, key))
    if request.method != "POST":
        return _recovery_show(
            request, recovery, RecoveryForm(recovery, typed=_refused(request, recovery))
        )
    require_role(request.actor, recovery.thread)
    settles = "settle" in request.GET
    form = RecoveryForm(recovery, None if settles else request.POST)
    try:
        if settles:
            _settle(request, recovery)
        elif run := _recover(request, recovery, form):
            return redirect("timetravel:operation", run.pk)
    except TimetravelError as error:
        return _recovery_show(request, Recovery(recovery.thread), form, error)
    if not settles and recovery.review is None:
        return redirect("timetravel:operation-approval", recovery.thread.pk)
    return redirect(request.path + ListView.named_in(request.GET).query)


def _refused(request: Request, recovery: Recovery) -> Results:
    run = recovery.last_run
    operation = getattr(run, "operation", None)
    if run and operation and run.status == Run.Status.REFUSED:
        return operation.results if operation.actor == request.actor.key else {}
    return {}


def _settle(request: Request, recovery: Recovery) -> None:
    run, finding = recovery.unsettled, request.POST.get("finding")
    if run is None or str(run.pk) != request.GET["settle"]:
        raise Conflict("That run has already been settled.")
    if finding not in ("effect", "no-effect"):
        raise Invalid("Choose what you found.")
    reason = request.POST.get("reason", "")
    settle_run(actor=request.actor, run=run, took_effect=finding == "effect", reason=reason)


def _recover(request: Request, recovery: Recovery, form: RecoveryForm) -> Run | None:
    button = request.POST.get("do")
    if button not in ("go", "second", "end"):
        raise Invalid("Choose whether to go on or to end the run.")
    results = form.results(ending=button == "end") if button != "second" else {}
    if button == "second":
        results = _approved_first(request, recovery, form)
    typed = form.cleaned_data
    run = recover(
        actor=request.actor,
        thread=recovery.thread,
        action=RecoveryAction.END
        if button == "end"
        else RecoveryAction.RESULT
        if results
        else RecoveryAction.RETRY,
        results=results,
        reason=typed.get("reason", "").replace("\r\n", "\n"),
        seen=typed["seen"],
        confirm_stalled=typed["confirm_stalled"],
        confirm_repeat=typed["confirm_repeat"],
        # A double click sends the same form twice. A form that was changed is a new request.
        idempotency_key=request.POST.urlencode() if typed["submission"] else "",
    )
    if run is None:
        messages.success(request, "You gave the first approval. Nothing runs until the second.")
    return run


def _approved_first(request: Request, recovery: Recovery, form: RecoveryForm) -> Results:
    """The results of the first approval that the page showed."""
    if not form.is_valid() or any(form.cleaned_data[row.text.name] for row in form.rows):
        raise Invalid(
            "You wrote a result, and a second approval sends only what was approved first. Clear "
            "it, or send yours instead."
        )
    known = Approval.objects.filter(review__thread=recovery.thread, voided=False)
    for approval in known:
        if approval.recovery and str(approval.pk) == request.POST.get("approval"):
            return dict(approval.recovery["results"])
    raise Conflict("The first approval was changed while you were looking at it. Check it again.")


def _recovery_show(
    request: Request, recovery: Recovery, form: RecoveryForm, error: TimetravelError | None = None
) -> HttpResponse:
    actor, thread, review = request.actor, recovery.thread, recovery.review
    position, run, first = recovery.position, recovery.unsettled, recovery.first_approval
    blocked = recovery.left_to_others or recovery.why_not_theirs(actor)
    unfinished = bool(position.standing.heads) and position.standing.status != "done"
    offers = unfinished and not (blocked or run)
    context = team_of(request, review) if review else {"thread": thread}
    return show(
        request,
        "runs/live_actions/recover",
        status_of(error) if error else 200,
        **context,
        section="reviews" if review else "threads",
        view=ListView.named_in(request.GET),
        recovery=recovery,
        position=position,
        unfinished=unfinished,
        finished=finished_work(position.history),
        run=run,
        settle_url=f"{request.path}?settle={run.pk}" if run else "",
        may_settle=run and _may_settle(request, run),
        blocked=blocked,
        offers=offers,
        cannot_go_on=offers and recovery.outlook(RecoveryAction.RETRY).obstacle,
        cannot_end=offers and recovery.outlook(RecoveryAction.END).obstacle,
        history=history_of(review) if review else [],
        instructions=review and review.policy.instructions and render(review.policy.instructions),
        colleagues=colleagues(review) if review and context["works"] else [],
        first=first,
        first_results=first and list(first.recovery["results"].values()),
        first_is_own=first and first.person == person_behind(actor),
        form=form,
        submission=uuid.uuid4().hex,
        error=_API_NAME.sub("", str(error or "")),
        error_field=getattr(error, "field", ""),
        finding=request.POST.get("finding"),
        reason=request.POST.get("reason", ""),
    )


def _may_settle(request: Request, run: Run) -> bool:
    theirs = run.review is None or not why_not_theirs(request.actor, run.review)
    return theirs and may(request.actor, permission_for(run), run.thread.source)
