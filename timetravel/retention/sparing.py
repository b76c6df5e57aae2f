"""Which threads are due, and which of those must be left alone."""

import datetime as dt
from collections.abc import Mapping

from django.db.models import Exists, OuterRef, Q, QuerySet
from django.utils import timezone

from timetravel.models import Complaint, Review, Run, Source, Thread
from timetravel.models.retention import Hold
from timetravel.models.suites import Case

from .reports import Tally

Reasons = Mapping[str, Q]
_THREAD = OuterRef("pk")
_ITS_OR_AN_EXPERIMENTS = (
    Q(thread=_THREAD) | Q(thread__experiment__origin=_THREAD) | Q(thread__experiment__root=_THREAD)
)

FROM_TRIMMING: Reasons = {
    "It is under a legal hold.": Q(Exists(Hold.objects.filter(thread=_THREAD))),
    "It has an open review.": Q(
        Exists(Review.objects.filter(thread=_THREAD, status__in=Review.IN_QUEUE))
    ),
    "It has a run that is not finished or settled.": Q(
        Exists(Run.objects.filter(_ITS_OR_AN_EXPERIMENTS, status__in=Run.UNSETTLED))
    ),
    "Some of its checkpoints cannot be read.": Q(unreadable_count__gt=0),
}
FROM_THINNING: Reasons = {
    **FROM_TRIMMING,
    "It has a saved case.": Q(Exists(Case.objects.filter(_ITS_OR_AN_EXPERIMENTS))),
    "It has an open complaint.": Q(
        Exists(Complaint.objects.filter(thread=_THREAD, resolved=False))
    ),
}


def days_ago(days: float) -> dt.datetime:
    return timezone.now() - dt.timedelta(days=days)


def finished(source: Source, days: float) -> QuerySet[Thread]:
    """A thread that is only partly read has no derived version, and its standing is stale."""
    done = source.threads.filter(standing=Thread.Standing.DONE, derived_version__gt=0)
    return done.filter(updated_at__lte=days_ago(days))


def without_spared(threads: QuerySet[Thread], reasons: Reasons, tally: Tally) -> QuerySet[Thread]:
    """Each thread that is left out is counted under its first reason."""
    for reason, applies in reasons.items():
        if count := threads.filter(applies).count():
            tally.spared[reason] += count
        threads = threads.exclude(applies)
    return threads


def why_spared(thread: Thread, reasons: Reasons) -> str:
    found = Thread.objects.filter(pk=thread.pk)
    return next((reason for reason, applies in reasons.items() if found.filter(applies)), "")
