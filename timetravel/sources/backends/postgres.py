"""Reading a PostgresSaver database. Every statement runs in a read-only transaction."""

import heapq
import re
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Any
from urllib.parse import quote, unquote

import psycopg
from psycopg import sql
from psycopg.conninfo import conninfo_to_dict

from timetravel.errors import Invalid, SourceError
from timetravel.formats.row_security import TABLES, restricted, restriction_query
from timetravel.formats.rows import OVERSIZE, CheckpointRow, Encoded, Row, WriteRow
from timetravel.formats.spans import MAX_VALUE_BYTES
from timetravel.models.kinds import Capabilities

from . import aegra_tables
from .base import Address, Backend, Cursor, Damaged, Gone, ScanRange, Store, row_order

# Transaction IDs wrap around, so a cursor this far behind can no longer be compared.
_MAX_GAP = 2**30
_PAGE_BYTES = 4 * 2**20
_TAIL_PAGES = 32
# SQLSTATE classes: a bad value, a value past a limit, and corrupt data.
_DAMAGE = ("22", "54", "XX")
# A failed connection has no SQLSTATE, so only its words tell.
_MISSING = re.compile(r'(database|schema|relation) ".*" does not exist')

LAYOUTS = """
SELECT n.nspname, c.relname, n.nspname = ANY(current_schemas(false)), array_agg(a.attname::text),
    has_table_privilege(c.oid, 'SELECT')
FROM pg_class c
JOIN pg_namespace n ON n.oid = c.relnamespace
JOIN pg_attribute a ON a.attrelid = c.oid AND a.attnum > 0 AND NOT a.attisdropped
WHERE c.relname = ANY(%s) AND c.relkind IN ('r', 'p')
GROUP BY n.nspname, c.relname, c.oid
ORDER BY array_position(current_schemas(false), n.nspname), n.nspname
"""
# A table gets a new file when it is restored, truncated or rewritten.
POSITION = """
SELECT pg_current_snapshot()::text, array_agg(c.relfilenode::bigint ORDER BY c.relname),
    json_object_agg(c.relname, pg_relation_size(c.oid) / current_setting('block_size')::int)
FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
WHERE n.nspname = %s AND c.relname = ANY(%s)
"""
CHANGED_THREADS = """
SELECT thread_id, sum(n)::int FROM (
    SELECT thread_id, 1 AS n FROM {checkpoints} WHERE {changed}
    UNION ALL SELECT thread_id, 0 FROM {writes} WHERE {changed} {aegra_changes}
) AS changed GROUP BY thread_id
"""
# New rows mostly land at a table's end, which Postgres 14 and later can read alone.
GLANCE = """
SELECT thread_id FROM {checkpoints} WHERE ctid >= {checkpoints_tail} AND {changed}
UNION SELECT thread_id FROM {writes} WHERE ctid >= {writes_tail} AND {changed}
UNION SELECT thread_id FROM {checkpoints} WHERE thread_id = ANY({threads}) AND {changed}
UNION SELECT thread_id FROM {writes} WHERE thread_id = ANY({threads}) AND {changed}
"""
# The lock comes first, so that no policy changes between the check and the read.
LOCK = "LOCK {checkpoints}, {blobs}, {writes} IN ACCESS SHARE MODE;"
CENSUS = "SELECT thread_id, count(*) FROM {checkpoints} GROUP BY thread_id"
CHECKPOINTS = """
SELECT c.thread_id, c.checkpoint_ns, {checkpoint_id}, {parent_id},
    convert_to(c.checkpoint::text, 'UTF8'), convert_to(c.metadata::text, 'UTF8'),
    b.channels, b.types, b.blobs
FROM (
    SELECT * FROM {checkpoints} WHERE thread_id = ANY({threads}) AND {changed}
    ORDER BY {order} OFFSET 0
) AS c, LATERAL (
    SELECT array_agg(channel) AS channels, array_agg({type}) AS types, array_agg({blob}) AS blobs
    FROM jsonb_each_text(
        CASE jsonb_typeof(c.checkpoint -> 'channel_versions')
        WHEN 'object' THEN c.checkpoint -> 'channel_versions' END
    ) AS v, LATERAL (
        SELECT * FROM {blobs} WHERE thread_id = c.thread_id AND checkpoint_ns = c.checkpoint_ns
        AND channel = v.key AND {same_version} LIMIT 1
    ) AS blob_row
) AS b
"""
WRITES = """
SELECT thread_id, checkpoint_ns, checkpoint_id, task_id, idx, {task_path}, channel, {type}, {blob}
FROM {writes} WHERE thread_id = ANY({threads}) AND {changed}
ORDER BY thread_id, checkpoint_ns, checkpoint_id
"""
_TOO_BIG = f"octet_length(blob) > {MAX_VALUE_BYTES}"
TYPE = f"CASE WHEN {_TOO_BIG} THEN '{OVERSIZE}' ELSE coalesce(type, '') END"
BLOB = f"""CASE WHEN {_TOO_BIG} THEN convert_to(octet_length(blob)::text, 'UTF8')
ELSE coalesce(blob, '') END"""


class PostgresBackend(Backend):
    kind = "postgres"
    capabilities = Capabilities(
        label="Postgres",
        synced=True,
        can_resume=True,
        saver="langgraph-checkpoint-postgres",
        can_verify=True,
        can_erase=True,
        can_trim=True,
        stores_nul=False,
    )
    address_help = "a postgresql:// URL"
    is_server = True

    def parse(self, text: str) -> Address | None:
        if not (scheme := re.match(r"(?i)postgres(ql)?(\+\w+)?://", text)):
            return None
        url = "postgresql://" + text[scheme.end() :]
        return Address(self, url, *_describe(url))

    def place(self, shown: str) -> str:
        return re.sub(r"(?<=//)[^@/]*@|:5432(?=/)", "", shown)

    def open(self, target: str, schema: str) -> Store:
        return PostgresStore(target, schema)


def _describe(url: str) -> tuple[str, str]:
    """The URL without its password and options, and the name of its database."""
    malformed = Invalid(
        "The Postgres URL is malformed. Write it as postgresql://USER:PASSWORD@HOST:PORT/DATABASE, "
        "with any @, /, # or % in the password percent-encoded.",
        field="address",
    )
    try:
        parts = {name: str(value) for name, value in conninfo_to_dict(url).items()}
    except (psycopg.Error, UnicodeError):
        raise malformed from None  # libpq's own message quotes the URL
    host, port, database = (parts.get(name, "") for name in ("host", "port", "dbname"))
    # An unescaped password spills into these, and would be shown with them.
    if "@" in host + database or not re.fullmatch(r"[\d,]*", port):
        raise malformed
    user = f"{quote(parts['user'])}@" if "user" in parts else ""
    shown = f"postgresql://{user}{host}{f':{port}' if port else ''}/{database}"
    return shown, database or parts.get("user", "postgres")


def _hide_password(message: str, url: str) -> str:
    """A message without the URL's password, which libpq gives away only by quoting the URL."""
    shown, _ = _describe(url)
    return message.replace(url, shown).replace(unquote(url), shown)


class PostgresStore(Store):
    """A reader of one schema's checkpoint tables.

    The cursor is the oldest transaction that was still open, which a slow one holds back.
    Nothing relies on session state or prepared statements, so PgBouncer may stand in between.
    """

    def __init__(self, url: str, schema: str = "") -> None:
        self._url = url
        self._names = count()
        # Each table's length in pages at the last full look, and the snapshot of the last look.
        self.tails: dict[str, int] = {}
        self._glanced = ""
        with self._errors("Cannot connect to"):
            self._db = psycopg.connect(
                url,
                prepare_threshold=None,
                connect_timeout=10,
                keepalives_idle=30,
                tcp_user_timeout=60_000,
                client_encoding="UTF8",
                fallback_application_name="timetravel",
            )
        self._db.read_only = True
        self._db.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
        try:
            with self._transaction():
                self._read_layout(schema)
                self._require_all_rows()
                self._db.execute(self._sql("SELECT FROM {checkpoints}, {blobs}, {writes} LIMIT 0"))
        except BaseException:
            self._db.close()
            raise

    @contextmanager
    def _errors(self, what: str = "Cannot read") -> Iterator[None]:
        try:
            yield
        except (psycopg.Error, UnicodeError) as error:
            cause = (str(error).strip().splitlines() or [type(error).__name__])[0]
            cause = cause.rpartition("FATAL:")[2].strip()
            damaged = (getattr(error, "sqlstate", None) or "").startswith(_DAMAGE)
            kind = Damaged if damaged else Gone if _MISSING.match(cause) else SourceError
            raise kind(_hide_password(f"{what} {self._url}: {cause}", self._url)) from None

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        with self._errors():
            try:
                yield
            finally:
                if not self._db.closed:
                    self._db.rollback()

    @contextmanager
    def _reading(self) -> Iterator[None]:
        """A transaction in which the role sees every row."""
        with self._transaction():
            self._require_all_rows()
            yield

    def _require_all_rows(self) -> None:
        results = self._db.execute(self._sql(LOCK) + restriction_query(self.schema, ["SELECT"]))
        results.nextset()
        if found := results.fetchone():
            raise restricted(*found)

    def _read_layout(self, wanted: str) -> None:
        columns: dict[str, dict[str, set[str]]] = {}
        on_path, readable = [], set()
        layouts = self._db.execute(LAYOUTS, [[*TABLES, *aegra_tables.COLUMNS]])
        for schema, table, visible, names, may_read in layouts:
            columns.setdefault(schema, {})[table] = set(names)
            if may_read:
                readable.add((schema, table))
            if visible:
                on_path.append(schema)
        stores = [
            schema
            for schema, tables in columns.items()
            if tables.keys() >= set(TABLES) and {"thread_id", "checkpoint"} <= tables["checkpoints"]
        ]
        usual = [schema for schema in on_path if schema in stores][:1] or stores
        found = [schema for schema in stores if schema == wanted] if wanted else usual
        if len(found) != 1:
            place = f"Schema {wanted!r}" if wanted else f"Database {self._db.info.dbname!r}"
            listed = ", ".join(stores)
            hint = f" Name one of the schemas that have them: {listed}." if stores else ""
            lack = "several sets of" if found else "no"
            kind = SourceError if found else Gone
            raise kind(f"{place} has {lack} LangGraph checkpoint tables.{hint}")
        self.schema = found[0]
        self.shallow = "checkpoint_id" not in columns[self.schema]["checkpoints"]
        self._has_task_path = "task_path" in columns[self.schema]["checkpoint_writes"]
        tables = columns[self.schema]
        self.owner = aegra_tables.NAME if aegra_tables.are_among(tables) else ""
        self._reads_aegra = bool(self.owner) and readable >= {
            (self.schema, table) for table in aegra_tables.COLUMNS
        }

    def _sql(self, template: str, since: int | None = None, threads: Sequence[str] = ()) -> Any:
        changed = f"age(xmin) <= age('{since % 2**32}'::xid)" if since is not None else "true"
        shallow = self.shallow
        own_id = "coalesce(c.checkpoint ->> 'id', '')" if shallow else "c.checkpoint_id"
        fragments = {
            "changed": changed,
            "checkpoint_id": own_id,
            "parent_id": "NULL::text" if shallow else "c.parent_checkpoint_id",
            "same_version": "true" if shallow else "version = v.value",
            "order": "thread_id, checkpoint_ns" + ("" if shallow else ", checkpoint_id"),
            "task_path": "task_path" if self._has_task_path else "''::text",
            "checkpoints_tail": self._tail("checkpoints"),
            "writes_tail": self._tail("checkpoint_writes"),
            "type": TYPE,
            "blob": BLOB,
        }
        changes = aegra_tables.CHANGES if self._reads_aegra and since is not None else ""
        return sql.SQL(template.replace("{aegra_changes}", changes)).format(
            aegra_threads=sql.Identifier(self.schema, "thread"),
            aegra_runs=sql.Identifier(self.schema, "runs"),
            checkpoints=sql.Identifier(self.schema, "checkpoints"),
            blobs=sql.Identifier(self.schema, "checkpoint_blobs"),
            writes=sql.Identifier(self.schema, "checkpoint_writes"),
            threads=sql.SQL("{}::text[]").format(sql.Literal(list(threads))),
            **{name: sql.SQL(text) for name, text in fragments.items()},
        )

    def _tail(self, table: str) -> str:
        return f"'({max(0, self.tails.get(table, 0) - _TAIL_PAGES)},0)'::tid"

    def identity(self) -> str:
        try:
            with self._transaction():
                query = "SELECT system_identifier, current_database() FROM pg_control_system()"
                cluster, database = self._db.execute(query).fetchall()[0]
        except SourceError:  # some hosted servers do not tell
            info = self._db.info
            cluster, database = f"{info.host}:{info.port}", info.dbname
        return f"postgres:{cluster}/{database}/{self.schema}"

    def server(self) -> str:
        try:
            with self._transaction():
                query = "SELECT extract(epoch FROM pg_postmaster_start_time())::text"
                return str(self._db.execute(query).fetchall()[0][0])
        except SourceError:
            return f"{self._db.info.host}:{self._db.info.port}"

    def close(self) -> None:
        self._db.close()

    def scan_range(self, cursor: Cursor) -> ScanRange:
        with self._transaction():
            found = self._db.execute(POSITION, [self.schema, list(TABLES)]).fetchall()
            snapshot, files, tails = found[0]
            self.tails, self._glanced = tails or {}, snapshot
            new = {"snapshot": snapshot, "files": files}
            if new == cursor:
                return ScanRange(None, cursor, unchanged=True)
            self._read_layout(self.schema)
        since, now = (int(text.split(":")[0]) for text in (cursor.get("snapshot", "0"), snapshot))
        valid = cursor.get("files") == files and 0 <= now - since < _MAX_GAP
        return ScanRange(since if valid else None, new)

    def was_replaced(self, old: Cursor, new: Cursor) -> bool:
        """Whether the tables have other files, or the server has gone back in its transactions."""
        then, now = (int(cursor.get("snapshot", "0").split(":")[0]) for cursor in (old, new))
        return old.get("files") != new["files"] or now < then

    def glance(self, running: Sequence[str]) -> list[str]:
        if not self._glanced or self._db.info.server_version < 140000:
            return []
        with self._transaction():
            before = self._glanced
            self._glanced = self._db.execute("SELECT pg_current_snapshot()::text").fetchall()[0][0]
            if before == self._glanced:
                return []
            # Rows that a policy hides here are only put off until the next scan, which checks.
            found = self._db.execute(self._sql(GLANCE, int(before.split(":")[0]), running))
            return [thread_id for (thread_id,) in found]

    def changed_threads(self, since: Any) -> Iterator[tuple[str, int]]:
        with self._reading():
            yield from self._db.execute(self._sql(CHANGED_THREADS, since))

    def census(self) -> Iterator[tuple[str, int]]:
        with self._reading():
            yield from self._db.execute(self._sql(CENSUS))

    def rows(self, thread_ids: Sequence[str], since: Any) -> Generator[Row, None, None]:
        with self._reading():
            checkpoints = self._paged(self._sql(CHECKPOINTS, since, thread_ids), _checkpoint)
            writes = self._paged(self._sql(WRITES, since, thread_ids), _write)
            yield from heapq.merge(checkpoints, writes, key=row_order)

    def outside_keys(self, thread_ids: Sequence[str]) -> dict[str, dict[str, Any]]:
        if not self._reads_aegra:
            return {}
        with self._transaction():
            found = self._db.execute(self._sql(aegra_tables.KEYS, None, thread_ids))
            return {thread_id: aegra_tables.keys_in(*parts) for thread_id, *parts in found}

    def breakpoints_of(self, run_id: str) -> dict[str, Any] | None:
        if not self._reads_aegra:
            return None
        with self._transaction():
            found = self._db.execute(self._sql(aegra_tables.BEHAVIOR), [run_id]).fetchone()
            return aegra_tables.breakpoints_in(found and found[0])

    def _paged(self, query: Any, build: Any) -> Iterator[Row]:
        """A query's rows. Each page is sized by the last, since a row can be megabytes."""
        name, size = f"timetravel_{next(self._names)}", 8
        self._db.execute(sql.SQL(f"DECLARE {name} NO SCROLL CURSOR FOR ") + query)
        while True:
            found = self._db.execute(f"FETCH {size} FROM {name}", binary=True).fetchall()
            page: list[Row] = list(map(build, found))
            yield from page
            if len(page) < size:
                return
            largest = max(row.size for row in page)
            size = max(1, min(size * 4, 500, _PAGE_BYTES // (largest + 1)))


def _checkpoint(found: tuple[Any, ...]) -> Row:
    thread_id, ns, checkpoint_id, parent_id, body, metadata, channels, types, blobs = found
    values = dict(zip(channels or (), map(Encoded, types or (), blobs or ()), strict=True))
    body, metadata = Encoded("jsonb", body), Encoded("jsonb", metadata)
    return CheckpointRow(thread_id, ns, checkpoint_id, parent_id or None, body, metadata, values)


def _write(found: tuple[Any, ...]) -> Row:
    thread_id, ns, checkpoint_id, task_id, idx, path, channel, codec, data = found
    return WriteRow(thread_id, ns, checkpoint_id, task_id, idx, path, channel, Encoded(codec, data))
