"""Telling people that no application has taken a decision. It has left their queue by then."""

import datetime as dt
import logging

from django.db import transaction
from django.db.models import Q
from django.utils import timezone

from timetravel import conf
from timetravel.archive.settling import lock_thread
from timetravel.delivery.notifying import notify
from timetravel.formats.wording import duration
from timetravel.models import Run

log = logging.getLogger(__name__)


def alert_untaken() -> None:
    """Once for each decision, which stays on offer. The warning on its run marks it as told."""
    patience = conf.current().delivery.hand_over_timeout
    since = timezone.now() - dt.timedelta(seconds=patience)
    # Time spent behind an earlier run of the thread is not the application's delay.
    earlier = Run.objects.filter(Q(status__in=Run.LOCKING) | Q(finished_at__gt=since), live=True)
    due = Run.objects.filter(
        kind=Run.Kind.HANDOVER, status=Run.Status.QUEUED, created_at__lt=since, result={}
    ).exclude(thread__in=earlier.values("thread"))
    warning = (
        f"The application has not taken this decision for more than {duration(patience)}, so "
        "nothing has run. Check that it is up and reads this source's decisions, or cancel the run."
    )
    for run in list(due.select_related("review__thread__source")):
        with transaction.atomic():
            lock_thread(run.thread_id)
            if not due.filter(pk=run.pk).update(result={"warnings": [warning]}):
                continue
            log.warning("Run %s: %s", run.pk, warning)
            if (review := run.review) and not review.backlog:
                channels = review.policy.notify
                notify(
                    review=review, occasion="untaken", queue=review.queue_title, channels=channels
                )
