"""Whether new input to a thread would discard something that waits for a person."""

from dataclasses import dataclass

from django.db import transaction

from timetravel.access.permissions import Permission, require
from timetravel.archive.settling import lock_threads
from timetravel.audit.actors import Actor
from timetravel.executor.position import why_not_live
from timetravel.models import Review, Run, Source, Thread
from timetravel.sources.opening import open_source
from timetravel.sources.sync import Sync


@dataclass(frozen=True, slots=True)
class Pending:
    reviews: list[Review]
    runs: list[Run]


def pending_on(*, actor: Actor, source: Source, thread_id: str) -> Pending:
    """The store is read first, since the application may have paused a moment ago."""
    require(actor, Permission.FEED, source)
    if source.kind in Source.ATTACHED:
        with open_source(source) as store:
            Sync(source, store).thread(thread_id)
    # Under the lock, or a decision could commit between the two queries and be seen by neither.
    with transaction.atomic():
        threads = lock_threads(source.threads.filter(digest=Thread.digest_of(thread_id)))
        runs = Run.objects.filter(thread__in=threads, live=True, status__in=Run.UNSETTLED)
        # New input would leave a stuck thread's tool calls without replies, and drop its review.
        # Where nothing may be written from here, though, only the application can move it on.
        statuses = Review.WAITING if any(map(why_not_live, threads)) else Review.IN_QUEUE
        reviews = Review.objects.filter(
            thread__in=threads, status__in=statuses, dismissed=False, for_end_user=False
        ).exclude(thread__source__kind__in=(Source.Kind.UPLOAD, Source.Kind.EXPERIMENTS))
        return Pending(list(reviews.order_by("asked_at", "pk")), list(runs.order_by("pk")))
