"""Telling a queue's channels what has happened in it. Each thing is told once."""

import datetime as dt

from django.db import transaction
from django.db.models import QuerySet
from django.utils import timezone

from timetravel import conf
from timetravel.delivery.notifying import Occasion, notify
from timetravel.models import Decision, Review, Run

from .worklist import all_reviews, overdue, work

BATCH = 200
# So that giving a queue its first channel does not bring up every failure that it ever had.
_NEWS = dt.timedelta(days=1)
_TROUBLE = (Run.Status.FAILED, Run.Status.UNKNOWN, Run.Status.REFUSED, Run.Status.TIMED_OUT)


def announce(review: Review, occasion: Occasion) -> None:
    """In the caller's transaction. It only queues the messages."""
    queue = review.policy
    channels = [*queue.notify, *(queue.escalate_notify if occasion == "escalated" else ())]
    if channels and not review.backlog:
        names = list(dict.fromkeys(channels))
        notify(review=review, occasion=occasion, queue=review.queue_title, channels=names)


def announce_news() -> None:
    queues = [name for name, queue in conf.current().queues.items() if queue.notify]
    if not queues:
        return
    waiting = work(all_reviews()).filter(queue__in=queues, backlog=False)
    _tell(waiting, Review.Told.NEW, "new")
    _tell(waiting.filter(overdue()), Review.Told.OVERDUE, "overdue")
    troubled = Decision.objects.filter(
        failure_told=False,
        review__queue__in=queues,
        run__status__in=_TROUBLE,
        run__finished_at__gt=timezone.now() - _NEWS,
    )
    for decision in troubled.select_related("review__thread__source")[:BATCH]:
        with transaction.atomic():
            if Decision.objects.filter(pk=decision.pk, failure_told=False).update(
                failure_told=True
            ):
                announce(decision.review, "failed")


def _tell(reviews: QuerySet[Review], told: Review.Told, occasion: Occasion) -> None:
    for review in reviews.filter(told__lt=told)[:BATCH]:
        untold = Review.objects.filter(pk=review.pk, queue=review.queue, told__lt=told)
        with transaction.atomic():
            if untold.filter(status__in=Review.WAITING).update(told=told):
                announce(review, occasion)
