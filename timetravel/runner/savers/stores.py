"""Opening a source's own saver, for a run or a trim. Opening and reading change nothing in it."""

import sqlite3
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import psycopg
from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

from timetravel.errors import Conflict, SourceError
from timetravel.formats import measures
from timetravel.runner.checkpoints import Saver
from timetravel.runner.protocol.jobs import Outcome
from timetravel.runner.protocol.messages import JobRequest, StoreAccess

from .meter import Meter
from .postgres import open_postgres, require_all_rows
from .sqlite import open_sqlite

OpenSaver = Callable[[SerializerProtocol], AbstractAsyncContextManager[Saver]]
Confirm = Callable[[], Awaitable[None]]
# The server has a lock in the archive meanwhile, so a busy store is left for later.
_WAIT_MS, _WORK_MS = 2000, 8000


def open_store(address: str, schema: str = "") -> OpenSaver:
    """For a SQLite path or a Postgres URL. A store that cannot be written raises on opening."""
    if address.startswith(("postgresql://", "postgres://")):
        return partial(open_postgres, address, schema)
    if "://" in address:  # never shown, since it may hold a password
        raise SourceError("The runner has no saver for this kind of store.")
    return partial(open_sqlite, Path(address))


async def metered(
    work: Callable[[OpenSaver], Awaitable[Outcome]], open_saver: OpenSaver
) -> Outcome:
    """Do a live job. Its outcome's `measures` tell how the store behaved."""
    meter = Meter()

    @asynccontextmanager
    async def opened(serde: Any) -> AsyncIterator[Any]:
        async with open_saver(serde) as saver:
            # A subclass, since LangGraph copies a saver, and asks it for more than the base has.
            saver.__class__ = _metered(type(saver), meter)
            yield saver

    outcome = await work(opened)
    taken = measures.dump(meter.take())
    return replace(outcome, details=outcome.details | {"measures": taken}) if taken else outcome


def _metered(kind: Any, meter: Meter) -> Any:
    class Metered(kind):  # type: ignore[misc]
        async def aput(self, *arguments: Any, **options: Any) -> Any:
            with meter.saving():
                return await super().aput(*arguments, **options)

        async def aget_tuple(self, *arguments: Any, **options: Any) -> Any:
            with meter.restoring() as found:
                return found(await super().aget_tuple(*arguments, **options))

    return Metered


class OpenedStore:
    """A store that stays open from one job to the next, until it is closed."""

    def __init__(self) -> None:
        self._stack = AsyncExitStack()
        self._access: StoreAccess | None = None
        self._saver: Any = None

    async def open(self, job: JobRequest) -> None:
        """Raises SourceError if a run could not write to the job's store. Nothing is written."""
        assert isinstance(job.store, StoreAccess)
        if job.store != self._access:
            await self.close()
            opening = open_store(job.store.address, job.store.schema)(JsonPlusSerializer())
            self._saver, self._access = await self._stack.enter_async_context(opening), job.store

    async def close(self) -> None:
        self._access = None
        await self._stack.aclose()

    async def trim(self, job: JobRequest, confirm: Confirm) -> None:
        """Delete a thread, or keep only its latest checkpoint. If `confirm` raises, do neither.

        `confirm` is called at a moment when another connection sees every row that is to go.
        """
        await self.open(job)
        thread_id, whole = job.arguments
        try:
            if isinstance(self._saver, AsyncSqliteSaver):
                assert whole, "SqliteSaver can only delete"
                await _from_sqlite(self._saver, thread_id, confirm)
            else:
                assert isinstance(self._saver, AsyncPostgresSaver), "its saver needs a branch here"
                await _from_postgres(self._saver, thread_id, whole, confirm)
        except NotImplementedError:
            raise Conflict("Its saver refuses to trim it, as it does for a DeltaChannel.") from None
        except UnicodeError:
            raise Conflict("Its ID is not text that the saver can name.") from None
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
        except sqlite3.Error as error:
            raise SourceError(f"Cannot delete from the store: {error}.") from None


async def _from_sqlite(saver: AsyncSqliteSaver, thread_id: str, confirm: Confirm) -> None:
    """The write lock keeps the application out from the check until the saver commits."""
    connection = saver.conn
    await connection.execute_fetchall(f"PRAGMA busy_timeout = {_WAIT_MS}")
    await connection.execute_fetchall("PRAGMA secure_delete = ON")
    await connection.execute("BEGIN IMMEDIATE")
    try:
        await confirm()
        await saver.adelete_thread(thread_id)
    finally:
        await connection.rollback()


async def _from_postgres(saver: Any, thread_id: str, whole: bool, confirm: Confirm) -> None:
    """The check comes between the saver's statements and their commit."""
    connection = await saver.link.connection()
    async with connection.transaction():
        # The saver asks for this level too, which it could not change from within.
        await connection.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
        await connection.execute(f"SET LOCAL lock_timeout = {_WAIT_MS}")
        await connection.execute(f"SET LOCAL statement_timeout = {_WORK_MS}")
        await require_all_rows(connection.cursor(), saver.schema, ["DELETE"])
        await saver.aprune([thread_id], strategy="delete" if whole else "keep_latest")
        await confirm()
