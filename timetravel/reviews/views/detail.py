"""The page on which a review is decided, with its preview and the part that colleagues change."""

import time
from dataclasses import replace
from typing import Any

from django.contrib import messages
from django.http import HttpResponse
from django.shortcuts import redirect
from django.urls import reverse

from timetravel.accounts import permissions
from timetravel.accounts.masking import masks_for
from timetravel.accounts.permissions import Permission, may, require
from timetravel.accounts.tokens import person_behind
from timetravel.errors import Conflict, Invalid, TimetravelError
from timetravel.formats.chat import spelled_out
from timetravel.formats.history import chats_in
from timetravel.markup import render
from timetravel.models import Approval, Decision, Review, Run
from timetravel.pages import Request, is_fragment, page, show, status_of, step_url
from timetravel.reviews import bulk, claims
from timetravel.reviews.actions import decide, request_preview
from timetravel.reviews.context import ReviewContext
from timetravel.reviews.filters import ReviewList
from timetravel.reviews.forms import SubmissionForm, TeamForm
from timetravel.reviews.forms.answers import QuestionDisplay
from timetravel.reviews.forms.decision import DecisionForm, described, effect_of, named_in
from timetravel.reviews.history import CHANGED, Earlier, earlier_of, first_approval
from timetravel.reviews.policies import edits_take_two, may_take_two, takes_two_as_asked
from timetravel.reviews.queries import parallel_to, reviews_for, setbacks
from timetravel.reviews.validation import NO_ANSWER, Proposal, context_warning

# A rehearsal usually takes less than this, which saves the page a round of polling.
_PREVIEW_WAIT = 1.0


@page(methods="GET POST")
def review_page(request: Request, key: int) -> HttpResponse:
    review = reviews_for(request.actor).get(pk=key)
    if request.method != "POST" and review.status == Review.Status.STUCK:
        page_url = reverse("timetravel:recover", args=[review.thread_id])
        return redirect(page_url + ReviewList.named_in(request.GET).query)
    if request.method != "POST":
        return _show_review(request, review, None)
    typed: dict[str, Any] = request.POST.dict()
    sent = SubmissionForm(typed).require_valid()
    if sent["action"] in ("", "preview"):
        return _show_review(request, review, typed)
    require(request.actor, Permission.DECIDE, review.thread.source)
    try:
        shown = named_in(typed, review)
        form = DecisionForm(ReviewContext(review), typed, shown)
        run = decide(
            actor=request.actor,
            review=review,
            proposal=_proposal(form, sent["action"], shown),
            reason=sent["reason"],
            checkpoint_id=sent["checkpoint_id"],
            confirm_repeat=sent["confirm_repeat"],
            via="page",
            shown=shown,
        )
    except TimetravelError as error:
        return _show_review(request, reviews_for(request.actor).get(pk=key), typed, error)
    if run:  # kept with the run, so that a refusal loses nothing and an erasure takes it too
        typed.pop("csrfmiddlewaretoken", None)
        Decision.objects.filter(run=run).update(draft=typed)
    return _move_on(request, review, run, to_next=bool(sent["then"]))


def _proposal(form: DecisionForm, action: str, shown: Earlier | None) -> Proposal:
    if action != "second":
        return form.proposal(action)
    if shown is None or shown.kind != "approval":
        raise Conflict(CHANGED)
    if form.touched:
        raise Invalid(
            "You changed the form, and a second approval sends only what was approved first. "
            "Discard your draft, or send it as a new first approval."
        )
    return shown.proposal


def _move_on(request: Request, review: Review, run: Run | None, *, to_next: bool) -> HttpResponse:
    view, name = ReviewList.named_in(request.GET), review.thread.thread_id[:60]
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
    message, field = str(error or ""), error.field if isinstance(error, Invalid) else ""
    context, view = ReviewContext(review), ReviewList.named_in(request.GET)
    earlier = earlier_of(context, actor)
    last = runs[0] if runs and typed is None and waiting else None
    if last and last.decision and last.status != Run.Status.SUCCEEDED:
        typed = last.decision.draft if last.decision.actor == actor.key else None
        if typed and earlier:  # the form starts from that, and the draft may be of another
            typed = {"reason": typed.get("reason", "")}
        if last.status == Run.Status.REFUSED and last.error != context_warning(context):
            message, field = last.error, last.result.get("field", "")
    form, submit = DecisionForm(context, typed, earlier), SubmissionForm(typed or {}, field)
    first = earlier.record if earlier and isinstance(earlier.record, Approval) else None
    previewed = bool(
        form.editable
        and may(actor, Permission.PREVIEW, review.thread.source)
        and not context.cannot_preview
    )
    return show(
        request,
        "reviews/review",
        status_of(error) if error else 200,
        **team_of(request, review),
        view=view,
        context=context,
        question=QuestionDisplay(context),
        blocked=_blocked(request, context),
        match=context.match,
        graphs=context.catalog.usable,
        conversation=_latest_messages(context),
        next_nodes=context.history.next_nodes(review.key),
        step_url=review.thread.get_absolute_url() + step_url(review.key),
        instructions=review.policy.instructions and render(review.policy.instructions),
        default_at=None if review.default_tried else review.after(review.policy.default_after),
        needs_reason=any(queue.require_reason for queue in review.policies.values()),
        takes_two=waiting and takes_two_as_asked(context),
        may_take_two=waiting and may_take_two(context, previewed=previewed),
        earlier=described(context, earlier),
        first=first and {"own": first.person == person_behind(actor)},
        parallel=parallel_to(actor, review).count() if waiting and form.asks else 0,
        following=view.after(actor, review),
        preceding=view.after(actor, review, back=True),
        form=form,
        submit=submit,
        unsent=form.as_typed(submit.require_valid()["reason"]) if error else None,
        error=message,
        error_field=field,
        runs=runs,
        saved_from=_saved_from(request, review, runs, first),
    )


def _saved_from(request: Request, review: Review, runs: list[Run], first: Approval | None) -> str:
    """The checkpoint at which this person last only saved edits, if nothing has happened since.

    The answer and the reason that they had typed there are still theirs to send.
    """
    last = first or (runs[0].decision if runs else None)
    if last is None or (last.actor, last.action) != (request.actor.key, Decision.Action.SAVE):
        return ""
    if first or review.checkpoint_id == last.checkpoint_id:
        return last.checkpoint_id
    saved = review.thread.checkpoint_set.filter(
        **review.key._asdict(), parent_id=last.checkpoint_id
    )
    return last.checkpoint_id if runs[0].status == Run.Status.SUCCEEDED and saved.exists() else ""


def _blocked(request: Request, context: ReviewContext) -> str:
    """Why this person cannot decide the review, or an empty string."""
    if not may(request.actor, Permission.DECIDE, context.thread.source):
        return permissions.why_not(Permission.DECIDE)
    return permissions.why_not_theirs(request.actor, context.review) or context.cannot_run


def _latest_messages(context: ReviewContext) -> Any:
    """The end of the conversation, masked."""
    review, history = context.review, context.history
    chats = chats_in(history, review.key, context.state)
    if not chats and review.ns and (head := review.thread.head) and review.status in Review.WAITING:
        chats = chats_in(history, head, history.state(head))
    for chat in chats.values():
        return masks_for(context.thread.source).value(spelled_out(chat.items[-4:]), chat.path)
    return None


@page(Permission.PREVIEW, methods="POST", once=False)
def preview(request: Request, key: int) -> HttpResponse:
    """Rehearse the edits as they are typed."""
    review = reviews_for(request.actor, Permission.PREVIEW).get(pk=key)
    try:
        typed = request.POST.dict()
        proposal = DecisionForm(ReviewContext(review), typed, named_in(typed, review)).draft()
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
    context = ReviewContext(review)
    effect = effect_of(context, edited, run.request["argument_edits"])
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
        takes_two=not first_approval(review) and edits_take_two(request.actor, context, draft),
        **effect,
    )


@page(methods="GET POST")
def team(request: Request, key: int) -> HttpResponse:
    """The part of a review's page that colleagues change: its claim, and their comments."""
    review, problem, status = reviews_for(request.actor).get(pk=key), "", 200
    sent = TeamForm(review, request.POST).require_valid()
    if request.method == "POST":
        try:
            _change(request, review, sent)
        except (Conflict, Invalid) as error:
            if not is_fragment(request):
                raise
            problem, status = str(error), status_of(error)
        if not is_fragment(request):
            return redirect(review)
    shown = team_of(request, reviews_for(request.actor).get(pk=key))
    seen = request.GET.get("seen", shown["seen"])
    shown |= {"stale": seen != shown["seen"], "seen": seen, "problem": problem}
    response = show(request, "reviews/_team", status, **shown)
    if sent["do"] == "comment" and not problem:
        response["HX-Trigger"] = "commented"
    return response


def _change(request: Request, review: Review, sent: dict[str, Any]) -> None:
    actor = request.actor
    match sent["do"]:
        case "claim" if request.GET.get("seen", _stamp(review)) != _stamp(review):
            pass  # a claim that typing set off may arrive after the approval that ended it
        case "claim" | "take-over" as how:
            claims.claim_review(actor=actor, review=review, take_over=how == "take-over")
        case "release":  # the page offers it only to the claimant, who may since have been replaced
            claims.require_free(actor, review)
            claims.release(actor=actor, review=review)
        case "assign":
            claims.assign(actor=actor, review=review, to=sent["to"])
        case "comment":
            claims.comment(actor=actor, review=review, text=sent["text"])
        case "dismiss":
            bulk.dismiss(actor=actor, review=review)
        case "restore":
            bulk.restore(actor=actor, review=review)
        case _:
            raise Invalid("That is not something that can be done to a review.")


def team_of(request: Request, review: Review) -> dict[str, Any]:
    """What `reviews/_team.html` and `_team_form.html` show."""
    actor, waiting = request.actor, review.status in Review.WAITING
    return {
        "review": review,
        "thread": review.thread,
        "waiting": waiting,
        "in_queue": review.status in Review.IN_QUEUE,
        "works": review.status in Review.IN_QUEUE and permissions.may_decide(actor, review),
        "dismissible": bulk.may_be_dismissed(review),
        "own": review.claimed and review.holder == actor.key,
        "comments": list(review.comments.order_by("-pk")[:50])[::-1],
        "setbacks": [run for run in setbacks(actor) if run.review_id != review.pk],
        "seen": _stamp(review),
        "team_form": TeamForm(review),
    }


def _stamp(review: Review) -> str:
    """A text that changes when the form on an open page goes out of date."""
    first = first_approval(review)
    return f"{review.status}.{review.checkpoint_id}.{first.pk if first else ''}"
