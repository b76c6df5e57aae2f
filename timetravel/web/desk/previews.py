"""What a review's edits would do, rehearsed as they are typed."""

import time
from dataclasses import replace

from django.http import HttpResponse

from timetravel.access.permissions import Permission
from timetravel.errors import TimetravelError
from timetravel.models import Run
from timetravel.reviews.approvals import first_approval
from timetravel.reviews.checking import NO_ANSWER, Proposal
from timetravel.reviews.deciding import request_preview
from timetravel.reviews.policies import edits_take_two
from timetravel.reviews.situation import Situation
from timetravel.reviews.worklist import reviews_for
from timetravel.web.decision_form import DecisionForm
from timetravel.web.pages import Request, page, show

from .earlier import effect_of, named_in

# A rehearsal usually takes less than this, which saves the page a round of polling.
_PREVIEW_WAIT = 1.0


@page(Permission.PREVIEW, methods="POST")
def preview(request: Request, key: int) -> HttpResponse:
    review = reviews_for(request.actor, Permission.PREVIEW).get(pk=key)
    try:
        typed = request.POST.dict()
        proposal = DecisionForm(Situation(review), typed, named_in(typed, review)).draft()
        run = request_preview(actor=request.actor, review=review, proposal=proposal)
    except TimetravelError as error:
        return show(request, "reviews/_preview", thread=review.thread, problem=str(error))
    deadline = time.monotonic() + _PREVIEW_WAIT
    while run.active and time.monotonic() < deadline:
        time.sleep(0.04)
        run.refresh_from_db()
    return _show_preview(request, run)


@page(Permission.PREVIEW)
def preview_result(request: Request, key: int) -> HttpResponse:
    return _show_preview(request, Run.objects.get(pk=key, kind=Run.Kind.PREVIEW))


def _show_preview(request: Request, run: Run) -> HttpResponse:
    review = reviews_for(request.actor, Permission.PREVIEW).get(pk=run.review_id or 0)
    rehearsal = run.result.get("rehearsal")
    if run.active or not rehearsal:
        return show(request, "reviews/_preview", thread=review.thread, run=run, problem=run.error)
    edited = {name: rehearsal["edited"][name] for name in run.request["edits"]}
    situation = Situation(review)
    effect = effect_of(situation, edited, run.request["argument_edits"])
    draft = Proposal(**run.request)
    if draft.answer is None:
        draft = replace(draft, answer=NO_ANSWER)
    return show(
        request,
        "reviews/_preview",
        thread=review.thread,
        run=run,
        rehearsal=rehearsal,
        # Once there is a first approval, the next one may well run it.
        takes_two=not first_approval(review) and edits_take_two(request.actor, situation, draft),
        **effect,
    )
