"""How things stand now: lag, queues and size."""

import datetime as dt
from collections.abc import Sequence

from django.db.models import Count, Max, Min, Sum
from django.utils import timezone

from timetravel.archive.buckets import ALL_TIME, Entries
from timetravel.models import Review, Run, Source
from timetravel.models.health import Bucket, ThreadCount
from timetravel.reviews.worklist import work

from . import names
from .threads import RECENT
from .turns import Turn


def levels_of(sources: Sequence[Source]) -> dict[int, dict[str, float]]:
    """By source. Only rows that wait are read, through the queues' indexes."""
    now = timezone.now()

    def age(time: dt.datetime) -> float:
        return max(0, (now - time).total_seconds())

    idle = dict.fromkeys((names.REVIEWS, names.REVIEW_AGE, names.RUNS, names.RUN_WAIT), 0.0)
    levels = {source.pk: dict(idle) for source in sources}
    for source in sources:
        if source.kind not in Source.ATTACHED:
            continue
        levels[source.pk][names.FAILING] = 1.0 if source.error else 0.0
        # Pausing a source that cannot be read does not mend it.
        if source.error or not source.paused:
            levels[source.pk][names.SYNC_LAG] = age(source.synced_at or source.attached_at)
    runs = Run.objects.filter(status=Run.Status.QUEUED, live=True)
    for rows, since, depth, wait in (
        (work(Review.objects.all()), "asked_at", names.REVIEWS, names.REVIEW_AGE),
        (runs, "created_at", names.RUNS, names.RUN_WAIT),
    ):
        queues = rows.values_list("thread__source").annotate(count=Count("pk"), first=Min(since))
        for key, count, first in queues:
            if key in levels:
                levels[key] |= {depth: count, wait: age(first)}
    return levels


def sample_levels(turn: Turn, sources: Sequence[Source]) -> None:
    totals = ThreadCount.objects.values_list("source").annotate(sum=Sum("size"), max=Max("size"))
    sizes = {key: (total, largest) for key, total, largest in totals}
    known = Bucket.objects.filter(measure=names.SIZE, span=ALL_TIME)
    sized, levels = set(known.values_list("source", flat=True)), levels_of(sources)
    for source in sources:
        entries, found = Entries(source.pk), levels[source.pk]
        if source.pk in sized or _wholly_counted(source):
            found[names.SIZE], found[names.LARGEST] = sizes.get(source.pk, (0, 0))
        for measure, level in found.items():
            entries.sample(measure, float(level))
        with turn.committing():
            entries.save()


def _wholly_counted(source: Source) -> bool:
    """Before that, catching up would pass for growth."""
    if source.progress or (source.kind in Source.ATTACHED and source.synced_at is None):
        return False
    old = source.threads.filter(started_at__lt=timezone.now() - RECENT).exclude(derived_version=0)
    return not old.filter(counted=None).exists()
