"""The queue page, its count in the navigation, and dismissing its backlog."""

from functools import cache

from django.contrib import messages
from django.db.models import Count, Prefetch, QuerySet, prefetch_related_objects
from django.http import HttpResponse
from django.shortcuts import redirect

from timetravel import conf
from timetravel.accounts.permissions import Permission, may_decide, visible
from timetravel.accounts.tokens import actor_now
from timetravel.archive.graph_match import Catalog
from timetravel.markup import render
from timetravel.models import Approval, Graph, Review, Run
from timetravel.pages import Request, page, paged, show
from timetravel.reviews.bulk import dismiss_all
from timetravel.reviews.context import NO_GRAPHS
from timetravel.reviews.filters import TITLES, ReviewList, list_counts
from timetravel.reviews.forms import BacklogForm
from timetravel.reviews.queries import queue_counts, setbacks, waiting_count


@page()
def queue(request: Request) -> HttpResponse:
    actor, view = request.actor, ReviewList.named_in(request.GET)
    counts = list_counts(actor)
    reviews = paged(request, view.reviews(actor).values_list("pk", flat=True))
    keys = list(reviews)  # sorting the keys alone is cheaper, in a long queue
    shown = list(Review.objects.oldest_first().filter(pk__in=keys).defer("payload"))
    shown.sort(key=lambda review: keys.index(review.pk))
    approvers = _approvers(shown)
    commented = Review.objects.filter(pk__in=keys).annotate(count=Count("comments"))
    comments = dict(commented.values_list("pk", "count"))
    if view.name == "decided":
        prefetch_related_objects(shown, Prefetch("runs", _deciding_runs(), to_attr="decided_by"))
    usable = Catalog().usable
    queues = queue_counts(actor) if conf.current().queues or view.queue else []
    current = next((found for found in queues if found.name == view.queue), None)
    policy = conf.current().queues.get(view.queue)
    runs = Run.objects.filter(live=True, status__in=Run.LOCKING).select_related("thread")
    locking = visible(actor, runs, "thread__source").order_by("pk")
    unknown = locking.filter(status=Run.Status.UNKNOWN)
    hands_over = all(review.thread.source.hand_over for review in shown) and keys
    return show(
        request,
        "reviews/queue",
        section="reviews",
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
        setbacks=setbacks(actor),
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
    shown = "review", "status", "created_at", "decision__action", "decision__actor_name"
    return runs.only(*shown).order_by("-pk")


@page()
def count(request: Request) -> HttpResponse:
    return HttpResponse(str(waiting_count(request.actor) or ""))


@page(Permission.DECIDE, methods="POST")
def dismiss_backlog(request: Request) -> HttpResponse:
    sent = BacklogForm(request.POST).require_valid()
    reviews = ReviewList("backlog", sent["queue"]).reviews(request.actor)
    done = dismiss_all(actor=request.actor, reviews=reviews, reason=sent["reason"])
    plural = "review was" if done == 1 else "reviews were"
    messages.success(request, f"{done:,} {plural} dismissed. Their threads are still paused.")
    return redirect("timetravel:reviews")
