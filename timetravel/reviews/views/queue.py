"""The queue page, and dismissing its backlog."""

import datetime as dt
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from typing import Any
from urllib.parse import urlencode

from django.contrib import messages
from django.db.models import Count, Prefetch, Q, QuerySet, prefetch_related_objects
from django.http import HttpResponse, QueryDict
from django.shortcuts import redirect
from django.utils import timezone

from timetravel import conf
from timetravel.accounts.permissions import Permission, may_decide, visible, why_not_theirs
from timetravel.accounts.tokens import actor_now
from timetravel.archive.graph_match import Catalog
from timetravel.audit.events import Actor
from timetravel.errors import Invalid
from timetravel.markup import render
from timetravel.models import Decision, Graph, Review, Run
from timetravel.pages import Request, page, paged, show
from timetravel.reviews import queries
from timetravel.reviews.attempts import earlier_of
from timetravel.reviews.bulk import (
    MAX_ITEMS,
    BulkItem,
    decide_alike,
    dismiss_all,
    require_alike,
    why_not_in_bulk,
)
from timetravel.reviews.context import NO_GRAPHS, ReviewContext
from timetravel.reviews.forms.decision import described
from timetravel.reviews.policies import proposal_for, takes_two_as_asked
from timetravel.reviews.queries import reviews_for
from timetravel.reviews.validation import NO_ANSWER, context_warning
from timetravel.reviews.warnings import cautions_of

# MERGED: The lists that the queue page offers, as named in its address.

TITLES = {
    "waiting": "Waiting",
    "mine": "Assigned to me",
    "attention": "Needs attention",
    "overdue": "Overdue",
    "backlog": "Backlog",
    "decided": "Decided",
    "closed": "Closed",
    "dismissed": "Dismissed",
    "end-user": "For end users",
}
_ENDED = {"decided": Review.Status.DECIDED, "closed": Review.Status.CLOSED}
_WORK = ("waiting", "mine", "attention", "overdue", "backlog")


@dataclass(frozen=True, slots=True)
class ListView:
    name: str = "waiting"
    queue: str = ""

    @classmethod
    def named_in(cls, query: QueryDict) -> "ListView":
        name = query.get("view", "")
        queue = query.get("queue", "")
        return cls(name if name in TITLES else "waiting", queue if queue.isprintable() else "")

    @property
    def is_work(self) -> bool:
        return self.name in _WORK

    @property
    def query(self) -> str:
        """Carried from review to review, so that "next" stays within this list."""
        parts = {"view": self.name if self.name != "waiting" else "", "queue": self.queue}
        return f"?{text}" if (text := urlencode({k: v for k, v in parts.items() if v})) else ""

    def _test(self, actor: Actor) -> Q:
        """Which of the pending reviews it holds."""
        work = queries.FOR_REVIEWERS & (Q() if self.queue else queries.in_own_queues(actor))
        return {
            "waiting": work,
            "mine": queries.FOR_REVIEWERS & queries.claimed_by(actor),
            "attention": work & Q(status__in=Review.TROUBLED),
            "overdue": work & queries.overdue(),
            "backlog": work & Q(backlog=True, status__in=Review.WAITING),
            "dismissed": Q(dismissed=True),
            "end-user": Q(for_end_user=True),
        }[self.name]

    @classmethod
    def counts(cls, actor: Actor) -> dict[str, int]:
        """Of each list of pending reviews, in one pass over them."""
        names = [name for name in TITLES if name not in _ENDED]
        counted = {
            f"list{at}": Count("pk", filter=cls(name)._test(actor)) for at, name in enumerate(names)
        }
        found = queries.pending_for(actor).aggregate(**counted)
        return dict(zip(names, map(found.__getitem__, counted), strict=True))

    def reviews(self, actor: Actor) -> QuerySet[Review]:
        if self.name in _ENDED:
            found = queries.reviews_for(actor).filter(status=_ENDED[self.name]).reverse()
        else:
            found = queries.pending_for(actor).filter(self._test(actor))
        queue = "" if self.queue == queries.GENERAL else self.queue
        return found.filter(queue=queue) if self.queue else found

    def after(self, actor: Actor, review: Review, *, back: bool = False) -> Review | None:
        """The next review on which the actor can work."""
        view = self if self.is_work else ListView()
        return queries.neighbour(queries.free_for(actor, view.reviews(actor)), review, back=back)


_RECENT = dt.timedelta(minutes=30)


@page()
def queue(request: Request) -> HttpResponse:
    actor, view = request.actor, ListView.named_in(request.GET)
    counts = ListView.counts(actor)
    reviews = paged(request, view.reviews(actor).values_list("pk", flat=True))
    keys = list(reviews)  # sorting the keys alone is cheaper, in a long queue
    shown = list(queries.all_reviews().filter(pk__in=keys).defer("payload"))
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
    holding = visible(actor, runs, "thread__source").order_by("pk")
    unknown = holding.filter(status=Run.Status.UNKNOWN)
    hands_over = all(review.thread.source.hand_over for review in shown) and keys
    return show(
        request,
        "reviews/queue",
        section="reviews",
        waiting_count=counts["waiting"],
        view=view,
        title=current.title if current else TITLES[view.name],
        instructions=policy and policy.instructions and render(policy.instructions),
        lists=[(ListView(name), title, counts.get(name)) for name, title in TITLES.items()],
        queues=queues if len(queues) > 1 else [],
        reviews=reviews,
        rows=[(r, approvers.get(r.pk), comments.get(r.pk)) for r in shown],
        unknown_count=unknown.count(),
        oldest_unknown=unknown.first(),
        overdue_runs=[run for run in holding[:200] if run.overdue][:20],
        setbacks=setbacks(actor),
        no_graphs="" if usable or hands_over else NO_GRAPHS,
        broken=[graph for graph in usable if graph.state == Graph.State.BROKEN],
    )


def _approvers(reviews: list[Review]) -> dict[int, str]:
    """Who gave each first approval that still counts, as `first_approval` tells for one review."""
    places, today, names = {(r.pk, r.checkpoint_id): r for r in reviews}, cache(actor_now), {}
    for approval in queries.pending_approvals().filter(review__in=reviews):
        review = places.get((approval.review_id, approval.checkpoint_id))
        if review and (approver := today(approval.actor)) and may_decide(approver, review):
            names[review.pk] = approval.actor_name
    return names


def _deciding_runs() -> QuerySet[Run]:
    """The runs that carry out decisions, the latest first."""
    runs = Run.objects.filter(live=True, decision__isnull=False).select_related("decision")
    shown = "review", "status", "created_at", "decision__action", "decision__actor_name"
    return runs.only(*shown).order_by("-pk")


def setbacks(actor: Actor) -> QuerySet[Run]:
    """The actor's recent decisions that did not go through, as they may have moved on by now."""
    runs = visible(actor, Run.objects.filter(decision__actor=actor.key), "thread__source")
    failed = [Run.Status.FAILED, Run.Status.REFUSED, Run.Status.TIMED_OUT]
    runs = runs.filter(status__in=failed, finished_at__gt=timezone.now() - _RECENT)
    mended = Run.objects.filter(live=True, finished_at__gt=timezone.now() - _RECENT)
    mended = mended.filter(status=Run.Status.SUCCEEDED, review__isnull=False)
    return (
        runs.exclude(review__in=mended.values("review"))
        .select_related("thread")
        .order_by("-pk")[:3]
    )


@page()
def count(request: Request) -> HttpResponse:
    return HttpResponse(str(queries.waiting_count(request.actor) or ""))


@page(Permission.DECIDE, methods="POST")
def dismiss_backlog(request: Request) -> HttpResponse:
    reviews = ListView("backlog", request.POST.get("queue", "")).reviews(request.actor)
    done = dismiss_all(actor=request.actor, reviews=reviews, reason=request.POST.get("reason", ""))
    plural = "review was" if done == 1 else "reviews were"
    messages.success(request, f"{done:,} {plural} dismissed. Their threads are still paused.")
    return redirect("timetravel:reviews")


# MERGED: What queues tell their reviewers. A receipt says that this was shown, so each form shows
# it.


def instructions_for(reviews: Iterable[Review]) -> list[tuple[str, str]]:
    """The title and the instructions, as HTML, of each of their queues that has any."""
    found = dict.fromkeys((review.queue_title, review.policy.instructions) for review in reviews)
    return [(title, render(text)) for title, text in found if text]


# MERGED: Approving or rejecting like reviews: a page that says what will be sent, then each result.


@dataclass(frozen=True, slots=True)
class _Line:
    situation: ReviewContext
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
        items = [BulkItem(review, form.get(f"at.{review.pk}", "")) for review in reviews]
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
    situation = ReviewContext(review)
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
