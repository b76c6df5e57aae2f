"""LangGraph's Postgres saver, on a database that belongs to somebody else."""

import re
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from typing import Any, TypeVar
from urllib.parse import unquote

import psycopg
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
)
from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from langgraph.checkpoint.serde.base import SerializerProtocol
from psycopg import AsyncConnection, AsyncCursor, sql
from psycopg.conninfo import conninfo_to_dict
from psycopg.rows import DictRow, dict_row

from timetravel.errors import Conflict, SourceError
from timetravel.formats.row_security import restricted, restriction_query
from timetravel.runner.checkpoints import Writes

from .stores import TRIM_WAIT_MS, TRIM_WORK_MS, Confirm

T = TypeVar("T")

CONNECT_SECONDS = 10
RIGHTS = {
    "checkpoints": ("SELECT", "INSERT", "UPDATE"),
    "checkpoint_blobs": ("SELECT", "INSERT"),
    "checkpoint_writes": ("SELECT", "INSERT", "UPDATE"),
}
COLUMNS = """
    SELECT attname::text AS name FROM pg_attribute
    WHERE attrelid = to_regclass(%s) AND attnum > 0 AND NOT attisdropped
"""
HAS_RIGHT = "SELECT 1 WHERE has_table_privilege(%s::text, %s::text)"
READ_ONLY = "SELECT 1 WHERE current_setting('transaction_read_only') = 'on'"


class _Link:
    """A connection that is opened again when it has dropped, as it may during a long node."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._connection: AsyncConnection[DictRow] | None = None

    async def connection(self) -> AsyncConnection[DictRow]:
        if self._connection is None or self._connection.closed:
            self._connection = await _connect(self._url)
        return self._connection

    async def close(self) -> None:
        if self._connection is not None:
            await self._connection.close()


class _Saver(AsyncPostgresSaver):
    """A saver whose every call is one transaction, so that it can go through a pooler."""

    link: _Link
    schema: str

    @asynccontextmanager
    async def _cursor(self, *, pipeline: bool = False) -> AsyncIterator[AsyncCursor[DictRow]]:
        async with self.lock:
            connection = await self.link.connection()
            async with connection.transaction(), connection.cursor(binary=True) as cursor:
                if self.schema:
                    statement = sql.SQL("SET LOCAL search_path TO {}")
                    await cursor.execute(statement.format(sql.Identifier(self.schema)))
                yield cursor

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        return await _twice(super().aget_tuple, config)

    async def aput(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        return await _twice(super().aput, config, checkpoint, metadata, new_versions)

    async def aput_writes(
        self, config: RunnableConfig, writes: Writes, task_id: str, task_path: str = ""
    ) -> None:
        await _twice(super().aput_writes, config, writes, task_id, task_path)


async def _twice(call: Callable[..., Awaitable[T]], *args: Any) -> T:
    """Retry once on a lost connection. A lost write would make a finished node run again."""
    try:
        return await call(*args)
    except psycopg.OperationalError:
        return await call(*args)


@asynccontextmanager
async def open_saver(
    url: str, schema: str, serde: SerializerProtocol
) -> AsyncIterator[AsyncPostgresSaver]:
    link = _Link(url)
    try:
        saver = _Saver(await link.connection(), serde=serde)
        saver.link, saver.schema = link, schema
        try:
            async with saver._cursor() as cursor:
                await _require_writable(cursor, schema)
        except psycopg.Error as error:
            raise SourceError(f"Cannot use the Postgres store: {_reason(error, url)}") from None
        yield saver
    finally:
        await link.close()


async def trim(saver: _Saver, thread_id: str, whole: bool, confirm: Confirm) -> None:
    """Delete or prune a thread. The check comes between the saver's statements and their commit."""
    try:
        connection = await saver.link.connection()
        async with connection.transaction():
            # The saver asks for this level too, which it could not change from within.
            await connection.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
            await connection.execute(f"SET LOCAL lock_timeout = {TRIM_WAIT_MS}")
            await connection.execute(f"SET LOCAL statement_timeout = {TRIM_WORK_MS}")
            await require_all_rows(connection.cursor(), saver.schema, ["DELETE"])
            await saver.aprune([thread_id], strategy="delete" if whole else "keep_latest")
            await confirm()
    except psycopg.errors.InsufficientPrivilege:
        raise SourceError(
            "The database role may not delete: grant it DELETE on checkpoints, "
            "checkpoint_blobs and checkpoint_writes."
        ) from None
    except (psycopg.errors.SerializationFailure, psycopg.errors.QueryCanceled):
        raise Conflict("The store was changing it, or took too long.") from None
    except psycopg.Error as error:
        cause = error.diag.message_primary or "the connection was lost"
        raise SourceError(f"Cannot delete from the store: {cause}.") from None


async def _connect(url: str) -> AsyncConnection[DictRow]:
    try:
        options: dict[str, Any] = {"connect_timeout": CONNECT_SECONDS, **conninfo_to_dict(url)}
    except psycopg.Error:
        raise SourceError("The Postgres URL is malformed: check its percent-encoding.") from None
    try:
        # PgBouncer in transaction mode cannot keep prepared statements.
        return await AsyncConnection.connect(
            autocommit=True, prepare_threshold=None, row_factory=dict_row, **options
        )
    except psycopg.Error as error:
        raise SourceError(f"Cannot connect to Postgres: {_reason(error, url)}") from None


async def _require_writable(cursor: AsyncCursor[DictRow], schema: str) -> None:
    async def ask(query: str, *values: str) -> list[DictRow]:
        return await (await cursor.execute(query, values)).fetchall()

    columns = {table: {row["name"] for row in await ask(COLUMNS, table)} for table in RIGHTS}
    if not all(columns.values()):
        place = f"the schema {schema!r}" if schema else "the role's search path"
        raise SourceError(f"There are no checkpoint tables in {place}: check the source's schema.")
    if "checkpoint_id" not in columns["checkpoints"]:
        raise SourceError(
            "The store was made by ShallowPostgresSaver, which cannot be written from here: "
            "continue the thread from its application."
        )
    if "task_path" not in columns["checkpoint_writes"]:
        raise SourceError(
            "The store has no task_path column: upgrade the application's "
            "langgraph-checkpoint-postgres, and run its setup()."
        )
    if await ask(READ_ONLY):
        raise SourceError("The database is read-only for this role: use one that may write to it.")
    for table, rights in RIGHTS.items():
        if missing := [right for right in rights if not await ask(HAS_RIGHT, table, right)]:
            raise SourceError(
                f"The database role lacks {' and '.join(missing)} on {table}: grant that, or use "
                "the application's role."
            )
    await require_all_rows(cursor, schema, ["SELECT", "INSERT", "UPDATE"])


async def require_all_rows(
    cursor: AsyncCursor[DictRow], schema: str, commands: Sequence[str]
) -> None:
    """Raise unless row-level security lets the role use these commands on every row."""
    await cursor.execute(restriction_query(schema, commands))
    if found := await cursor.fetchone():
        raise restricted(**found)


def _reason(error: psycopg.Error, url: str) -> str:
    """An error's text without the password, whose parts it may quote if that has "@" or "/"."""
    text = " ".join(str(error).split())
    login = url.partition("://")[2].rpartition("@")[0]
    passwords = [login.partition(":")[2], *re.findall(r"[?&]password=([^&]*)", url)]
    pieces = {piece for word in passwords for piece in (word, *re.split(r"[@/:?]", word)) if piece}
    for piece in sorted(pieces | set(map(unquote, pieces)), key=len, reverse=True):
        text = text.replace(piece, "***")
    return text
