"""The page on which a review is decided."""

import secrets
from typing import Any

from django.contrib import messages
from django.http import HttpResponse
from django.shortcuts import redirect
from django.urls import reverse

from timetravel.access.permissions import Permission, may, require, why_not
from timetravel.access.reviewers import why_not_theirs
from timetravel.access.tokens import person_behind
from timetravel.errors import Conflict, Invalid, TimetravelError
from timetravel.formats.messages import is_conversation
from timetravel.models import Approval, Decision, Review, Run
from timetravel.reviews.checking import Proposal, context_warning
from timetravel.reviews.claims import colleagues
from timetravel.reviews.corrections import CHANGED, Earlier, earlier_of
from timetravel.reviews.deciding import decide
from timetravel.reviews.policies import takes_two_as_asked
from timetravel.reviews.situation import Situation
from timetravel.reviews.worklist import reviews_for

from .addresses import step_url
from .decision_form import DecisionForm
from .desk.earlier import described, named_in
from .desk.lists import ListView
from .desk.previews import preview, preview_result
from .desk.question import Question
from .desk.queue import queue
from .desk.team import team_of
from .desk.together import parallel_to
from .pages import Request, page, show, status_of
from .views.markdown import render

__all__ = ["preview", "preview_result", "queue", "review_page"]


@page(methods="GET POST")
def review_page(request: Request, key: int) -> HttpResponse:
    review = reviews_for(request.actor).get(pk=key)
    if request.method != "POST" and review.status == Review.Status.STUCK:
        page_url = reverse("timetravel:recover", args=[review.thread_id])
        return redirect(page_url + ListView.named_in(request.GET).query)
    if request.method != "POST":
        return _show_review(request, review, None)
    typed: dict[str, Any] = request.POST.dict()
    if typed.get("action", "preview") == "preview":
        return _show_review(request, review, typed)
    require(request.actor, Permission.DECIDE, review.thread.source)
    try:
        shown = named_in(typed, review)
        form = DecisionForm(Situation(review), typed, shown)
        run = decide(
            actor=request.actor,
            review=review,
            proposal=_proposal(form, str(typed["action"]), shown),
            reason=form.reason,
            checkpoint_id=str(typed.get("checkpoint_id", "")),
            confirm_repeat=bool(typed.get("confirm_repeat")),
            # A double click sends the same form twice. A form that was changed is a new decision.
            idempotency_key=request.POST.urlencode() if typed.get("submission") else "",
            via="page",
            shown=shown,
        )
    except TimetravelError as error:
        return _show_review(request, reviews_for(request.actor).get(pk=key), typed, error)
    if run:  # kept with the run, so that a refusal loses nothing and an erasure takes it too
        _keep_draft(run, typed)
    return _move_on(request, review, run, to_next=bool(typed.get("then")))


def _keep_draft(run: Run, typed: dict[str, Any]) -> None:
    draft = {name: text for name, text in typed.items() if name != "csrfmiddlewaretoken"}
    Decision.objects.filter(run=run).update(draft=draft)


def _proposal(form: DecisionForm, action: str, shown: Earlier | None) -> Proposal:
    if action != "second":
        return form.proposal(action)
    if shown is None or shown.kind != "approval":
        raise Conflict(CHANGED)
    if form.touched:
        raise Invalid(
            "You changed the form, and a second approval sends only what was approved first. "
            "Reload to drop your changes, or send them as a new first approval."
        )
    return shown.proposal


def _move_on(request: Request, review: Review, run: Run | None, *, to_next: bool) -> HttpResponse:
    view, name = ListView.named_in(request.GET), review.thread.thread_id[:60]
    if run and not to_next:
        return redirect(run.get_absolute_url() + view.query)
    said = f"Your decision on {name} is on its way."
    waits = f"You approved {name}. It needs a second approval, and nothing runs until then."
    messages.success(request, said if run else waits)
    if not to_next:
        return redirect(review.get_absolute_url() + view.query)
    following = view.after(request.actor, review)
    url = following.get_absolute_url() if following else reverse("timetravel:reviews")
    return redirect(url + view.query)


def _show_review(
    request: Request,
    review: Review,
    typed: dict[str, Any] | None,
    error: TimetravelError | None = None,
) -> HttpResponse:
    actor, waiting = request.actor, review.status in Review.WAITING
    decided = review.runs.filter(live=True, decision__isnull=False)
    runs = list(decided.select_related("decision").order_by("-pk")[:10])
    message, field = (str(error), getattr(error, "field", "")) if error else ("", "")
    situation, view = Situation(review), ListView.named_in(request.GET)
    earlier = earlier_of(situation, actor)
    last = runs[0] if runs and typed is None and waiting else None
    if last and last.decision and last.status != Run.Status.SUCCEEDED:
        typed = last.decision.draft if last.decision.actor == actor.key else None
        if typed and earlier:  # the form starts from that, and the draft may be of another
            typed = {"reason": typed.get("reason", "")}
        if last.status == Run.Status.REFUSED and last.error != context_warning(situation):
            message, field = last.error, last.result.get("field", "")
    form, team = DecisionForm(situation, typed, earlier), team_of(request, review)
    first = earlier.record if earlier and isinstance(earlier.record, Approval) else None
    return show(
        request,
        "reviews/review",
        status_of(error) if error else 200,
        **team,
        section="reviews",
        view=view,
        situation=situation,
        question=Question(situation),
        blocked=_blocked(request, situation),
        match=situation.match,
        graphs=situation.catalog.usable,
        conversation=_latest_messages(situation),
        next_nodes=situation.history.next_nodes(review.key),
        step_url=review.thread.get_absolute_url() + step_url(review.key),
        instructions=review.policy.instructions and render(review.policy.instructions),
        default_at=None if review.default_tried else review.after(review.policy.default_after),
        needs_reason=any(queue.require_reason for queue in review.policies.values()),
        takes_two=waiting and takes_two_as_asked(situation),
        earlier=described(situation, earlier),
        first=first and {"own": first.person == person_behind(actor)},
        parallel=parallel_to(actor, review).count() if waiting and form.asks else 0,
        colleagues=colleagues(review) if team["works"] else [],
        following=view.after(actor, review),
        preceding=view.after(actor, review, back=True),
        form=form,
        unsent=form.as_typed() if error else None,
        submission=secrets.token_hex(16),
        error=message,
        error_field=field,
        runs=runs,
    )


def _blocked(request: Request, situation: Situation) -> str:
    if not may(request.actor, Permission.DECIDE, situation.thread.source):
        return why_not(Permission.DECIDE)
    return why_not_theirs(request.actor, situation.review) or situation.cannot_run


def _latest_messages(situation: Situation) -> Any:
    review, states = situation.review, [situation.state]
    if review.ns and review.thread.head and review.status in Review.WAITING:
        states.append(situation.history.state(review.thread.head))
    talks = [found for state in states for found in state.values.values() if is_conversation(found)]
    return talks[0][-4:] if talks else None
