"""The queues' periodic work: routing, notifications, escalation and default answers."""

import datetime as dt

from django.db import transaction
from django.db.models import Q, QuerySet
from django.utils import timezone

from timetravel import conf
from timetravel.archive.graph_match import Catalog
from timetravel.archive.history import ArchivedHistory
from timetravel.archive.open_reviews import route, rules_digest
from timetravel.audit.events import SYSTEM, Event
from timetravel.errors import TimetravelError
from timetravel.formats.english import duration
from timetravel.models import Review, Run

from .actions import decide_by_default
from .claims import locked, record_on, set_claim
from .context import ReviewContext
from .notifications import announce, announce_news
from .policies import proposal_for
from .validation import Proposal


def _older_than(name: str, seconds: float) -> QuerySet[Review]:
    since = timezone.now() - dt.timedelta(seconds=seconds)
    waiting = Review.objects.oldest_first().work(stuck=True)
    return waiting.filter(queue=name, backlog=False, queued_at__lte=since)


def escalate_overdue() -> None:
    for name, queue in conf.current().queues.items():
        due = _older_than(name, queue.escalate_after).filter(escalated=False)
        for review in list(due) if queue.escalate_after else ():
            with transaction.atomic():
                review = locked(review)
                if not due.filter(pk=review.pk).update(escalated=True):
                    continue
                if not review.held_until:  # whoever it was assigned to has not got to it
                    set_claim(review, None)
                announce(review, "escalated")
                details = {"queue": name, "to": queue.escalate_to}
                record_on(review, Event.REVIEW_ESCALATED, SYSTEM, details)


def answer_by_default() -> None:
    """Give the queue's default to each late review that has no claim and no decision tried."""
    for name, queue in conf.current().queues.items():
        due = _older_than(name, queue.default_after).filter(default_tried=False)
        due = due.filter(Q(held_until=None) | Q(held_until__lte=timezone.now()))
        due = due.exclude(decisions__action__in=["resume", "reject"])
        due = due.exclude(runs__in=Run.objects.filter(live=True, status__in=Run.UNSETTLED))
        for review in list(due) if queue.default_after else ():
            with transaction.atomic():
                review = locked(review)
                # A graph that is still loading, or a read-only server, only puts it off.
                if due.filter(pk=review.pk).exists() and not ReviewContext(review).cannot_run:
                    _answer(review, queue)


def _answer(review: Review, queue: conf.QueueConfig) -> None:
    Review.objects.filter(pk=review.pk).update(default_tried=True)
    reason = f"Nobody decided within {duration(queue.default_after)}, so the default was applied."
    try:
        if queue.default:
            proposal = proposal_for(ReviewContext(review), queue.default)
        else:
            proposal = Proposal(answer=queue.default_answer)
        decide_by_default(review=review, proposal=proposal, reason=reason)
    except TimetravelError as error:
        text = f"The default answer was not given. {error}"
        review.comments.create(text=text, actor=SYSTEM.key, actor_name=SYSTEM.name)
        announce(review, "failed")
        record_on(review, Event.REVIEW_COMMENTED, SYSTEM, {"comment": text})


def reroute() -> None:
    """Find the queue again for reviews that were edited, or routed under other rules."""
    waiting = Review.objects.oldest_first().filter(status__in=Review.WAITING)
    for review in list(waiting.exclude(routed_by=rules_digest()).defer("payload")):
        with transaction.atomic():
            review = locked(review)
            route(review, ArchivedHistory(review.thread), Catalog())


def tend_queues() -> None:
    reroute()
    announce_news()
    escalate_overdue()
    answer_by_default()


TASKS = [(1.0, tend_queues)]
