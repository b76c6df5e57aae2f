"""Answering a thread's parallel questions on one page."""

from dataclasses import dataclass, replace
from typing import Any

from django.db.models import QuerySet
from django.http import HttpResponse

from timetravel.access.permissions import Permission
from timetravel.audit.actors import Actor
from timetravel.errors import Conflict, Forbidden, Invalid
from timetravel.models import Review
from timetravel.reviews.bulk import Item, answer_together
from timetravel.reviews.checking import Proposal
from timetravel.reviews.corrections import earlier_of
from timetravel.reviews.situation import Situation
from timetravel.reviews.worklist import reviews_for, work
from timetravel.web.decision_form import answer_form_for
from timetravel.web.pages import Request, page, show, status_of

from .answers import AnswerForm
from .earlier import described, named_in
from .instructions import instructions_for
from .lists import ListView
from .question import Question

MAX_QUESTIONS = 30


@dataclass(frozen=True, slots=True)
class _Part:
    question: Question
    answer: AnswerForm
    earlier: dict[str, Any] | None
    prefix: str
    repeats: bool  # the earlier decision is to be sent as it stands


def parallel_to(actor: Actor, review: Review) -> QuerySet[Review]:
    """The thread's waiting questions, this one included."""
    return work(reviews_for(actor)).filter(thread=review.thread, kind=Review.Kind.INTERRUPT)


@page(Permission.DECIDE, methods="GET POST")
def together(request: Request, key: int) -> HttpResponse:
    review, typed = reviews_for(request.actor, Permission.DECIDE).get(pk=key), request.POST.dict()
    situations = list(map(Situation, parallel_to(request.actor, review)[:MAX_QUESTIONS]))
    context: dict[str, Any] = {
        "section": "reviews",
        "view": ListView.named_in(request.GET),
        "thread": review.thread,
    }
    error = None
    if request.method == "POST":
        try:
            results = answer_together(
                actor=request.actor,
                answers=_answers(situations, typed),
                reason=typed.get("reason", ""),
            )
        except (Invalid, Conflict, Forbidden) as problem:
            error = problem
        else:
            runs = [result.run for result in results if result.run]
            return show(request, "reviews/bulk_results", results=results, runs=runs, **context)
    parts = [_part(situation, typed) for situation in situations]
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


def _prefix(situation: Situation) -> str:
    return f"q{situation.review.pk}."


def _part(situation: Situation, typed: dict[str, str]) -> _Part:
    earlier, prefix = earlier_of(situation), _prefix(situation)
    form = answer_form_for(situation, typed, earlier, prefix)
    repeats = bool(typed.get(f"{prefix}repeat"))
    return _Part(Question(situation), form, described(situation, earlier), prefix, repeats)


def _answers(situations: list[Situation], typed: dict[str, str]) -> list[tuple[Item, Proposal]]:
    """A question that was left as it was shown stays in the queue."""
    waiting = {f"at.{situation.review.pk}" for situation in situations}
    if {name for name in typed if name.startswith("at.")} - waiting:
        raise Conflict("One of these questions was answered meanwhile. Check the others again.")
    answers = []
    for situation in situations:
        review, prefix = situation.review, _prefix(situation)
        shown = named_in(typed, review, prefix)
        form = answer_form_for(situation, typed, shown, prefix)
        if form.touched or typed.get(f"{prefix}repeat"):
            proposal = replace(shown.proposal if shown else Proposal(), answer=form.answer())
            answers.append((Item(review, typed.get(f"at.{review.pk}", ""), shown), proposal))
    return answers
