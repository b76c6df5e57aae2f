"""Approving or rejecting like reviews: a page that says what will be sent, then each result."""

from dataclasses import dataclass
from typing import Any

from django.http import HttpResponse

from timetravel.access.permissions import Permission
from timetravel.access.reviewers import why_not_theirs
from timetravel.errors import Invalid
from timetravel.models import Decision, Review, Run
from timetravel.reviews.bulk import MAX_ITEMS, Item, decide_alike, require_alike, why_not_in_bulk
from timetravel.reviews.cautions import cautions_of
from timetravel.reviews.checking import NO_ANSWER, context_warning
from timetravel.reviews.corrections import earlier_of
from timetravel.reviews.meanings import proposal_for
from timetravel.reviews.policies import takes_two_as_asked
from timetravel.reviews.situation import Situation
from timetravel.reviews.worklist import reviews_for
from timetravel.web.pages import Request, page, show

from .earlier import described
from .instructions import instructions_for
from .lists import ListView


@dataclass(frozen=True, slots=True)
class _Line:
    situation: Situation
    answer: list[Any]  # empty at a breakpoint
    notes: list[str]
    earlier: dict[str, Any] | None


def _keys(texts: list[str]) -> list[int]:
    return [int(text) for text in texts[: MAX_ITEMS + 1] if text.isdecimal() and len(text) < 18]


@page(Permission.DECIDE, methods="POST")
def bulk(request: Request) -> HttpResponse:
    form, verdict, error = request.POST, request.POST.get("verdict", ""), ""
    reviews = list(
        reviews_for(request.actor, Permission.DECIDE).filter(pk__in=_keys(form.getlist("review")))
    )
    require_alike(reviews)
    context: dict[str, Any] = {"section": "reviews", "view": ListView.named_in(request.GET)}
    if form.get("confirmed"):
        items = [Item(review, form.get(f"at.{review.pk}", "")) for review in reviews]
        try:
            results = decide_alike(
                actor=request.actor, items=items, verdict=verdict, reason=form.get("reason", "")
            )
        except Invalid as problem:
            error = str(problem)
        else:
            runs = [result.run for result in results if result.run]
            return show(request, "reviews/bulk_results", results=results, runs=runs, **context)
    return show(
        request,
        "reviews/bulk",
        400 if error else 200,
        lines=[_line(request, review, verdict) for review in reviews],
        instructions=instructions_for(reviews),
        verdict=verdict,
        reason=form.get("reason", ""),
        error=error,
        **context,
    )


def _line(request: Request, review: Review, verdict: str) -> _Line:
    situation = Situation(review)
    proposal = proposal_for(situation, verdict)
    answer = proposal.answer
    notes = [why_not_theirs(request.actor, review), situation.cannot_run, *cautions_of(situation)]
    if proposal.action == Decision.Action.RESUME:
        notes.append(context_warning(situation))
    if review.held and review.holder != request.actor.key:
        notes.append(f"{review.holder_name} holds this, so it will be left out.")
    if verdict == "approve" and takes_two_as_asked(situation):
        notes.append("This takes two approvals.")
    if verdict == "approve" and (why := why_not_in_bulk(situation)):
        notes.append(f"{why} It will be left out.")
    answers = [] if answer is NO_ANSWER else [answer]
    earlier = described(situation, earlier_of(situation))
    return _Line(situation, answers, list(filter(None, notes)), earlier)


@page()
def statuses(request: Request) -> HttpResponse:
    """How the runs of a bulk decision are getting on."""
    reviews = reviews_for(request.actor).values("pk")
    runs = Run.objects.filter(pk__in=_keys(request.GET.getlist("run")), review__in=reviews)
    return show(request, "reviews/_statuses", runs=list(runs.order_by("pk")))
