"""Legal holds, and the other reasons for which retention leaves a thread alone."""

import datetime as dt
from collections.abc import Mapping
from typing import Any

from django.db import transaction
from django.db.models import Exists, OuterRef, Q, QuerySet
from django.utils import timezone

from timetravel import models
from timetravel.accounts.permissions import Permission, require, visible
from timetravel.archive.erasure import holds_on
from timetravel.archive.related_tables import Belongings
from timetravel.archive.status import lock_thread
from timetravel.audit.events import Actor, Event
from timetravel.audit.log import check_reason, record
from timetravel.errors import Conflict, Invalid
from timetravel.models import Hold, Source, Thread

from .reports import RetentionCounts

Reasons = Mapping[str, Q]
_THREAD = OuterRef("pk")
_ITS_OR_AN_EXPERIMENTS = (
    Q(thread=_THREAD) | Q(thread__experiment__origin=_THREAD) | Q(thread__experiment__root=_THREAD)
)

FROM_TRIMMING: Reasons = {
    "It is under a legal hold.": Q(Exists(Hold.objects.filter(thread=_THREAD))),
    "It has an open review.": Q(
        Exists(models.Review.objects.filter(thread=_THREAD, status__in=models.Review.IN_QUEUE))
    ),
    "It has a run that is not finished or settled.": Q(
        Exists(models.Run.objects.filter(_ITS_OR_AN_EXPERIMENTS, status__in=models.Run.UNSETTLED))
    ),
    "Some of its checkpoints cannot be read.": Q(unreadable_count__gt=0),
}
FROM_THINNING: Reasons = {
    **FROM_TRIMMING,
    "It has a saved case.": Q(Exists(models.Case.objects.filter(_ITS_OR_AN_EXPERIMENTS))),
    "It has an open complaint.": Q(
        Exists(models.Complaint.objects.filter(thread=_THREAD, resolved=False))
    ),
}


def holds_of(actor: Actor) -> QuerySet[Hold]:
    holds = Hold.objects.select_related("thread__source").order_by("-pk")
    return visible(actor, holds, "thread__source", Permission.HOLD)


@transaction.atomic
def place_hold(*, actor: Actor, thread: Thread, reason: str) -> Hold:
    """Place a legal hold. The same reason again returns the hold that is there."""
    require(actor, Permission.HOLD, thread.source)
    if not (reason := check_reason(reason)):
        raise Invalid("Say what the hold is for, such as a case number.", field="reason")
    lock_thread(thread.pk)
    by = {"actor": actor.key, "actor_name": actor.name}
    hold, new = Hold.objects.get_or_create(thread=thread, reason=reason, defaults=by)
    if new:
        details = {"hold": hold.pk, "reason": reason}
        record(Event.HOLD_PLACED, actor=actor, thread=thread, details=details)
    return hold


@transaction.atomic
def lift_hold(*, actor: Actor, hold: Hold, reason: str = "") -> None:
    require(actor, Permission.HOLD, hold.thread.source)
    details = {"hold": hold.pk, "placed_for": hold.reason, "reason": check_reason(reason)}
    lock_thread(hold.thread_id)
    if not Hold.objects.filter(pk=hold.pk).delete()[0]:
        raise Conflict("This hold was lifted already.")
    record(Event.HOLD_LIFTED, actor=actor, thread=hold.thread, details=details)


def days_ago(days: float) -> dt.datetime:
    return timezone.now() - dt.timedelta(days=days)


def finished(source: Source, days: float) -> QuerySet[Thread]:
    """The source's threads that have been done for this many days, and are wholly read."""
    done = source.threads.filter(standing=Thread.Standing.DONE, derived_version__gt=0)
    return done.filter(updated_at__lte=days_ago(days))


def without_spared(
    threads: QuerySet[Thread], reasons: Reasons, counts: RetentionCounts
) -> QuerySet[Thread]:
    """Leave out the threads to which a reason applies, and count each under its first."""
    for reason, applies in reasons.items():
        if count := threads.filter(applies).count():
            counts.spared[reason] += count
        threads = threads.exclude(applies)
    return threads


def why_spared(thread: Thread, reasons: Reasons) -> str:
    found = Thread.objects.filter(pk=thread.pk)
    return next((reason for reason, applies in reasons.items() if found.filter(applies)), "")


def retention_of(thread: Thread, has: Belongings | None = None) -> dict[str, Any]:
    """What the thread page says about a thread's holds, its thinning and its trim."""
    if has is not None and has.isdisjoint({Hold, models.Thinning, models.Trim, models.Experiment}):
        return {}
    trim = models.Trim.objects.filter(thread=thread, state=models.Trim.State.DONE).first()
    return {
        "holds": list(holds_on(thread).order_by("pk")),
        "thinning": models.Thinning.objects.filter(thread=thread, removed__gt=0).first(),
        "trim": trim if trim and thread.checkpoint_set.filter(gone=True).exists() else None,
    }
