"""Periodic work: recording outside actions, sealing, saving heads, and retention."""

import logging
import time
from collections.abc import Callable

from django.db.models import Q
from django.utils import timezone

from timetravel import conf
from timetravel.archive.erasure import erase_due_deletions, sort_deletions
from timetravel.models import RecentErasure, Round, Source

from .events import SYSTEM
from .external_changes import notice_outside
from .retention import compaction, rounds
from .retention.encryption import encrypt_clear_rows
from .retention.holds import days_ago
from .retention.reports import RetentionReport
from .seals.actions import seal
from .signatures import heads_folder, save_head

log = logging.getLogger(__name__)

_last: dict[str, float] = {}
_ROUND_HOURS = 1


def _every(seconds: float, name: str, work: Callable[[], object]) -> None:
    """Do the work if `seconds` have passed since it last succeeded."""
    if name not in _last or time.monotonic() - _last[name] >= seconds:
        work()
        _last[name] = time.monotonic()


def seal_when_due() -> None:
    _every(conf.current().audit.seal_interval, "seal", seal)


def save_head_when_due() -> None:
    if folder := heads_folder():
        _every(conf.current().audit.head_interval, "head", lambda: save_head(folder))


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


TASKS = [
    (10, notice_outside),
    (5, seal_when_due),
    (30, save_head_when_due),
    (60, apply_when_due),
    (60, follow_overdue_deletions),
    (60, compact_when_due),
    (3600, encrypt_clear_rows),
    (3600, RecentErasure.forget_old),
]
