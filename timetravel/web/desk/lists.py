"""The lists that the queue page offers, as named in its address."""

from dataclasses import dataclass
from urllib.parse import urlencode

from django.db.models import Count, Q, QuerySet
from django.http import QueryDict

from timetravel.audit.actors import Actor
from timetravel.models import Review
from timetravel.reviews import worklist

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
        work = worklist.FOR_REVIEWERS & (Q() if self.queue else worklist.in_own_queues(actor))
        return {
            "waiting": work,
            "mine": worklist.FOR_REVIEWERS & worklist.held_by(actor),
            "attention": work & Q(status__in=Review.TROUBLED),
            "overdue": work & worklist.overdue(),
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
        found = worklist.pending_for(actor).aggregate(**counted)
        return dict(zip(names, map(found.__getitem__, counted), strict=True))

    def reviews(self, actor: Actor) -> QuerySet[Review]:
        if self.name in _ENDED:
            found = worklist.reviews_for(actor).filter(status=_ENDED[self.name]).reverse()
        else:
            found = worklist.pending_for(actor).filter(self._test(actor))
        queue = "" if self.queue == worklist.GENERAL else self.queue
        return found.filter(queue=queue) if self.queue else found

    def after(self, actor: Actor, review: Review, *, back: bool = False) -> Review | None:
        """The next review on which the actor can work."""
        view = self if self.is_work else ListView()
        return worklist.neighbour(worklist.free_for(actor, view.reviews(actor)), review, back=back)
