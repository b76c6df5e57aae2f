"""What waits for whom: the queries on reviews that depend on who asks.

The others are methods of `ReviewQuerySet`. Both read indexed columns only.
"""

import datetime as dt
from dataclasses import dataclass

from django.db.models import Count, F, Q, QuerySet
from django.utils import timezone

from timetravel import conf
from timetravel.accounts.permissions import Permission, is_reviewer, may_somewhere, visible
from timetravel.accounts.tokens import person_behind
from timetravel.audit.events import Actor
from timetravel.models import Approval, Review, Run
from timetravel.models.reviews import FOR_REVIEWERS, ReviewQuerySet, claimed_now, overdue_now

GENERAL = "-"  # names the general queue in an address
_RECENT = dt.timedelta(minutes=30)


@dataclass(frozen=True, slots=True)
class QueueCount:
    name: str
    title: str
    waiting: int
    overdue: int
    own: bool


def visible_reviews(actor: Actor, permission: Permission = Permission.VIEW) -> ReviewQuerySet:
    """The reviews of the sources on which the actor has the permission, oldest first."""
    return visible(actor, Review.objects.oldest_first(), "thread__source", permission)


def reviews_for(actor: Actor, permission: Permission = Permission.VIEW) -> ReviewQuerySet:
    """The reviews that the actor may open. An experiment's are answered on its own page."""
    return visible_reviews(actor, permission).outside_experiments()


def in_own_queues(actor: Actor) -> Q:
    """The condition for the queues in which the actor works. Who only looks sees them all."""
    found = Q()
    for name, queue in conf.current().queues.items():
        if not may_somewhere(actor, Permission.DECIDE) or is_reviewer(actor, queue):
            continue
        stands_in = is_reviewer(actor, queue, escalated=True)
        found &= ~Q(queue=name, escalated=False) if stands_in else ~Q(queue=name)
    return found


def own_work(actor: Actor) -> ReviewQuerySet:
    """The work in the actor's queues."""
    return visible_reviews(actor).pending().filter(FOR_REVIEWERS, in_own_queues(actor))


def waiting_count(actor: Actor) -> int:
    return own_work(actor).count()


def free_for(actor: Actor, reviews: ReviewQuerySet) -> ReviewQuerySet:
    """Those that no colleague has claimed, and whose first approval is not the actor's own."""
    own = Approval.objects.pending().filter(person=person_behind(actor))
    approved = own.filter(checkpoint_id=F("review__checkpoint_id")).values("review")
    return reviews.filter(~claimed_now() | Q(holder=actor.key)).exclude(pk__in=approved)


def queue_counts(actor: Actor) -> list[QueueCount]:
    """The reviewers' queues in their order, then the general one."""
    by_queue = visible_reviews(actor).pending().filter(FOR_REVIEWERS).order_by().values("queue")
    rows = by_queue.annotate(waiting=Count("pk"), late=Count("pk", filter=overdue_now()))
    counts = {row["queue"]: (row["waiting"], row["late"]) for row in rows}
    queues = conf.current().queues | {"": conf.QueueConfig(title="General")}
    found = []
    for name, queue in queues.items():
        if not queue.for_end_user:
            (waiting, late), own = counts.get(name, (0, 0)), is_reviewer(actor, queue)
            found.append(QueueCount(name or GENERAL, queue.title or name, waiting, late, own))
    return found


def setbacks(actor: Actor) -> QuerySet[Run]:
    """The actor's recent decisions that did not go through, as they may have moved on by now."""
    runs = visible(actor, Run.objects.filter(decision__actor=actor.key), "thread__source")
    failed = [Run.Status.FAILED, Run.Status.REFUSED, Run.Status.TIMED_OUT]
    runs = runs.filter(status__in=failed, finished_at__gt=timezone.now() - _RECENT)
    mended = Run.objects.filter(live=True, finished_at__gt=timezone.now() - _RECENT)
    mended = mended.filter(status=Run.Status.SUCCEEDED, review__isnull=False)
    unmended = runs.exclude(review__in=mended.values("review"))
    return unmended.select_related("thread").order_by("-pk")[:3]


def parallel_to(actor: Actor, review: Review) -> ReviewQuerySet:
    """The thread's waiting questions, this one included."""
    return reviews_for(actor).work().filter(thread=review.thread, kind=Review.Kind.INTERRUPT)
