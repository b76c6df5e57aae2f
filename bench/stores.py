"""Large stores for benchmarks: a small fleet of real threads, cloned by SQL."""

import sqlite3
import uuid
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import psycopg
import workload

FLEET = 100


@contextmanager
def database(server: str) -> Iterator[str]:
    name = f"bench_{uuid.uuid4().hex[:12]}"
    with psycopg.connect(server, autocommit=True) as admin:
        admin.execute(f"CREATE DATABASE {name}")
        try:
            yield urlsplit(server)._replace(path=f"/{name}").geturl()
        finally:
            admin.execute(f"DROP DATABASE {name} WITH (FORCE)")


def fill(store: str, checkpoints: int) -> tuple[int, int]:
    """Returns how many checkpoints the store then holds, and its size in bytes."""
    with workload.open_saver(store) as saver:
        workload.run(workload.build(saver), "fleet", FLEET, turns=3)
    if store.startswith("postgres"):
        return _clone_postgres(store, checkpoints)
    with closing(sqlite3.connect(store)) as db, db:
        count = db.execute("SELECT count(*) FROM checkpoints").fetchone()[0]
        copies = -(-checkpoints // count)
        for table in ("checkpoints", "writes"):
            names = [row[1] for row in db.execute(f"PRAGMA table_info({table})")]
            db.execute(f"CREATE TEMP TABLE seed_{table} AS SELECT * FROM {table}")
            for copy in range(1, copies):
                db.execute(_clone(table, names, copy))
    return count * copies, Path(store).stat().st_size


def _clone_postgres(url: str, checkpoints: int) -> tuple[int, int]:
    with psycopg.connect(url, autocommit=True) as db:
        count = db.execute("SELECT count(*) FROM checkpoints").fetchall()[0][0]
        copies = -(-checkpoints // count)
        for table in ("checkpoints", "checkpoint_blobs", "checkpoint_writes"):
            names = [column.name for column in db.execute(f"TABLE {table}").description or ()]
            db.execute(f"CREATE TEMP TABLE seed_{table} AS TABLE {table}")
            for copy in range(1, copies):
                db.execute(_clone(table, names, copy))
            db.execute(f"VACUUM ANALYZE {table}")
        size = db.execute("SELECT pg_database_size(current_database())").fetchall()[0][0]
    return count * copies, size


def _clone(table: str, names: list[str], copy: int) -> str:
    columns = [f"thread_id || '-{copy}'" if name == "thread_id" else name for name in names]
    return f"INSERT INTO {table} SELECT {', '.join(columns)} FROM seed_{table}"
