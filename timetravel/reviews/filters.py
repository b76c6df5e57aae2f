"""The filters of the queue page and of `GET reviews/`, and the lists that the page offers."""

from dataclasses import dataclass
from typing import Any, cast
from urllib.parse import urlencode

import django_filters as filters
from django.db.models import Count, Q
from django.http import QueryDict

from timetravel.audit.events import Actor
from timetravel.models import Review, Thread
from timetravel.models.reviews import FOR_REVIEWERS, ReviewQuerySet, claimed_now, overdue_now

from .queries import GENERAL, free_for, in_own_queues, visible_reviews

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
_STATUSES = [*Review.Status.values, "dismissed", "needs_attention"]
_NO_CHOICE = {"invalid_choice": '"%(value)s" is not a valid choice.'}


class ReviewFilter(filters.FilterSet):
    view = filters.ChoiceFilter(
        method="by_view",
        choices=list(TITLES.items()),
        error_messages=_NO_CHOICE,
        help_text="One of the queue page's lists, as the token would see it.",
    )
    status = filters.ChoiceFilter(
        method="by_status",
        choices=[(status, status) for status in _STATUSES],
        error_messages=_NO_CHOICE,
        help_text="`needs_attention` is both `failed` and `stuck`.",
    )
    queue = filters.CharFilter(
        method="by_queue",
        strip=False,
        help_text="Questions for the end user are listed only under their queue.",
    )
    thread_id = filters.CharFilter(method="by_thread_id", strip=False)
    source = filters.CharFilter("thread__source__name")

    def __init__(self, *args: Any, actor: Actor | None = None, **options: Any) -> None:
        super().__init__(*args, **options)
        self.actor: Actor = actor or options["request"].auth

    def filter_queryset(self, queryset: Any) -> Any:
        wanted = self.form.cleaned_data
        if not (wanted["queue"] or wanted["view"]):
            queryset = queryset.filter(for_end_user=False)
        return super().filter_queryset(queryset)

    def by_view(self, rows: ReviewQuerySet, _: str, name: str) -> ReviewQuerySet:
        if name in _ENDED:
            return rows.outside_experiments().filter(status=_ENDED[name])
        own = Q() if self.form.cleaned_data["queue"] else in_own_queues(self.actor)
        return rows.pending().filter(_pending_lists(self.actor, own)[name])

    def by_status(self, rows: ReviewQuerySet, _: str, status: str) -> ReviewQuerySet:
        dismissed = Q(status__in=Review.IN_QUEUE, dismissed=True)
        if status == "dismissed":
            return rows.filter(dismissed)
        if status == "needs_attention":
            return rows.filter(status__in=Review.TROUBLED, dismissed=False)
        return rows.filter(status=status).exclude(dismissed)

    def by_queue(self, rows: ReviewQuerySet, _: str, name: str) -> ReviewQuerySet:
        return rows.filter(queue="" if name == GENERAL else name)

    def by_thread_id(self, rows: ReviewQuerySet, _: str, thread_id: str) -> ReviewQuerySet:
        return rows.filter(thread__digest=Thread.digest_of(thread_id))


@dataclass(frozen=True, slots=True)
class ReviewList:
    """One list of the queue page, as named in its address. A name that is not known is ignored."""

    name: str = "waiting"
    queue: str = ""

    @classmethod
    def named_in(cls, query: QueryDict) -> "ReviewList":
        name = query.get("view", "")
        queue = query.get("queue", "")
        return cls(name if name in TITLES else "waiting", queue if queue.isprintable() else "")

    @property
    def is_work(self) -> bool:
        return self.name in _WORK

    @property
    def is_urgent(self) -> bool:
        return self.name in ("attention", "overdue")

    @property
    def query(self) -> str:
        """The query string that is carried along, so that "next" stays within this list."""
        parts = {"view": self.name if self.name != "waiting" else "", "queue": self.queue}
        return f"?{text}" if (text := urlencode({k: v for k, v in parts.items() if v})) else ""

    def reviews(self, actor: Actor) -> ReviewQuerySet:
        """Those that wait come oldest first, and those that have ended newest first."""
        wanted = {"view": self.name, "queue": self.queue}
        found = cast(ReviewQuerySet, ReviewFilter(wanted, visible_reviews(actor), actor=actor).qs)
        return found.reverse() if self.name in _ENDED else found

    def after(self, actor: Actor, review: Review, *, back: bool = False) -> Review | None:
        """The next review on which the actor can work."""
        view = self if self.is_work else ReviewList()
        return free_for(actor, view.reviews(actor)).neighbour(review, back=back)


def list_counts(actor: Actor) -> dict[str, int]:
    """The length of each list of pending reviews, in one pass over them."""
    lists = _pending_lists(actor, in_own_queues(actor))
    counts = {f"list{at}": Count("pk", filter=test) for at, test in enumerate(lists.values())}
    found = visible_reviews(actor).pending().aggregate(**counts)
    return {name: found[alias] for name, alias in zip(lists, counts, strict=True)}


def _pending_lists(actor: Actor, queues: Q) -> dict[str, Q]:
    """Which of the pending reviews each list shows."""
    work = FOR_REVIEWERS & queues
    return {
        "waiting": work,
        "mine": FOR_REVIEWERS & claimed_now() & Q(holder=actor.key),
        "attention": work & Q(status__in=Review.TROUBLED),
        "overdue": work & overdue_now(),
        "backlog": work & Q(backlog=True, status__in=Review.WAITING),
        "dismissed": Q(dismissed=True),
        "end-user": Q(for_end_user=True),
    }
