"""Answering a thread's parallel questions on one page."""

from dataclasses import dataclass
from typing import Any

from django.db.models import QuerySet
from django.http import HttpResponse

from timetravel.access.permissions import Permission
from timetravel.audit.actors import Actor
from timetravel.errors import Conflict, Forbidden, Invalid
from timetravel.models import Review
from timetravel.reviews.bulk import Item, answer_together
from timetravel.reviews.checking import Proposal
from timetravel.reviews.situation import Situation
from timetravel.reviews.worklist import reviews_for, work
from timetravel.web.decision_form import answer_form_for
from timetravel.web.pages import Request, page, show, status_of

from .answers import AnswerForm
from .instructions import instructions_for
from .lists import ListView
from .question import Question

MAX_QUESTIONS = 30


@dataclass(frozen=True, slots=True)
class _Part:
    question: Question
    answer: AnswerForm


def parallel_to(actor: Actor, review: Review) -> QuerySet[Review]:
    """The thread's waiting questions, this one included."""
    return work(reviews_for(actor)).filter(thread=review.thread, kind=Review.Kind.INTERRUPT)


@page(Permission.DECIDE, methods="GET POST")
def together(request: Request, key: int) -> HttpResponse:
    review, typed = reviews_for(request.actor, Permission.DECIDE).get(pk=key), request.POST.dict()
    situations = map(Situation, parallel_to(request.actor, review)[:MAX_QUESTIONS])
    parts = [_Part(Question(s), answer_form_for(s, typed, f"q{s.review.pk}.")) for s in situations]
    context: dict[str, Any] = {
        "section": "reviews",
        "view": ListView.named_in(request.GET),
        "thread": review.thread,
    }
    error = None
    if request.method == "POST":
        try:
            results = answer_together(
                actor=request.actor, answers=_answers(parts, typed), reason=typed.get("reason", "")
            )
        except (Invalid, Conflict, Forbidden) as problem:
            error = problem
        else:
            runs = [result.run for result in results if result.run]
            return show(request, "reviews/bulk_results", results=results, runs=runs, **context)
    reviews = [part.question.review for part in parts]
    return show(
        request,
        "reviews/together",
        status_of(error) if error else 200,
        review=review,
        parts=parts,
        instructions=instructions_for(reviews),
        needs_reason=any(queue.require_reason for r in reviews for queue in r.policies.values()),
        reason=typed.get("reason", ""),
        error=str(error or ""),
        error_field=getattr(error, "field", ""),
        **context,
    )


def _answers(parts: list[_Part], typed: dict[str, str]) -> list[tuple[Item, Proposal]]:
    """A question that was left blank stays in the queue."""
    waiting = {f"at.{part.question.review.pk}" for part in parts}
    if {name for name in typed if name.startswith("at.")} - waiting:
        raise Conflict("One of these questions was answered meanwhile. Check the others again.")
    return [
        (Item(review, typed.get(f"at.{review.pk}", "")), Proposal(answer=part.answer.answer()))
        for part in parts
        for review in [part.question.review]
        if part.answer.touched
    ]
