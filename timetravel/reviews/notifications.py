"""Telling a queue's channels what has happened in it. Each thing is told once."""

import datetime as dt

from django.db import transaction
from django.db.models import QuerySet
from django.utils import timezone

from timetravel import conf
from timetravel.models import Decision, Review, Run
from timetravel.models.reviews import overdue_now
from timetravel.monitoring.notifications.messages import Occasion, notify

BATCH = 200
# So that giving a queue its first channel does not bring up every failure that it ever had.
_NEWS = dt.timedelta(days=1)
_TROUBLE = (Run.Status.FAILED, Run.Status.UNKNOWN, Run.Status.REFUSED, Run.Status.TIMED_OUT)


def announce(review: Review, occasion: Occasion) -> None:
    """Queue a message to each of the queue's channels, in the caller's transaction."""
    queue = review.policy
    channels = [*queue.notify, *(queue.escalate_notify if occasion == "escalated" else ())]
    if channels and (review.needs_attention or not review.backlog):
        names = list(dict.fromkeys(channels))
        notify(review=review, occasion=occasion, queue=review.queue_title, channels=names)


def announce_news() -> None:
    """Tell of the reviews that are new or overdue, and the decisions that failed."""
    queues = [name for name, queue in conf.current().queues.items() if queue.notify]
    if not queues:
        return
    waiting = Review.objects.oldest_first().work(stuck=True).filter(queue__in=queues)
    _tell_of_trouble(waiting)  # this is news even in the backlog
    waiting = waiting.filter(backlog=False)
    _tell(waiting.filter(status__in=Review.WAITING), Review.Told.NEW, "new")
    _tell(waiting.filter(overdue_now()), Review.Told.OVERDUE, "overdue")
    troubled = Decision.objects.filter(
        failure_told=False,
        review__queue__in=queues,
        run__status__in=_TROUBLE,
        run__finished_at__gt=timezone.now() - _NEWS,
    )
    for decision in troubled.select_related("review__thread__source")[:BATCH]:
        untold = Decision.objects.filter(pk=decision.pk, failure_told=False)
        with transaction.atomic():
            if untold.update(failure_told=True):
                Review.objects.filter(pk=decision.review_id).update(trouble_told=True)
                announce(decision.review, "failed")


def _tell_of_trouble(reviews: QuerySet[Review]) -> None:
    """Tell once of each run that left its thread needing attention, if no run is seeing to it."""
    untold = Review.objects.filter(status__in=Review.TROUBLED, trouble_told=False)
    active = Run.objects.filter(live=True, status__in=Run.ACTIVE).values("thread")
    for review in reviews.filter(pk__in=untold).exclude(thread__in=active)[:BATCH]:
        with transaction.atomic():
            if untold.filter(pk=review.pk).update(trouble_told=True):
                review.decisions.filter(run__status__in=_TROUBLE).update(failure_told=True)
                announce(review, "failed")


def _tell(reviews: QuerySet[Review], told: Review.Told, occasion: Occasion) -> None:
    for review in reviews.filter(told__lt=told)[:BATCH]:
        untold = Review.objects.filter(pk=review.pk, queue=review.queue, told__lt=told)
        with transaction.atomic():
            if untold.filter(status__in=Review.IN_QUEUE).update(told=told):
                announce(review, occasion)
