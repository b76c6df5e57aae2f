"""Large stores for benchmarks: a fleet of real threads, cloned by SQL.

A clone has its own thread ID and order ID, and never the needle. Its texts, times and checkpoint
IDs are those of its original, from which LangGraph derived the IDs of its tasks.
"""

import sqlite3
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from urllib.parse import urlsplit

import psycopg
import workload

FLEET = 100
# As long as the needle, since msgpack records the length of a text.
_NO_NEEDLE = workload.NEEDLE[::-1]
_HOLDS_TEXT = {"checkpoints": "checkpoint", "writes": "value"}


@contextmanager
def database(server: str, copy_of: str = "") -> Iterator[str]:
    name = f"bench_{uuid.uuid4().hex[:12]}"
    template = f"TEMPLATE {urlsplit(copy_of).path[1:]}" if copy_of else ""
    with psycopg.connect(server, autocommit=True) as admin:
        admin.execute(f"CREATE DATABASE {name} {template}")
        try:
            yield urlsplit(server)._replace(path=f"/{name}").geturl()
        finally:
            admin.execute(f"DROP DATABASE {name} WITH (FORCE)")


def write_fleet(store: str, threads: int) -> None:
    with workload.open_saver(store) as saver:
        workload.run(workload.build(saver), "fleet", threads, turns=3)


def count(store: str) -> int:
    """How many checkpoints it holds."""
    connect = psycopg.connect if store.startswith("postgres") else sqlite3.connect
    with closing(connect(store)) as db:
        return int(db.execute("SELECT count(*) FROM checkpoints").fetchall()[0][0])


def multiply(store: str, times: int) -> None:
    if store.startswith("postgres"):
        tables = ("checkpoints", "checkpoint_blobs", "checkpoint_writes")
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda table: _multiply_postgres(store, table, times), tables))
        return
    with closing(sqlite3.connect(store)) as db, db:
        needle, other = workload.NEEDLE.encode(), _NO_NEEDLE.encode()
        db.create_function("unneedled", 1, lambda data: data and data.replace(needle, other))
        for table, text in _HOLDS_TEXT.items():
            names = [row[1] for row in db.execute(f"PRAGMA table_info({table})")]
            db.execute(f"CREATE TEMP TABLE seed_{table} AS SELECT * FROM {table}")
            db.execute(f"UPDATE seed_{table} SET {text} = unneedled({text})")
            for copy in range(1, times):
                db.execute(_clone(table, names, copy, "BLOB"))


def _multiply_postgres(url: str, table: str, times: int) -> None:
    with psycopg.connect(url, autocommit=True) as db:
        names = [column.name for column in db.execute(f"TABLE {table} LIMIT 0").description or ()]
        db.execute(f"CREATE TEMP TABLE seed_{table} AS TABLE {table}")
        if "blob" in names:
            replaced = f"replace(encode(blob, 'escape'), '{workload.NEEDLE}', '{_NO_NEEDLE}')"
            db.execute(
                f"UPDATE seed_{table} SET blob = decode({replaced}, 'escape')"
                f" WHERE position('{workload.NEEDLE}' IN blob) > 0"
            )
        for copy in range(1, times):
            db.execute(_clone(table, names, copy, "jsonb"))
        db.execute(f"VACUUM ANALYZE {table}")


def _clone(table: str, names: list[str], copy: int, json_type: str) -> str:
    changed = {
        "thread_id": f"thread_id || '-{copy}'",
        "metadata": f"CAST(replace(CAST(metadata AS TEXT), 'ORD-', 'ORD-{copy}-') AS {json_type})",
    }
    columns = ", ".join(changed.get(name, name) for name in names)
    return f"INSERT INTO {table} SELECT {columns} FROM seed_{table}"


def fill(store: str, checkpoints: int, threads: int = FLEET) -> int:
    """Clone a fleet until the store has this many checkpoints. Returns how many it then has."""
    write_fleet(store, threads)
    times = -(-checkpoints // (each := count(store)))
    multiply(store, times)
    return each * times
