"""The lists that the queue page offers, as named in its address."""

from dataclasses import dataclass
from urllib.parse import urlencode

from django.db.models import QuerySet
from django.http import QueryDict

from timetravel.audit.actors import Actor
from timetravel.models import Review
from timetravel.reviews import worklist

TITLES = {
    "waiting": "Waiting",
    "mine": "Assigned to me",
    "overdue": "Overdue",
    "backlog": "Backlog",
    "decided": "Decided",
    "closed": "Closed",
    "dismissed": "Dismissed",
    "end-user": "For end users",
}
_WORK = ("waiting", "mine", "overdue", "backlog")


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

    def reviews(self, actor: Actor) -> QuerySet[Review]:
        seen = worklist.reviews_for(actor)
        work = worklist.work(seen) if self.queue else worklist.own_work(actor)
        found = {
            "waiting": work,
            "mine": worklist.work(seen).filter(worklist.held_by(actor)),
            "overdue": work.filter(worklist.overdue()),
            "backlog": work.filter(backlog=True),
            "decided": seen.filter(status=Review.Status.DECIDED).reverse(),
            "closed": seen.filter(status=Review.Status.CLOSED).reverse(),
            "dismissed": worklist.pending(seen).filter(dismissed=True),
            "end-user": worklist.pending(seen).filter(for_end_user=True),
        }[self.name]
        queue = "" if self.queue == worklist.GENERAL else self.queue
        return found.filter(queue=queue) if self.queue else found

    def after(self, actor: Actor, review: Review, *, back: bool = False) -> Review | None:
        """The next review on which the actor can work."""
        view = self if self.is_work else ListView()
        return worklist.neighbour(worklist.free_for(actor, view.reviews(actor)), review, back=back)
