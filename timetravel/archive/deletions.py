"""Sorting the threads that left a store into those to erase here, and those that wait for an admin.

A store that is restored from a backup loses threads too, and then the archive has their only copy.
"""

import datetime as dt
import logging

from django.db.models import F, Max, Min, Q, QuerySet
from django.utils import timezone

from timetravel.audit.events import Event
from timetravel.formats.wording import counted
from timetravel.models import AuditEntry, Source, Thread
from timetravel.models.retention import Deletion, Trim

log = logging.getLogger(__name__)

# This many deletions within a minute are a mass, if they are also this share of the source.
MASS, MASS_SHARE = 10, 0.05
# This many are a mass in a source of any size.
LARGE_MASS = 100
# A mass is sudden if it is this many times the last hour's rate.
SUDDEN = 5
_MINUTE, _HOUR = dt.timedelta(minutes=1), dt.timedelta(hours=1)


def deletions() -> QuerySet[Deletion]:
    """Of threads that have not come back since, in the sources that follow deletions."""
    following = Deletion.objects.filter(thread__source__follow_deletions=True)
    return following.filter(deleted_at=F("thread__deleted_at"))


def sort_deletions(source: Source, *, replaced: bool, until: dt.datetime | None = None) -> None:
    """Decide about each thread that was found deleted since the last time, or up to `until`.

    `replaced` says that another file or other tables have taken the store's place.
    """
    trimmed = Q(trim__action=Trim.Action.DELETE, trim__head_id=F("head_id"))
    trimmed &= ~Q(trim__state=Trim.State.FAILED)
    deleted = source.threads.filter(deleted_at__lte=until or timezone.now())
    settled = deleted.filter(trimmed | Q(deletion__deleted_at=F("deleted_at")))
    new = deleted.exclude(pk__in=settled.values("pk"))
    if not (times := dict(new.values_list("pk", "deleted_at"))):
        return
    state = Deletion.State.DUE
    if replaced or _are_the_newest(source, new):
        state = Deletion.State.RESTORED
    elif _is_sudden_mass(source, len(times)):
        state = Deletion.State.MASS
    Deletion.objects.bulk_create(
        [Deletion(thread_id=key, deleted_at=at, state=state) for key, at in times.items() if at],
        update_conflicts=True,
        unique_fields=["thread"],
        update_fields=["deleted_at", "state"],
        batch_size=1000,
    )
    if state in Deletion.WAITING:
        log.warning(
            "%s left the store of %s. %s Nothing is erased until an admin decides, on Retention.",
            counted(len(times), "thread"),
            source,
            state.label,
        )


def _are_the_newest(source: Source, lost: QuerySet[Thread]) -> bool:
    """Whether the store lost every thread since some moment, as when a backup is copied over it."""
    if source.kind not in Source.ATTACHED or lost.count() < 2:
        return False
    started = lost.aggregate(first=Min("started_at"), last=Max("started_at"))
    synced_at = Source.objects.values_list("synced_at", flat=True).get(pk=source.pk)
    known_until = max(started["last"], synced_at or started["last"])
    others = source.threads.filter(deleted_at=None, started_at__lte=known_until)
    return others.exists() and not others.filter(started_at__gte=started["first"]).exists()


def _is_sudden_mass(source: Source, count: int) -> bool:
    now = timezone.now()
    erasures = AuditEntry.objects.filter(
        event=Event.THREAD_ERASED, source_key=source.pk, at__gt=now - _HOUR
    )
    erased_now = erasures.filter(at__gt=now - _MINUTE).count()
    waiting = deletions().filter(thread__source=source, state__in=Deletion.WAITING)
    count += erased_now + waiting.filter(deleted_at__gt=now - _MINUTE).count()
    if count < MASS or count < SUDDEN * (erasures.count() - erased_now) * (_MINUTE / _HOUR):
        return False
    return count >= LARGE_MASS or count >= MASS_SHARE * (source.threads.count() + erased_now)
