"""What waits for whom. These read indexed columns only."""

from dataclasses import dataclass

from django.db.models import Count, F, Q, QuerySet
from django.utils import timezone

from timetravel import conf
from timetravel.accounts.permissions import Permission, is_reviewer, may_somewhere, visible
from timetravel.accounts.tokens import person_behind
from timetravel.audit.events import Actor
from timetravel.models import Approval, Review, Source, Thread

GENERAL = "-"  # names the general queue in an address
FOR_REVIEWERS = Q(dismissed=False, for_end_user=False)
_NOT_WORK = (Source.Kind.UPLOAD, Source.Kind.EXPERIMENTS)


def all_reviews() -> QuerySet[Review]:
    """Oldest first."""
    return Review.objects.select_related("thread__source").order_by("asked_at", "pk")


def reviews_for(actor: Actor, permission: Permission = Permission.VIEW) -> QuerySet[Review]:
    """An experiment's questions are answered in the experiment."""
    found = all_reviews().exclude(thread__source__kind=Source.Kind.EXPERIMENTS)
    return visible(actor, found, "thread__source", permission)


def pending(reviews: QuerySet[Review], *, stuck: bool = False) -> QuerySet[Review]:
    """Those that a live thread waits at and, with `stuck`, those that it is stuck after.

    An uploaded copy's questions are history.
    """
    statuses = Review.IN_QUEUE if stuck else Review.WAITING
    return reviews.filter(status__in=statuses).exclude(thread__source__kind__in=_NOT_WORK)


def pending_for(actor: Actor) -> QuerySet[Review]:
    """As `pending` with the stuck ones, but counting them does not look up each one's thread."""
    found = visible(actor, all_reviews(), "thread__source").filter(status__in=Review.IN_QUEUE)
    idle = list(Source.objects.filter(kind__in=_NOT_WORK).order_by().values_list("pk", flat=True))
    return found.exclude(thread__in=Thread.objects.filter(source__in=idle)) if idle else found


def work(reviews: QuerySet[Review], *, stuck: bool = False) -> QuerySet[Review]:
    """Those that wait for a reviewer."""
    return pending(reviews, stuck=stuck).filter(FOR_REVIEWERS)


def in_own_queues(actor: Actor) -> Q:
    """Somebody who only looks sees every queue."""
    found = Q()
    for name, queue in conf.current().queues.items():
        if not may_somewhere(actor, Permission.DECIDE) or is_reviewer(actor, queue):
            continue
        stands_in = is_reviewer(actor, queue, escalated=True)
        found &= ~Q(queue=name, escalated=False) if stands_in else ~Q(queue=name)
    return found


def own_work(actor: Actor) -> QuerySet[Review]:
    """The work in the actor's queues."""
    return pending_for(actor).filter(FOR_REVIEWERS, in_own_queues(actor))


def waiting_count(actor: Actor) -> int:
    return own_work(actor).count()


def claimed() -> Q:
    return ~Q(holder="") & (Q(held_until=None) | Q(held_until__gt=timezone.now()))


def claimed_by(actor: Actor) -> Q:
    return claimed() & Q(holder=actor.key)


def overdue() -> Q:
    found, now = Q(pk__in=[]), timezone.now()
    for name, queue in conf.current().queues.items():
        if queue.deadline:
            found |= Q(queue=name, backlog=False, queued_at__lte=now - Review.span(queue.deadline))
    return found


def pending_approvals() -> QuerySet[Approval]:
    return Approval.objects.filter(voided=False, decision=None, operation=None)


def free_for(actor: Actor, reviews: QuerySet[Review]) -> QuerySet[Review]:
    """Those that no colleague holds, and that do not wait for a second person besides the actor."""
    own = pending_approvals().filter(person=person_behind(actor))
    approved = own.filter(checkpoint_id=F("review__checkpoint_id")).values("review")
    return reviews.filter(~claimed() | Q(holder=actor.key)).exclude(pk__in=approved)


def neighbour(reviews: QuerySet[Review], review: Review, *, back: bool = False) -> Review | None:
    """The next one in the list, going round at its end."""
    others = reviews.exclude(pk=review.pk).defer("payload")
    later = Q(asked_at__gt=review.asked_at) | Q(asked_at=review.asked_at, pk__gt=review.pk)
    if back:
        return others.exclude(later).last() or others.last()
    return others.filter(later).first() or others.first()


@dataclass(frozen=True, slots=True)
class QueueCount:
    name: str
    title: str
    waiting: int
    overdue: int
    own: bool


def queue_counts(actor: Actor) -> list[QueueCount]:
    """The reviewers' queues in their order, then the general one."""
    by_queue = pending_for(actor).filter(FOR_REVIEWERS).order_by().values("queue")
    rows = by_queue.annotate(waiting=Count("pk"), late=Count("pk", filter=overdue()))
    counts = {row["queue"]: (row["waiting"], row["late"]) for row in rows}
    queues = conf.current().queues | {"": conf.QueueConfig(title="General")}
    return [
        QueueCount(
            name or GENERAL,
            queue.title or name,
            *counts.get(name, (0, 0)),
            is_reviewer(actor, queue),
        )
        for name, queue in queues.items()
        if not queue.for_end_user
    ]
