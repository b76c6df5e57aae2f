"""Creating and upgrading the archive's tables when a command first needs them."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from django.core.management import call_command
from django.db import connection
from django.db.migrations.executor import MigrationExecutor
from filelock import FileLock

from timetravel.conf import make_home
from timetravel.errors import Invalid

_ADVISORY_LOCK = 0x74696D6574726176
# It takes the old file's place, so that nothing serves that or starts an empty archive there.
MOVED_NOTE = b"This archive was moved to Postgres. Set TIMETRAVEL_DATABASE_URL to its new place."


def _outdated() -> bool:
    executor = MigrationExecutor(connection)
    return bool(executor.migration_plan(executor.loader.graph.leaf_nodes()))


@contextmanager
def _alone() -> Iterator[None]:
    """Several processes may start at once, and on Postgres they need not share a folder."""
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
    small = (
        connection.vendor == "sqlite" and path.is_file() and path.stat().st_size == len(MOVED_NOTE)
    )
    return small and path.read_bytes() == MOVED_NOTE


def migrate_if_needed() -> None:
    if _moved():
        raise Invalid(MOVED_NOTE.decode())
    with FileLock(make_home() / "migrate.lock"), _alone():
        if _outdated():
            call_command("migrate", verbosity=0, interactive=False, skip_checks=True)
