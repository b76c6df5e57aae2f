"""Creating and upgrading the archive's tables, and moving a SQLite archive into Postgres."""

import sqlite3
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

from django.apps import apps
from django.core.management import call_command
from django.db import DatabaseError, connection, connections, transaction
from django.db.migrations.executor import MigrationExecutor
from django.db.models import AutoField
from filelock import FileLock

from timetravel.audit.events import SHELL, Event
from timetravel.audit.log import record
from timetravel.conf import make_home
from timetravel.errors import Conflict, Invalid, first_line
from timetravel.models import AuditEntry, Passage, Run, Source

from . import fulltext

_ADVISORY_LOCK = 0x74696D6574726176
# It takes the old file's place, so that nothing serves that or starts an empty archive there.
MOVED_NOTE = b"This archive was moved to Postgres. Set TIMETRAVEL_DATABASE_URL to its new place."
_OLD = "timetravel_old"
_PAGE = 500


def _outdated(executor: MigrationExecutor) -> bool:
    return bool(executor.migration_plan(executor.loader.graph.leaf_nodes()))


@contextmanager
def _alone() -> Iterator[None]:
    """Lock out other processes that start at once. On Postgres they need not share a folder."""
    if connection.vendor != "postgresql":
        yield
        return
    with connection.cursor() as cursor:
        cursor.execute("SELECT pg_advisory_lock(%s)", [_ADVISORY_LOCK])
        try:
            yield
        finally:
            cursor.execute("SELECT pg_advisory_unlock(%s)", [_ADVISORY_LOCK])


def _moved() -> bool:
    path = Path(connection.settings_dict["NAME"])
    # By its size first: closing a file that SQLite has open would drop this process's locks on it.
    is_file = connection.vendor == "sqlite" and path.is_file()
    return is_file and path.stat().st_size == len(MOVED_NOTE) and path.read_bytes() == MOVED_NOTE


def migrate_if_needed() -> None:
    if _moved():
        raise Invalid(MOVED_NOTE.decode())
    with FileLock(make_home() / "migrate.lock"), _alone():
        if _outdated(MigrationExecutor(connection)):
            call_command("migrate", verbosity=0, interactive=False, skip_checks=True)


def require_postgres() -> None:
    if connection.vendor != "postgresql":
        raise Invalid("Set TIMETRAVEL_DATABASE_URL to the Postgres database to move into.")


def move_archive(path: Path, progress: Callable[[int], object] = lambda rows: None) -> Path:
    """Copy a SQLite archive into the empty Postgres one, and return the old file's new path.

    If anything fails, both archives stay as they were.
    """
    from timetravel.audit.verification import export_lines, verify  # its ciphers are slow to load

    require_postgres()
    if AuditEntry.objects.exists() or Source.objects.exists():
        raise Conflict("The Postgres database already holds an archive. Move into an empty one.")
    kept = path.with_name(f"{path.name}.moved")
    if kept.exists():
        raise Conflict(f"{kept} is in the way. If it is from an earlier move, this is done.")
    with _opened_alone(path):
        with transaction.atomic():
            _copy_tables(progress)
            _index_passages()
            verify(export_lines())
            record(Event.ARCHIVE_MOVED, actor=SHELL, details={"from": "SQLite"})
        _execute(_OLD, "PRAGMA wal_checkpoint(TRUNCATE)")
        path.rename(kept)
        path.write_bytes(MOVED_NOTE)
    _execute("default", "ANALYZE")
    return kept


def _execute(alias: str, statement: str, *values: Any) -> list[Any]:
    with connections[alias].cursor() as cursor:
        cursor.execute(statement, values or None)
        return list(cursor.fetchall()) if cursor.description else []


@contextmanager
def _opened_alone(path: Path) -> Iterator[None]:
    """Open the old file under an exclusive lock, so that no server has it or can open it."""
    if not path.is_file():
        raise Invalid(f"{path} does not exist.")
    old = {"ENGINE": "django.db.backends.sqlite3", "NAME": path, "OPTIONS": {"timeout": 1}}
    connections.settings[_OLD] = connections.configure_settings({"default": old})["default"]
    try:
        _check(path)
        yield
    finally:
        connections[_OLD].close()
        del connections[_OLD], connections.settings[_OLD]


def _check(path: Path) -> None:
    try:
        for statement in ("PRAGMA locking_mode=EXCLUSIVE", "BEGIN EXCLUSIVE", "COMMIT"):
            _execute(_OLD, statement)
        tables = connections[_OLD].introspection.table_names()
    except DatabaseError as error:
        if getattr(error.__cause__, "sqlite_errorcode", 0) == sqlite3.SQLITE_BUSY:
            raise Conflict(
                f"{path} is in use. Stop the server, and whatever else uses it."
            ) from None
        raise Invalid(f"{path} cannot be read. {first_line(error)}") from None
    if AuditEntry._meta.db_table not in tables:
        raise Invalid(f"{path} is not a timetravel archive.")
    executor = MigrationExecutor(connections[_OLD])
    if _outdated(executor):
        raise Invalid(f"{path} is of an earlier release. First run `timetravel doctor` on it.")
    if set(executor.loader.applied_migrations or ()) - set(executor.loader.disk_migrations or ()):
        raise Invalid(f"{path} is of a later release. Upgrade timetravel.")
    if Run.objects.using(_OLD).filter(live=True, status=Run.Status.RUNNING).exists():
        raise Conflict(
            "A run is still marked as running. Serve the old archive until it has ended."
        )


def _copy_tables(progress: Callable[[int], object]) -> None:
    """Copy every row under its own key, since the audit trail and stored items refer to keys."""
    models = apps.get_models(include_auto_created=True)
    used = dict(_execute(_OLD, "SELECT name, seq FROM sqlite_sequence"))
    for model in models:
        table, rows = model._meta.db_table, model._base_manager
        if rows.exists():  # what the migrations put there
            _execute("default", f"DELETE FROM {connection.ops.quote_name(table)}")
        stored = rows.using(_OLD).order_by("pk").iterator(chunk_size=_PAGE)
        while page := list(islice(stored, _PAGE)):
            rows.using("default").bulk_create(page)
            progress(len(page))
        if rows.count() != rows.using(_OLD).count():
            raise Invalid(f"The rows of {table} were not all copied.")
        # Keys go on after the last ever used: an erased thread's key must never name another.
        if (last := used.get(table)) and isinstance(key := model._meta.pk, AutoField):
            statement = "SELECT setval(pg_get_serial_sequence(%s, %s), %s)"
            _execute("default", statement, table, key.column, last)


def _index_passages() -> None:
    last = 0
    while page := list(Passage.objects.filter(pk__gt=last).order_by("pk")[:_PAGE]):
        fulltext.index([(passage.pk, fulltext.text_of(passage)) for passage in page])
        last = page[-1].pk
