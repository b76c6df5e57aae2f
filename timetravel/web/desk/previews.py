"""What a review's edits would do, rehearsed as they are typed."""

import time
from dataclasses import replace
from typing import Any

from django.http import HttpResponse

from timetravel.access.permissions import Permission
from timetravel.errors import TimetravelError
from timetravel.formats.diffing import diff_fields
from timetravel.formats.messages import as_message
from timetravel.formats.values import Typed, plain, same
from timetravel.models import Run
from timetravel.reviews.deciding import request_preview
from timetravel.reviews.situation import Situation
from timetravel.reviews.worklist import reviews_for
from timetravel.web.decision_form import DecisionForm
from timetravel.web.pages import Request, page, show

# A rehearsal usually takes less than this, which saves the page a round of polling.
_PREVIEW_WAIT = 1.0


@page(Permission.PREVIEW, methods="POST")
def preview(request: Request, key: int) -> HttpResponse:
    review = reviews_for(request.actor, Permission.PREVIEW).get(pk=key)
    try:
        proposal = DecisionForm(Situation(review), request.POST.dict()).draft()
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
    effect = effect_of(Situation(review), edited, run.request["argument_edits"])
    return show(
        request, "reviews/_preview", thread=review.thread, run=run, rehearsal=rehearsal, **effect
    )


def effect_of(situation: Situation, edits: dict[str, Any], sent: dict[str, Any]) -> dict[str, Any]:
    before, argument = situation.state.values, {n: f.value for n, f in situation.argument.items()}
    after = before | typed_like(before, edits)
    return {
        "changes": diff_fields(before, after),
        "argument_changes": diff_fields(argument, argument | typed_like(argument, sent)),
        "after": after,
    }


def typed_like(old: Any, new: Any) -> Any:
    """Plain data with the type labels of the value that it replaces, as the executor keeps them."""
    if same(plain(old), new):
        return old
    if isinstance(old, Typed) and type(plain(old)) is type(new):
        return replace(old, value=typed_like(old.value, new))
    if isinstance(old, dict) and isinstance(new, dict):
        return {name: typed_like(old.get(name), item) for name, item in new.items()}
    if isinstance(old, list) and isinstance(new, list):
        # Items move when one is removed, so each looks first for its own ID.
        by_id = {found.id: item for item in old if (found := as_message(item)) and found.id}
        ids = [found and found.id for found in map(as_message, new)]
        twins = [
            by_id.get(key or "", old[at] if at < len(old) else None) for at, key in enumerate(ids)
        ]
        return list(map(typed_like, twins, new))
    return new
