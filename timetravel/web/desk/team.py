"""The part of a review's page that colleagues change: who holds it, and their comments."""

from typing import Any

from django.http import HttpResponse
from django.shortcuts import redirect

from timetravel.access.reviewers import may_decide
from timetravel.errors import Conflict, Invalid
from timetravel.models import Review
from timetravel.reviews import backlog, claims
from timetravel.reviews.approvals import first_approval
from timetravel.reviews.worklist import reviews_for
from timetravel.web.pages import Request, is_fragment, page, show, status_of

from .queue import setbacks


def stamp_of(review: Review) -> str:
    """Changes when the form on an open page goes out of date."""
    first = first_approval(review)
    return f"{review.status}.{review.checkpoint_id}.{first.pk if first else ''}"


def team_of(request: Request, review: Review) -> dict[str, Any]:
    actor, waiting = request.actor, review.status in Review.WAITING
    return {
        "review": review,
        "thread": review.thread,
        "waiting": waiting,
        "in_queue": review.status in Review.IN_QUEUE,
        "works": review.status in Review.IN_QUEUE and may_decide(actor, review),
        "dismissible": backlog.may_be_dismissed(review),
        "own": review.held and review.holder == actor.key,
        "comments": list(review.comments.order_by("-pk")[:50])[::-1],
        "setbacks": [run for run in setbacks(actor) if run.review_id != review.pk],
        "seen": stamp_of(review),
    }


@page(methods="GET POST")
def team(request: Request, key: int) -> HttpResponse:
    review, problem, status = reviews_for(request.actor).get(pk=key), "", 200
    if request.method == "POST":
        try:
            _change(request, review)
        except (Conflict, Invalid) as error:
            if not is_fragment(request):
                raise
            problem, status = str(error), status_of(error)
        if not is_fragment(request):
            return redirect(review)
    context = team_of(request, reviews_for(request.actor).get(pk=key))
    seen = request.GET.get("seen", context["seen"])
    context |= {"stale": seen != context["seen"], "seen": seen, "problem": problem}
    response = show(request, "reviews/_team", status, **context)
    if request.POST.get("do") == "comment" and not problem:
        response["HX-Trigger"] = "commented"
    return response


def _change(request: Request, review: Review) -> None:
    actor, form = request.actor, request.POST
    match form.get("do"):
        case "claim" if request.GET.get("seen", stamp_of(review)) != stamp_of(review):
            pass  # a claim that typing set off may arrive after the approval that ended it
        case "claim" | "take-over" as how:
            claims.claim(actor=actor, review=review, take_over=how == "take-over")
        case "release":  # the page offers it only to the holder, who may since have been replaced
            claims.require_free(actor, review)
            claims.release(actor=actor, review=review)
        case "assign":
            claims.assign(actor=actor, review=review, to=form.get("to", ""))
        case "comment":
            claims.comment(actor=actor, review=review, text=form.get("text", ""))
        case "dismiss":
            backlog.dismiss(actor=actor, review=review)
        case "restore":
            backlog.restore(actor=actor, review=review)
        case _:
            raise Invalid("That is not something that can be done to a review.")
