"""Reading a SqliteSaver file. The saver itself is never used: it writes on a mere `list()`."""

import heapq
import os
import re
import sqlite3
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from operator import methodcaller
from pathlib import Path
from typing import Any, TypeVar

import xxhash

from timetravel.errors import SourceError
from timetravel.formats.rows import OVERSIZE, CheckpointRow, Encoded, Row, WriteRow
from timetravel.formats.spans import MAX_VALUE_BYTES
from timetravel.formats.sqlite_files import is_ours_alone, side_files_kept, side_files_suit_owner
from timetravel.models.kinds import Capabilities

from .base import Address, Backend, Cursor, Damaged, Disturbed, Gone, ScanRange, Store, row_order

T = TypeVar("T")

# How far below the newest row each anchor lies.
_ANCHOR_DEPTHS = (0, 1, 2, 4, 8, 32, 128, 1024, 8192, 65536)
_CHECKPOINT_ID = ("checkpoint_id", "thread_ts")
# A commit can become visible after its last change to the files, so they are not trusted at once.
_COMMIT_DELAY_SECONDS = 2
_RECHECK_SECONDS = 5
_BUSY_SECONDS = 10
_TRIES = 20
_INDEX_NOT_READY = ("SQLITE_READONLY_RECOVERY", "SQLITE_READONLY_CANTINIT")


class SqliteBackend(Backend):
    kind = "sqlite"
    capabilities = Capabilities(
        label="SQLite",
        synced=True,
        can_resume=True,
        saver="langgraph-checkpoint-sqlite",
        can_verify=True,
        can_erase=True,
    )
    address_help = "a SQLite path"
    is_server = False

    def parse(self, text: str) -> Address | None:
        text = re.sub(r"(?i)^sqlite(\+\w+)?:///", "", text)
        if "://" in text or re.search(r"\bpassword\s*=", text):
            return None
        path = Path(text).expanduser().absolute()
        return Address(self, str(path), str(path), path.stem)

    def open(self, target: str, schema: str) -> Store:
        return SqliteStore(Path(target))


class SqliteStore(Store):
    """A reader of one SQLite file.

    The cursor is, for each table, a few rowids with a fingerprint of each one's row. A new or
    replaced row always gets a rowid above every row that survives, but rowids are used again after
    a delete. So reading continues from the highest anchor that is still intact.

    No connection is kept between reads. One that was would stop an application that exits from
    folding its log into the file, and the stale log would corrupt a backup copied over it.

    Where another user may write to the file, no side file is made. While it has none, no
    application has it open, and it is read as it lies.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._stamps: tuple[object, ...] = ()
        self._changed_at = self._looked_at = 0.0
        self._last: Cursor | None = None
        self._read(self._read_layout)

    def _file_stamp(self) -> tuple[int, int, int]:
        try:
            status = self.path.stat()
        except FileNotFoundError:
            raise Gone(f"{self.path} does not exist.") from None
        except OSError as error:
            raise SourceError(f"{self.path} cannot be read: {error.strerror}.") from None
        if not self.path.is_file():
            raise SourceError(f"{self.path} is not a file. Name the SQLite file itself.")
        return status.st_ino, status.st_mtime_ns, status.st_size

    def _log_stamp(self) -> tuple[int, int] | None:
        with suppress(OSError):
            status = os.stat(f"{self.path.resolve()}-wal")
            return (status.st_mtime_ns, status.st_size) if status.st_size else None
        return None

    def _must_read_as_it_lies(self, path: Path) -> bool:
        """Whether a database in WAL mode lacks side files that SQLite would make to read it."""
        log, index = Path(f"{path}-wal"), Path(f"{path}-shm")
        empty = self._log_stamp() is None
        if log.exists() and index.exists():
            return False
        if not empty and not side_files_suit_owner(path):
            raise SourceError(
                f"{log} cannot be read without {index.name}, which the file's owner must make. "
                "Start the application, or run timetravel as that user."
            )
        return empty

    def _connect(self, path: Path, *, as_it_lies: bool) -> sqlite3.Connection:
        address = f"{path.as_uri()}?mode=ro{'&immutable=1' if as_it_lies else ''}"
        db = sqlite3.connect(address, uri=True, timeout=_BUSY_SECONDS, isolation_level=None)
        db.text_factory = methodcaller("decode", "utf-8", "surrogateescape")
        db.execute("PRAGMA trusted_schema = OFF")
        return db

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            if "not a database" in str(error):
                raise SourceError(f"{self.path} is not a SQLite database.") from None
            kind: type[SourceError] = Damaged if "malformed" in str(error) else SourceError
            # A reader that may not write to the log's index must wait for a writer to set it up.
            if getattr(error, "sqlite_errorname", "") in _INDEX_NOT_READY:
                kind = Disturbed
            raise kind(f"{self.path} cannot be read: {error}.") from None
        except OSError as error:
            raise SourceError(f"{self.path} cannot be read: {error.strerror or error}.") from None

    def _columns(self, table: str) -> set[str]:
        found = self._db.execute(
            "SELECT lower(c.name) FROM sqlite_master m, pragma_table_info(m.name) c"
            " WHERE m.type = 'table' AND m.name = ?",
            [table],
        )
        return {name for (name,) in found}

    def _read_layout(self) -> None:
        """Find which of the three layouts the file has. The saver may add `task_path` any time."""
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

    @contextmanager
    def _snapshot(self) -> Iterator[tuple[sqlite3.Connection, Callable[[], None]]]:
        """A connection, and a check to call before anything that was read from it is used."""
        self._file_stamp()
        with self._errors(), ExitStack() as stack:
            path, stamp = self.path.resolve(), None
            shared = not is_ours_alone(path)
            if shared and stack.enter_context(side_files_kept(path, _BUSY_SECONDS)):
                before = self._file_stamp()
                stamp = before if self._must_read_as_it_lies(path) else None

            def check() -> None:
                if stamp and stamp != self._file_stamp():
                    raise Disturbed(f"{self.path} changed while it was read.")

            db = stack.enter_context(closing(self._connect(path, as_it_lies=bool(stamp))))
            try:
                db.execute("BEGIN")
                yield db, check
            except (sqlite3.Error, SourceError):
                check()  # a page from after the change looks like damage
                raise
            check()

    def _read(self, look: Callable[[], T]) -> T:
        """Call `look` with `_db` on a snapshot, and again if that was disturbed."""

        def once() -> T:
            with self._snapshot() as (self._db, _):
                return look()

        for _ in range(_TRIES):
            with suppress(Disturbed):
                return once()
            time.sleep(0.01)
        return once()

    def scan_range(self, cursor: Cursor) -> ScanRange:
        stamp, now = self._file_stamp(), time.monotonic()
        stamps = stamp, self._log_stamp()
        quiet = stamps == self._stamps and cursor == self._last
        if stamps != self._stamps:
            self._stamps, self._changed_at, self._last = stamps, now, None
        trusted = self._looked_at > self._changed_at + _COMMIT_DELAY_SECONDS
        if quiet and trusted and now < self._looked_at + _RECHECK_SECONDS:
            return ScanRange(None, cursor, unchanged=True)
        new, since, lost, schema = self._read(partial(self._compare, cursor))
        new |= {"file": stamp[0], "written": [stamp[1], schema]}
        self._looked_at, self._last = now, new
        if quiet and new == cursor:
            return ScanRange(None, cursor, unchanged=True)
        if cursor.get("file") != stamp[0] or not since["checkpoints"]:
            return ScanRange(None, new)
        older = lost and cursor.get("written") != new["written"]
        return ScanRange(since, new, may_have_lost=lost, may_be_older=older)

    def _compare(self, cursor: Cursor) -> tuple[Cursor, dict[str, int], bool, int]:
        """New anchors, the old ones' highest intact rowids, any loss, and the schema's version."""
        self._read_layout()
        new: Cursor = {table: self._anchors(table) for table in self._select}
        since = {table: self._intact(table, cursor.get(table, [])) for table in self._select}
        lost = any(self._lost_top(table, cursor.get(table, [])) for table in self._select)
        # A copy changes the file's time, and SQLite's own restore its schema version.
        return new, since, lost, self._db.execute("PRAGMA schema_version").fetchone()[0]

    def was_replaced(self, old: Cursor, new: Cursor) -> bool:
        """Whether it is another file, or its schema's version moved, as in a restore or VACUUM."""
        schema = new["written"][1]
        return bool(old.get("file") != new["file"] or old.get("written", [0, schema])[1] != schema)

    def _lost_top(self, table: str, anchors: list[list[Any]]) -> bool:
        """Whether the row that was newest is gone, and not just replaced by a newer one."""
        if not anchors or (found := self._fingerprint(table, anchors[0][0])) == anchors[0]:
            return False
        return self._top(table) <= anchors[0][0] or bool(found and found[0] == anchors[0][0])

    def _top(self, table: str) -> int:
        return int(self._db.execute(f"SELECT coalesce(max(rowid), 0) FROM {table}").fetchone()[0])

    def _fingerprint(self, table: str, at_most: int) -> list[Any] | None:
        columns = self._select[table]
        # A checkpoint's key is never used twice. A write's slot is, so its value counts too.
        columns = columns[:3] if table == "checkpoints" else columns
        where = f"FROM {table} WHERE rowid <= ? ORDER BY rowid DESC LIMIT 1"
        try:
            query = f"SELECT rowid, {', '.join(columns)} {where}"
            row = self._db.execute(query, [at_most]).fetchone()
        except sqlite3.DatabaseError:  # a damaged value is reported when its thread is read
            row = self._db.execute(f"SELECT rowid {where}", [at_most]).fetchone()
        return [row[0], xxhash.xxh3_64_hexdigest(ascii(row).encode())] if row else None

    def _anchors(self, table: str) -> list[list[Any]]:
        top = self._top(table)
        found = (self._fingerprint(table, top - depth) for depth in _ANCHOR_DEPTHS)
        return list(filter(None, found))

    def _intact(self, table: str, anchors: list[list[Any]]) -> int:
        intact = (anchor[0] for anchor in anchors if self._fingerprint(table, anchor[0]) == anchor)
        return int(next(intact, 0))

    def changed_threads(self, since: Any) -> Iterator[tuple[str, int]]:
        parts = [
            f"SELECT thread_id, {1 if table == 'checkpoints' else 0} AS n FROM {table}"
            + (f" NOT INDEXED WHERE rowid > {int(since.get(table, 0))}" if since else "")
            for table in self._select
        ]
        return self._counts(f"({' UNION ALL '.join(parts)})", "sum(n)")

    def census(self) -> Iterator[tuple[str, int]]:
        return self._counts("checkpoints", "count(*)")

    def _counts(self, table: str, count: str) -> Iterator[tuple[str, int]]:
        query = (
            f"SELECT CAST(thread_id AS TEXT), {count} FROM {table}"
            " WHERE thread_id IS NOT NULL GROUP BY thread_id"
        )
        yield from self._read(lambda: self._db.execute(query).fetchall())

    def rows(self, thread_ids: Sequence[str], since: Any) -> Generator[Row, None, None]:
        names = [thread_id.encode(errors="surrogateescape") for thread_id in thread_ids]
        marks = ", ".join(f"CAST(?{n} AS TEXT), ?{n}" for n in range(2, len(names) + 2))
        build = {"checkpoints": _checkpoint, "writes": _write}

        def read(table: str) -> Iterator[Row]:
            found = db.execute(
                f"SELECT {', '.join(self._select[table])} FROM {table}"
                f" WHERE thread_id IN ({marks}) AND +rowid > ?1 ORDER BY {self._order[table]}",
                [since.get(table, 0) if since else -(2**63), *names],
            )
            return map(build[table], found)

        with self._snapshot() as (db, check):
            for row in heapq.merge(*map(read, self._select), key=row_order):
                check()
                yield row


def _encoded(codec: str, data: bytes | int) -> Encoded:
    return Encoded(OVERSIZE, b"%d" % data) if isinstance(data, int) else Encoded(codec, data)


def _checkpoint(found: tuple[Any, ...]) -> Row:
    thread_id, ns, checkpoint_id, parent_id, codec, body, metadata = found
    body, metadata = _encoded(codec, body), _encoded("", metadata)
    return CheckpointRow(thread_id, ns, checkpoint_id, parent_id or None, body, metadata)


def _write(found: tuple[Any, ...]) -> Row:
    thread_id, ns, checkpoint_id, task_id, idx, path, channel, codec, data = found
    value = _encoded(codec, data)
    return WriteRow(thread_id, ns, checkpoint_id, task_id, idx, path, channel, value)
