"""The desk's periodic work."""

from collections.abc import Callable

from django.db import transaction

from timetravel.archive.catalog import Catalog
from timetravel.archive.history import ArchivedHistory
from timetravel.archive.routing import route, rules_digest
from timetravel.models import Review

from .announcing import announce_news
from .claims import locked
from .deadlines import answer_by_default, escalate_overdue
from .worklist import all_reviews


def reroute() -> None:
    """For reviews that were edited, or routed under other rules."""
    stale = all_reviews().filter(status__in=Review.WAITING).exclude(routed_by=rules_digest())
    for review in list(stale.defer("payload")):
        with transaction.atomic():
            review = locked(review)
            route(review, ArchivedHistory(review.thread), Catalog())


def tend_queues() -> None:
    reroute()
    announce_news()
    escalate_overdue()
    answer_by_default()


CHORES: list[tuple[float, Callable[[], object]]] = [(1.0, tend_queues)]
