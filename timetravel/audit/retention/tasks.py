"""Periodic tasks: applying retention, following deletions, compacting and encrypting."""

import logging
from collections.abc import Callable

from django.db.models import Q
from django.utils import timezone

from timetravel import conf
from timetravel.archive.erasure import erase_due_deletions, sort_deletions
from timetravel.audit.events import SYSTEM
from timetravel.models import RecentErasure, Round, Source

from . import compaction, rounds
from .encryption import encrypt_clear_rows
from .holds import days_ago
from .reports import RetentionReport

log = logging.getLogger(__name__)
_ROUND_HOURS = 1


def apply_when_due() -> None:
    if conf.current().retention.on and _take_turn(rounds.JOB, _ROUND_HOURS):
        report = rounds.run_round(SYSTEM, RetentionReport(False, rounds.BATCH), retry=False)
        for tally in report.tallies:
            if tally.error:
                log.warning("Retention left %s alone. %s", tally.source, tally.error)
        if report.more:
            Round.objects.filter(job=rounds.JOB).update(started_at=None)


def follow_overdue_deletions() -> None:
    """Erase what a legal hold or a run had kept. Sync only looks when its store changes."""
    for source in Source.objects.filter(follow_deletions=True, paused=False):
        if source.synced_at:  # what a sync under way has found is for that sync to judge
            sort_deletions(source, replaced=False, until=source.synced_at)
        erase_due_deletions(source)


def compact_when_due() -> None:
    hours = conf.current().retention.compact_every_hours
    ready = hours and compaction.is_due() and not compaction.would_stall_a_run()
    if ready and _take_turn(compaction.JOB, hours):
        compaction.compact_soon()


def _take_turn(job: str, hours: float) -> bool:
    """Whether the job is due. Of several servers, only one is told so."""
    Round.objects.get_or_create(job=job)
    due = Q(started_at=None) | Q(started_at__lte=days_ago(hours / 24))
    return bool(Round.objects.filter(due, job=job).update(started_at=timezone.now()))


TASKS: list[tuple[float, Callable[[], object]]] = [
    (60, apply_when_due),
    (60, follow_overdue_deletions),
    (60, compact_when_due),
    (3600, encrypt_clear_rows),
    (3600, RecentErasure.forget_old),
]
