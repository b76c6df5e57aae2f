"""Reading a SqliteSaver file. The saver itself is never used: it writes on a mere `list()`."""

import heapq
import os
import sqlite3
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import xxhash

from timetravel.errors import SourceError
from timetravel.formats.limits import MAX_VALUE_BYTES
from timetravel.formats.rows import OVERSIZE, CheckpointRow, Encoded, Row, WriteRow

from .stores import Cursor, Position, Store, row_order

# How far below the newest row each anchor lies.
_ANCHOR_DEPTHS = (0, 1, 2, 4, 8, 32, 128, 1024, 8192, 65536)
_CHECKPOINT_ID = ("checkpoint_id", "thread_ts")


class SqliteStore(Store):
    """The cursor is, for each table, a few rowids with a fingerprint of each one's row.

    A new or replaced row always gets a rowid above every row that survives, but rowids are used
    again after a delete. So reading continues from the highest anchor that is still intact.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._stamp = self._file_stamp()
        self._version: int | None = None
        self._last: Cursor | None = None
        with self._errors():
            self._db = self._connect()
            try:
                self._read_layout()
            except BaseException:
                self._db.close()
                raise

    def _file_stamp(self) -> tuple[int, int, int]:
        try:
            status = self.path.stat()
        except FileNotFoundError:
            raise SourceError(f"{self.path} does not exist.") from None
        except OSError as error:
            raise SourceError(f"{self.path} cannot be read: {error.strerror}.") from None
        if not self.path.is_file():
            raise SourceError(f"{self.path} is not a file. Name the SQLite file itself.")
        return status.st_ino, status.st_mtime_ns, status.st_size

    def _connect(self) -> sqlite3.Connection:
        # A WAL database needs side files even to be read. Where they cannot be made and there is
        # no log to miss, the file is read as it lies, and opened again when it changes.
        writable = os.access(self.path.parent, os.W_OK)
        self._frozen = not writable and not Path(f"{self.path}-wal").exists()
        address = f"{self.path.as_uri()}?mode=ro{'&immutable=1' if self._frozen else ''}"
        db = sqlite3.connect(address, uri=True, timeout=10, isolation_level=None)
        db.text_factory = lambda data: data.decode(errors="surrogateescape")
        db.execute("PRAGMA trusted_schema = OFF")
        return db

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            if "not a database" in str(error):
                raise SourceError(f"{self.path} is not a SQLite database.") from None
            raise SourceError(f"{self.path} cannot be read: {error}.") from None

    def _columns(self, table: str) -> set[str]:
        found = self._db.execute(
            "SELECT lower(c.name) FROM sqlite_master m, pragma_table_info(m.name) c"
            " WHERE m.type = 'table' AND m.name = ?",
            [table],
        )
        return {name for (name,) in found}

    def _read_layout(self) -> None:
        """Three layouts exist, and the saver adds `task_path` to old files while we read them."""
        points, writes = self._columns("checkpoints"), self._columns("writes")
        if not ({"thread_id", "checkpoint"} <= points and points & {*_CHECKPOINT_ID}):
            raise SourceError(self._why_no_store(points))

        def pick(columns: set[str], *names: str) -> str:
            return next((name for name in names if name in columns), "NULL")

        def text(columns: set[str], *names: str) -> str:
            return f"coalesce(CAST({pick(columns, *names)} AS TEXT), '')"

        def value(columns: set[str], name: str) -> str:
            data = f"coalesce(CAST({pick(columns, name)} AS BLOB), x'')"
            size = f"length({pick(columns, name)})"
            return f"CASE WHEN {size} > {MAX_VALUE_BYTES} THEN {size} ELSE {data} END"

        def keys(columns: set[str]) -> list[str]:
            names = (("thread_id",), ("checkpoint_ns",), _CHECKPOINT_ID)
            return [text(columns, *choices) for choices in names]

        def order(columns: set[str]) -> str:
            wanted = ("thread_id", "checkpoint_ns", pick(columns, *_CHECKPOINT_ID))
            return ", ".join(name for name in wanted if name in columns)

        self._select = {
            "checkpoints": [
                *keys(points),
                text(points, "parent_checkpoint_id", "parent_ts"),
                text(points, "type"),
                value(points, "checkpoint"),
                value(points, "metadata"),
            ]
        }
        self._order = {"checkpoints": order(points)}
        if {"thread_id", "task_id", "idx", "channel"} <= writes:
            self._select["writes"] = [
                *keys(writes),
                text(writes, "task_id"),
                "coalesce(CAST(idx AS INTEGER), 0)",
                *(text(writes, name) for name in ("task_path", "channel", "type")),
                value(writes, "value" if "value" in writes else "blob"),
            ]
            self._order["writes"] = order(writes)

    def _why_no_store(self, columns: set[str]) -> str:
        start = f"{self.path} is not a LangGraph checkpoint store"
        if columns:
            return f"{start}: its checkpoints table has other columns."
        if self._db.execute("SELECT count(*) FROM sqlite_master").fetchone()[0]:
            return f"{start}: it has no checkpoints table."
        return f"{start}: it has no tables. If it is a copy, copy {self.path.name}-wal with it."

    def identity(self) -> str:
        return f"sqlite:{self.path.resolve()}"

    def close(self) -> None:
        self._db.close()

    @contextmanager
    def _snapshot(self) -> Iterator[None]:
        with self._errors():
            self._db.execute("BEGIN")
            try:
                yield
            finally:
                self._db.rollback()

    def position(self, cursor: Cursor) -> Position:
        with self._errors():
            stamp = self._file_stamp()
            # A file copied over this one leaves the connection with pages of the old one.
            if stamp != self._stamp or (self._frozen and Path(f"{self.path}-wal").exists()):
                self._db.close()
                self._db, self._stamp, self._version = self._connect(), stamp, None
            version = self._db.execute("PRAGMA data_version").fetchone()[0]
        quiet = version == self._version and cursor == self._last
        if quiet:
            return Position(None, cursor, unchanged=True)
        with self._snapshot():
            self._read_layout()
            new: Cursor = {table: self._anchors(table) for table in self._select}
            since = {table: self._intact(table, cursor.get(table, [])) for table in self._select}
        new["file"] = stamp[0]
        self._version, self._last = version, new
        if cursor.get("file") != stamp[0] or not since["checkpoints"]:
            return Position(None, new)
        return Position(
            since, new, may_have_lost=since["checkpoints"] < cursor["checkpoints"][0][0]
        )

    def _fingerprint(self, table: str, at_most: int) -> list[Any] | None:
        columns = self._select[table]
        # A checkpoint's key is never used twice. A write's slot is, so its value counts too.
        columns = columns[:3] if table == "checkpoints" else columns
        row = self._db.execute(
            f"SELECT rowid, {', '.join(columns)} FROM {table} WHERE rowid <= ?"
            " ORDER BY rowid DESC LIMIT 1",
            [at_most],
        ).fetchone()
        return [row[0], xxhash.xxh3_64_hexdigest(ascii(row).encode())] if row else None

    def _anchors(self, table: str) -> list[list[Any]]:
        top = self._db.execute(f"SELECT coalesce(max(rowid), 0) FROM {table}").fetchone()[0]
        found = (self._fingerprint(table, top - depth) for depth in _ANCHOR_DEPTHS)
        return list(filter(None, found))

    def _intact(self, table: str, anchors: list[list[Any]]) -> int:
        intact = (anchor[0] for anchor in anchors if self._fingerprint(table, anchor[0]) == anchor)
        return int(next(intact, 0))

    def changed_threads(self, since: Any) -> Iterator[tuple[str, int]]:
        parts = [
            f"SELECT thread_id, {int(table == 'checkpoints')} AS n FROM {table}"
            + (f" NOT INDEXED WHERE rowid > {int(since.get(table, 0))}" if since else "")
            for table in self._select
        ]
        return self._counts(f"({' UNION ALL '.join(parts)})", "sum(n)")

    def census(self) -> Iterator[tuple[str, int]]:
        return self._counts("checkpoints", "count(*)")

    def _counts(self, table: str, count: str) -> Iterator[tuple[str, int]]:
        with self._errors():
            yield from self._db.execute(
                f"SELECT CAST(thread_id AS TEXT), {count} FROM {table}"
                " WHERE thread_id IS NOT NULL GROUP BY thread_id"
            )

    def rows(self, thread_ids: Sequence[str], since: Any) -> Generator[Row, None, None]:
        names = [thread_id.encode(errors="surrogateescape") for thread_id in thread_ids]
        marks = ", ".join(["CAST(? AS TEXT)"] * len(names))
        build = {"checkpoints": _checkpoint, "writes": _write}

        def read(table: str) -> Iterator[Row]:
            found = self._db.execute(
                f"SELECT {', '.join(self._select[table])} FROM {table}"
                f" WHERE thread_id IN ({marks}) AND +rowid > ? ORDER BY {self._order[table]}",
                [*names, since.get(table, 0) if since else -(2**63)],
            )
            return map(build[table], found)

        with self._snapshot():
            yield from heapq.merge(*map(read, self._select), key=row_order)


def _encoded(codec: str, data: bytes | int) -> Encoded:
    return Encoded(OVERSIZE, b"%d" % data) if isinstance(data, int) else Encoded(codec, data)


def _checkpoint(found: tuple[Any, ...]) -> Row:
    thread_id, ns, checkpoint_id, parent_id, codec, body, metadata = found
    return CheckpointRow(
        thread_id,
        ns,
        checkpoint_id,
        parent_id or None,
        _encoded(codec, body),
        _encoded("", metadata),
    )


def _write(found: tuple[Any, ...]) -> Row:
    thread_id, ns, checkpoint_id, task_id, idx, path, channel, codec, data = found
    return WriteRow(
        thread_id, ns, checkpoint_id, task_id, idx, path, channel, _encoded(codec, data)
    )
