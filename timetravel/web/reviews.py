"""The review queue, and the page on which a review is decided."""

import secrets
import time
from dataclasses import replace
from typing import Any

from django.http import HttpResponse
from django.shortcuts import redirect

from timetravel.access.permissions import Permission, may, why_not
from timetravel.archive.catalog import Catalog
from timetravel.archive.queries import queued_reviews
from timetravel.errors import Forbidden, TimetravelError
from timetravel.formats.answers import prompt_of
from timetravel.formats.diffing import diff_fields
from timetravel.formats.messages import as_message, is_conversation
from timetravel.formats.values import Typed, plain, same
from timetravel.models import Decision, Graph, Review, Run
from timetravel.reviews.deciding import all_reviews, decide, request_preview
from timetravel.reviews.situation import NO_GRAPHS, Situation

from .addresses import step_url
from .decision_form import DecisionForm
from .pages import Request, page, paged, show, status_of

_DRAFT = "timetravel_draft"
# A rehearsal usually takes less than this, which saves the page a round of polling.
_PREVIEW_WAIT = 1.0
_VIEWS = ("waiting", "decided", "closed")


@page()
def queue(request: Request) -> HttpResponse:
    view = request.GET.get("view", "") if request.GET.get("view") in _VIEWS else "waiting"
    reviews = queued_reviews() if view == "waiting" else all_reviews().filter(status=view).reverse()
    usable = Catalog().usable
    unknown = Run.objects.filter(status=Run.Status.UNKNOWN).select_related("thread")
    return show(
        request,
        "reviews/queue",
        section="reviews",
        view=view,
        views=_VIEWS,
        reviews=paged(request, reviews.defer("payload")),
        unknown=unknown.order_by("pk")[:20],
        no_graphs="" if usable else NO_GRAPHS,
        broken=[graph for graph in usable if graph.state == Graph.State.BROKEN],
    )


@page(methods="GET POST")
def review_page(request: Request, key: int) -> HttpResponse:
    review = all_reviews().get(pk=key)
    if request.method != "POST":
        return _show_review(request, review, None)
    typed = request.POST.dict()
    form = DecisionForm(Situation(review), typed)
    if typed.get("action", "preview") == "preview":
        return _show_review(request, review, typed)
    try:
        run = decide(
            actor=request.actor,
            review=review,
            proposal=form.proposal(str(typed["action"])),
            reason=form.reason,
            checkpoint_id=str(typed.get("checkpoint_id", "")),
            confirm_repeat=bool(typed.get("confirm_repeat")),
            # A double click sends the same form twice. A form that was changed is a new decision.
            idempotency_key=request.POST.urlencode() if typed.get("submission") else "",
        )
    except Forbidden:
        raise
    except TimetravelError as error:
        return _show_review(request, all_reviews().get(pk=key), typed, error)
    request.session[_DRAFT] = {"run": run.pk, "typed": typed}
    return redirect(run)


def _show_review(
    request: Request,
    review: Review,
    typed: dict[str, Any] | None,
    error: TimetravelError | None = None,
) -> HttpResponse:
    runs = list(review.runs.filter(live=True).select_related("decision").order_by("-pk")[:10])
    message, field = (str(error), getattr(error, "field", "")) if error else ("", "")
    draft = request.session.get(_DRAFT, {})
    if typed is None and runs and runs[0].status != Run.Status.SUCCEEDED:
        typed = draft["typed"] if draft.get("run") == runs[0].pk else None
        if runs[0].status == Run.Status.REFUSED and review.status in Review.WAITING:
            message, field = runs[0].error, runs[0].result.get("field", "")
    situation, value = Situation(review), review.interrupt.value
    states = [situation.state]
    if review.ns and review.thread.head and review.status in Review.WAITING:
        states.append(situation.history.state(review.thread.head))
    talks = [found for state in states for found in state.values.values() if is_conversation(found)]
    form = DecisionForm(situation, typed)
    allowed = may(request.actor, Permission.DECIDE)
    return show(
        request,
        "reviews/review",
        status_of(error) if error else 200,
        section="reviews",
        review=review,
        thread=review.thread,
        situation=situation,
        waiting=review.status in Review.WAITING,
        blocked=situation.cannot_run if allowed else why_not(Permission.DECIDE),
        match=situation.match,
        graphs=situation.catalog.usable,
        prompt=prompt_of(value),
        payload=_payload(value),
        conversation=talks[0][-4:] if talks else None,
        next_nodes=situation.history.next_nodes(review.key),
        step_url=review.thread.get_absolute_url() + step_url(review.key),
        form=form,
        unsent=form.as_typed() if error else None,
        submission=secrets.token_hex(16),
        error=message,
        error_field=field,
        runs=runs,
    )


def _payload(value: Any) -> Any:
    """What the question holds besides the sentence that is shown as its heading."""
    if isinstance(value, dict):
        return {key: item for key, item in value.items() if item is not prompt_of(value)} or None
    return None if isinstance(value, str) else value


@page(Permission.PREVIEW, methods="POST")
def preview(request: Request, key: int) -> HttpResponse:
    review = all_reviews().get(pk=key)
    try:
        form = DecisionForm(Situation(review), request.POST.dict())
        proposal = form.proposal(Decision.Action.RESUME)
        run = request_preview(actor=request.actor, review=review, proposal=proposal)
    except TimetravelError as error:
        return show(request, "reviews/_preview", problem=str(error))
    deadline = time.monotonic() + _PREVIEW_WAIT
    while run.active and time.monotonic() < deadline:
        time.sleep(0.04)
        run.refresh_from_db()
    return _show_preview(request, run)


@page(Permission.PREVIEW)
def preview_result(request: Request, key: int) -> HttpResponse:
    return _show_preview(request, Run.objects.get(pk=key, kind=Run.Kind.PREVIEW))


def _show_preview(request: Request, run: Run) -> HttpResponse:
    rehearsal = run.result.get("rehearsal")
    if run.active or not rehearsal:
        return show(request, "reviews/_preview", run=run, problem=run.error)
    situation = Situation(all_reviews().get(pk=run.review_id or 0))
    before, argument = situation.state.values, {n: f.value for n, f in situation.argument.items()}
    edited = {name: rehearsal["edited"][name] for name in run.request["edits"]}
    after = before | _typed_like(before, edited)
    sent = argument | _typed_like(argument, run.request["argument_edits"])
    return show(
        request,
        "reviews/_preview",
        run=run,
        rehearsal=rehearsal,
        changes=diff_fields(before, after),
        argument_changes=diff_fields(argument, sent),
        after=after,
    )


def _typed_like(old: Any, new: Any) -> Any:
    """Plain data with the type labels of the value that it replaces, as the executor keeps them."""
    if same(plain(old), new):
        return old
    if isinstance(old, Typed) and type(plain(old)) is type(new):
        return replace(old, value=_typed_like(old.value, new))
    if isinstance(old, dict) and isinstance(new, dict):
        return {name: _typed_like(old.get(name), item) for name, item in new.items()}
    if isinstance(old, list) and isinstance(new, list):
        # Items move when one is removed, so each looks first for its own ID.
        by_id = {found.id: item for item in old if (found := as_message(item)) and found.id}
        ids = [found and found.id for found in map(as_message, new)]
        twins = [
            by_id.get(key or "", old[at] if at < len(old) else None) for at, key in enumerate(ids)
        ]
        return list(map(_typed_like, twins, new))
    return new
