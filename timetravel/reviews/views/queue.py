"""The queue page, its backlog, and the pages that decide several reviews at once."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from django.contrib import messages
from django.db.models import Count, Prefetch, QuerySet, prefetch_related_objects
from django.http import HttpResponse
from django.shortcuts import redirect

from timetravel import conf
from timetravel.accounts.permissions import Permission, may_decide, visible, why_not_theirs
from timetravel.accounts.tokens import actor_now
from timetravel.archive.graph_match import Catalog
from timetravel.errors import Conflict, Forbidden, Invalid
from timetravel.markup import render
from timetravel.models import Approval, Decision, Graph, Review, Run
from timetravel.pages import Request, page, paged, show, status_of
from timetravel.reviews import bulk, queries
from timetravel.reviews.context import NO_GRAPHS, ReviewContext
from timetravel.reviews.filters import TITLES, ReviewList, list_counts
from timetravel.reviews.forms import BacklogForm, BulkForm, ReasonForm, RunsForm
from timetravel.reviews.forms.answers import AnswerForm, QuestionDisplay
from timetravel.reviews.forms.decision import answer_form_for, described, named_in
from timetravel.reviews.forms.widgets import Data
from timetravel.reviews.history import earlier_of
from timetravel.reviews.policies import proposal_for, takes_two_as_asked
from timetravel.reviews.validation import NO_ANSWER, Proposal, context_warning
from timetravel.reviews.warnings import cautions_of

MAX_QUESTIONS = 30


@page()
def queue(request: Request) -> HttpResponse:
    actor, view = request.actor, ReviewList.named_in(request.GET)
    counts = list_counts(actor)
    reviews = paged(request, view.reviews(actor).values_list("pk", flat=True))
    keys = list(reviews)  # sorting the keys alone is cheaper, in a long queue
    listed = Review.objects.oldest_first().filter(pk__in=keys)
    shown = list(listed if view.name == "decided" else listed.defer("payload"))
    shown.sort(key=lambda review: keys.index(review.pk))
    approvers = _approvers(shown)
    commented = Review.objects.filter(pk__in=keys).annotate(count=Count("comments"))
    comments = dict(commented.values_list("pk", "count"))
    if view.name == "decided":
        prefetch_related_objects(shown, Prefetch("runs", _deciding_runs(), to_attr="decided_by"))
    usable = Catalog().usable
    queues = queries.queue_counts(actor) if conf.current().queues or view.queue else []
    current = next((found for found in queues if found.name == view.queue), None)
    policy = conf.current().queues.get(view.queue)
    runs = Run.objects.filter(live=True, status__in=Run.LOCKING).select_related("thread")
    locking = visible(actor, runs, "thread__source").order_by("pk")
    unknown = locking.filter(status=Run.Status.UNKNOWN)
    hands_over = all(review.thread.source.hand_over for review in shown) and keys
    return show(
        request,
        "reviews/queue",
        waiting_count=counts["waiting"],
        view=view,
        title=current.title if current else TITLES[view.name],
        instructions=policy and policy.instructions and render(policy.instructions),
        lists=[(ReviewList(name), title, counts.get(name)) for name, title in TITLES.items()],
        queues=queues if len(queues) > 1 else [],
        reviews=reviews,
        rows=[(r, approvers.get(r.pk), comments.get(r.pk)) for r in shown],
        unknown_count=unknown.count(),
        oldest_unknown=unknown.first(),
        overdue_runs=[run for run in locking[:200] if run.overdue][:20],
        setbacks=queries.setbacks(actor),
        no_graphs="" if usable or hands_over else NO_GRAPHS,
        broken=[graph for graph in usable if graph.state == Graph.State.BROKEN],
    )


def _approvers(reviews: list[Review]) -> dict[int, str]:
    """Who gave each first approval that still counts, as `first_approval` tells for one review."""
    places, today, names = {(r.pk, r.checkpoint_id): r for r in reviews}, cache(actor_now), {}
    for approval in Approval.objects.pending().filter(review__in=reviews):
        review = places.get((approval.review_id, approval.checkpoint_id))
        if review and (approver := today(approval.actor)) and may_decide(approver, review):
            names[review.pk] = approval.actor_name
    return names


def _deciding_runs() -> QuerySet[Run]:
    """The runs that carry out decisions, the latest first."""
    runs = Run.objects.filter(live=True, decision__isnull=False).select_related("decision")
    decided = "action", "actor_name", "answer", "edits", "argument_edits"
    shown = "review", "status", "created_at", *(f"decision__{name}" for name in decided)
    return runs.only(*shown).order_by("-pk")


@page()
def count(request: Request) -> HttpResponse:
    return HttpResponse(str(queries.waiting_count(request.actor) or ""))


@page(Permission.DECIDE, methods="POST")
def dismiss_backlog(request: Request) -> HttpResponse:
    sent = BacklogForm(request.POST).require_valid()
    reviews = ReviewList("backlog", sent["queue"]).reviews(request.actor)
    done = bulk.dismiss_all(actor=request.actor, reviews=reviews, reason=sent["reason"])
    plural = "review was" if done == 1 else "reviews were"
    messages.success(request, f"{done:,} {plural} dismissed. Their threads are still paused.")
    return redirect("timetravel:reviews")


# Several reviews at once


@page(Permission.DECIDE, methods="POST")
def bulk_page(request: Request) -> HttpResponse:
    """Say what would be sent for each review and, once that is confirmed, send it."""
    actor, form = request.actor, BulkForm(request.POST)
    sent = form.require_valid()
    reviews = list(queries.reviews_for(actor, Permission.DECIDE).filter(pk__in=sent["review"]))
    choice = sent["verdict"]
    bulk.require_alike(reviews)
    if sent["confirmed"]:
        items = [bulk.BulkItem(review, form.checkpoint_of(review)) for review in reviews]
        with form.showing_refusals():
            results = bulk.decide_alike(
                actor=actor, items=items, choice=choice, reason=sent["reason"]
            )
            return _show_results(request, results)
    lines = [_line(request, review, choice) for review in reviews]
    shown = {"lines": lines, "instructions": _instructions(reviews), "choice": choice}
    return _show(request, "bulk", form.status, form=form, **shown)


@page(Permission.DECIDE, methods="GET POST")
def together(request: Request, key: int) -> HttpResponse:
    """Answer a thread's parallel questions on one page."""
    actor, typed, error = request.actor, request.POST.dict(), None
    review, form = queries.reviews_for(actor, Permission.DECIDE).get(pk=key), ReasonForm(typed)
    reviews = list(queries.parallel_to(actor, review)[:MAX_QUESTIONS])
    contexts = list(map(ReviewContext, reviews))
    if request.method == "POST":
        try:
            answers, reason = _answers(contexts, typed), form.require_valid()["reason"]
            results = bulk.answer_together(actor=actor, answers=answers, reason=reason)
        except (Invalid, Conflict, Forbidden) as problem:
            error = problem
        else:
            return _show_results(request, results, thread=review.thread)
    return _show(
        request,
        "together",
        status_of(error) if error else 200,
        thread=review.thread,
        review=review,
        parts=[_part(context, typed) for context in contexts],
        instructions=_instructions(reviews),
        needs_reason=any(queue.require_reason for r in reviews for queue in r.policies.values()),
        form=form,
        error=str(error or ""),
        error_field=getattr(error, "field", ""),
    )


@page()
def statuses(request: Request) -> HttpResponse:
    """How the runs of a bulk decision are getting on."""
    reviews = queries.reviews_for(request.actor).values("pk")
    keys = RunsForm(request.GET).require_valid()["run"]
    runs = Run.objects.filter(pk__in=keys, review__in=reviews)
    return show(request, "reviews/_statuses", runs=list(runs.order_by("pk")))


def _show(request: Request, name: str, status: int, **context: Any) -> HttpResponse:
    view = ReviewList.named_in(request.GET)
    return show(request, f"reviews/{name}", status, view=view, **context)


def _show_results(
    request: Request, results: list[bulk.BulkItemResult], **more: Any
) -> HttpResponse:
    runs = [result.run for result in results if result.run]
    return _show(request, "bulk_results", 200, results=results, runs=runs, **more)


def _instructions(reviews: Iterable[Review]) -> list[tuple[str, str]]:
    """Each queue's title and its instructions as HTML. A receipt says that they were shown."""
    found = dict.fromkeys((review.queue_title, review.policy.instructions) for review in reviews)
    return [(title, render(text)) for title, text in found if text]


@dataclass(frozen=True, slots=True)
class _Line:
    """One review of a bulk decision."""

    context: ReviewContext
    question: QuestionDisplay
    answer: list[Any]  # empty at a breakpoint
    notes: list[str]
    earlier: dict[str, Any] | None


def _line(request: Request, review: Review, choice: str) -> _Line:
    context = ReviewContext(review)
    proposal = proposal_for(context, choice)
    notes = [why_not_theirs(request.actor, review), context.cannot_run, *cautions_of(context)]
    if proposal.action == Decision.Action.RESUME:
        notes.append(context_warning(context))
    if review.claimed and review.holder != request.actor.key:
        notes.append(f"{review.holder_name} holds this, so it will be left out.")
    if choice == "approve" and takes_two_as_asked(context):
        notes.append("This takes two approvals.")
    if choice == "approve" and (why := bulk.why_not_in_bulk(context)):
        notes.append(f"{why} It will be left out.")
    answers = [] if proposal.answer is NO_ANSWER else [proposal.answer]
    earlier = described(context, earlier_of(context))
    return _Line(context, QuestionDisplay(context), answers, list(filter(None, notes)), earlier)


@dataclass(frozen=True, slots=True)
class _Part:
    """One of a thread's parallel questions."""

    question: QuestionDisplay
    answer: AnswerForm
    earlier: dict[str, Any] | None
    prefix: str
    repeats: bool  # the earlier decision is to be sent as it stands


def _prefix(context: ReviewContext) -> str:
    return f"q{context.review.pk}."


def _part(context: ReviewContext, typed: Data) -> _Part:
    earlier, prefix = earlier_of(context), _prefix(context)
    form = answer_form_for(context, typed, earlier, prefix)
    repeats = bool(typed.get(f"{prefix}repeat"))
    return _Part(QuestionDisplay(context), form, described(context, earlier), prefix, repeats)


def _answers(contexts: list[ReviewContext], typed: Data) -> list[tuple[bulk.BulkItem, Proposal]]:
    """The answers that were given. A question that was left as it was shown stays in the queue."""
    waiting = {f"at.{context.review.pk}" for context in contexts}
    if {name for name in typed if name.startswith("at.")} - waiting:
        raise Conflict("One of these questions was answered meanwhile. Check the others again.")
    answers = []
    for context in contexts:
        review, prefix = context.review, _prefix(context)
        shown = named_in(typed, review, prefix)
        form = answer_form_for(context, typed, shown, prefix)
        if form.touched or typed.get(f"{prefix}repeat"):
            proposal = replace(shown.proposal if shown else Proposal(), answer=form.answer())
            answers.append(
                (bulk.BulkItem(review, typed.get(f"at.{review.pk}", ""), shown), proposal)
            )
    return answers
