"""Compacting the archive's database, so that deleted bytes leave its files."""

import logging
from enum import Enum
from pathlib import Path

from django.db import OperationalError, connection
from django.db.models import Max
from django.utils import timezone

from timetravel import conf
from timetravel.accounts.permissions import Permission, require
from timetravel.audit.events import Actor, Event
from timetravel.errors import Conflict, first_line
from timetravel.models import AuditEntry, Round, Run, Source
from timetravel.models.kinds import kinds_where

log = logging.getLogger(__name__)

JOB = "compact"
MAX_UNASKED_BYTES = 2**30
_REMOVALS = (
    *(Event.THREAD_ERASED, Event.THREAD_PRUNED),
    *(Event.EXPERIMENT_DELETED, Event.SOURCE_REMOVED, Event.ARCHIVE_ENCRYPTED),
)
_POSTGRES_SIZE = "SELECT sum(pg_total_relation_size(name::regclass)) FROM unnest(%s::text[]) name"


class Compacted(Enum):
    """The outcome of compacting. Each value tells a person where the deleted bytes are."""

    REWRITTEN = "The archive's files were rewritten, and hold none of what was removed."
    VACUUMED = (
        "Postgres was vacuumed, and will reuse the space. To clear the old bytes from its tables "
        "now, run `timetravel retention compact --rewrite`."
    )
    PENDING = (
        "The removed bytes are still in the database's files, until the server next compacts them "
        "or you run `timetravel retention compact`."
    )
    TOO_LARGE = (
        "The removed bytes are still in the archive's file. It is an application's store, and too "
        "large to rewrite without holding up its saves. Run `timetravel retention compact` in a "
        "quiet hour."
    )


def would_stall_an_application() -> bool:
    """Whether compacting could make a `Checkpointer` time out on SQLite's one writer."""
    return (
        connection.vendor == "sqlite"
        and Source.objects.filter(kind__in=kinds_where(lambda kind: kind.is_store)).exists()
        and archive_size() > MAX_UNASKED_BYTES
    )


def is_due() -> bool:
    """Whether anything was removed since the last compaction, as the audit trail tells."""
    last = Round.objects.filter(job=JOB).values_list("report", flat=True).first() or {}
    removals = AuditEntry.objects.filter(seq__gt=last.get("seq", 0), event__in=_REMOVALS)
    return "put_off" in last or removals.exists()


def would_stall_a_run() -> bool:
    """Whether compacting could keep a run from renewing its lease, and so end it as unknown."""
    running = Run.objects.filter(status=Run.Status.RUNNING, lease_until__gt=timezone.now())
    return connection.vendor == "sqlite" and running.exists()


def compact_soon() -> Compacted:
    """Compact now if that is harmless, or else leave it to the server."""
    if would_stall_an_application():
        return Compacted.TOO_LARGE
    allowed = conf.current().retention.compact_every_hours and not connection.in_atomic_block
    later: dict[str, object] = {"report": {"put_off": True}, "started_at": None}
    try:
        if allowed and not would_stall_a_run() and (result := _compact()) != Compacted.PENDING:
            return result
    except OperationalError as error:  # a full disk, say, which a minute will not mend
        log.warning("The archive could not be compacted. %s", first_line(error))
        later["started_at"] = timezone.now()
    Round.objects.update_or_create(job=JOB, defaults=later)
    return Compacted.PENDING


def compact_now(*, actor: Actor, rewrite: bool = False) -> Compacted:
    require(actor, Permission.ADMINISTER)
    if would_stall_a_run():
        raise Conflict("A run is under way, and compacting would hold it up. Try again after it.")
    return Compacted.PENDING if connection.in_atomic_block else _compact(rewrite=rewrite)


def _compact(*, rewrite: bool = False) -> Compacted:
    """Compact now. `rewrite` matters on Postgres, where it locks each table in turn."""
    started_at, seq = timezone.now(), AuditEntry.objects.aggregate(last=Max("seq"))["last"] or 0
    result = _postgres(rewrite) if connection.vendor == "postgresql" else _sqlite()
    if result != Compacted.PENDING:
        times = {"started_at": started_at, "finished_at": timezone.now()}
        Round.objects.update_or_create(job=JOB, defaults=times | {"report": {"seq": seq}})
    return result


def _sqlite() -> Compacted:
    with connection.cursor() as cursor:
        # Until it is merged, the index keeps a deleted word, and a marker that repeats it.
        cursor.execute("INSERT INTO timetravel_words (timetravel_words) VALUES ('optimize')")
        cursor.execute("VACUUM")
        cursor.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        still_read = cursor.fetchone()[0]
    return Compacted.PENDING if still_read else Compacted.REWRITTEN


def _postgres(rewrite: bool) -> Compacted:
    with connection.cursor() as cursor:
        for table in _tables():
            # The planner's statistics hold sample values, which analysing replaces.
            cursor.execute(f"VACUUM ({'ANALYZE, FULL' if rewrite else 'ANALYZE'}) {table}")
        if rewrite:
            cursor.execute("VACUUM (FULL) pg_statistic")
    return Compacted.REWRITTEN if rewrite else Compacted.VACUUMED


def _tables() -> list[str]:
    names = connection.introspection.table_names()
    return [name for name in names if name.startswith("timetravel_") or name == "django_session"]


def archive_size() -> int:
    """The archive's size on disk, in bytes."""
    if connection.vendor == "postgresql":
        with connection.cursor() as cursor:
            cursor.execute(_POSTGRES_SIZE, [_tables()])
            return int(cursor.fetchone()[0])
    files = (Path(f"{connection.settings_dict['NAME']}{suffix}") for suffix in ("", "-wal"))
    return sum(file.stat().st_size for file in files if file.exists())
