"""The page on which a thread that a run left unfinished is dealt with."""

import json
import re
import uuid
from dataclasses import dataclass
from typing import Any

from django import forms
from django.contrib import messages
from django.http import HttpResponse
from django.shortcuts import redirect

from timetravel.access.permissions import may
from timetravel.access.reviewers import why_not_theirs
from timetravel.access.tokens import person_behind
from timetravel.archive.catalog import level_of
from timetravel.archive.queries import thread_for
from timetravel.errors import Conflict, Invalid, TimetravelError
from timetravel.executor.ending import permission_for, settle_run
from timetravel.executor.position import Position
from timetravel.executor.unfinished import Progress, Work, finished_work
from timetravel.models import Approval, Run
from timetravel.models.operations import Operation
from timetravel.operations.recovery import Recovery, Results, recover, require_role
from timetravel.reviews.attempts import history_of
from timetravel.reviews.claims import colleagues
from timetravel.web.views.markdown import render

from .desk.lists import ListView
from .desk.team import team_of
from .pages import Request, page, show, status_of

Action = Operation.Action
_API_NAME = re.compile(r" \(confirm_\w+\)")  # the page has a box to tick in its place


@dataclass(frozen=True, slots=True)
class Row:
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
    ) -> Row:
        choices = [("run", "Run it" if work.progress == Progress.NOT_STARTED else "Try it again")]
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
        return Row(work, self[name], self[f"{name}_text"], goto, list(level.get("fields", ())))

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
        return _show(request, recovery, RecoveryForm(recovery, typed=_refused(request, recovery)))
    require_role(request.actor, recovery.thread)
    settles = "settle" in request.GET
    form = RecoveryForm(recovery, None if settles else request.POST)
    try:
        if settles:
            _settle(request, recovery)
        elif run := _recover(request, recovery, form):
            return redirect("timetravel:operation", run.pk)
    except TimetravelError as error:
        return _show(request, Recovery(recovery.thread), form, error)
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
        action=Action.END if button == "end" else Action.RESULT if results else Action.RETRY,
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


def _show(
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
        "operations/recover",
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
        cannot_go_on=offers and recovery.outlook(Action.RETRY).obstacle,
        cannot_end=offers and recovery.outlook(Action.END).obstacle,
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
