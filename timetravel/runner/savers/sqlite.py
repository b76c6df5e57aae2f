"""LangGraph's SQLite saver, on a file that belongs to somebody else."""

import os
import sqlite3
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

import aiosqlite
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

from timetravel.errors import SourceError
from timetravel.formats.sqlite_files import side_files_suit_owner
from timetravel.runner.checkpoints import Writes, only_control, place_of, write_rows

from .stores import TRIM_WAIT_MS, Confirm

BUSY_SECONDS = 30
INSERT_WITHOUT_PATH = """
    INSERT OR {} INTO writes
    (thread_id, checkpoint_ns, checkpoint_id, task_id, idx, channel, type, value)
    VALUES (?, ?, ?, ?, ?, ?, ?, ?)
"""


class _Saver(AsyncSqliteSaver):
    """A saver that alters no table. A new stock one adds a column to an older file as it reads."""

    async def setup(self) -> None:
        pass

    async def aput_writes(
        self, config: RunnableConfig, writes: Writes, task_id: str, task_path: str = ""
    ) -> None:
        # An older saver class knows no `task_path`, and so writes to either kind of table.
        if self._has_task_path or not hasattr(AsyncSqliteSaver, "_has_task_path"):
            await super().aput_writes(config, writes, task_id, task_path)
            return
        rows = [
            (*place_of(config), task_id, row.idx, row.channel, *row.value)
            for row in write_rows(self.serde, place_of(config), writes, task_id, "", ranked=False)
        ]
        statement = INSERT_WITHOUT_PATH.format("REPLACE" if only_control(writes) else "IGNORE")
        async with self.lock:
            await self.conn.executemany(statement, rows)
            await self.conn.commit()


@asynccontextmanager
async def open_saver(
    address: str, schema: str, serde: SerializerProtocol
) -> AsyncIterator[AsyncSqliteSaver]:
    path = Path(address).resolve()
    if not path.is_file():
        raise SourceError(f"There is no SQLite file at {path}: check the source's address.")
    if not (os.access(path, os.W_OK) and os.access(path.parent, os.W_OK)):
        raise SourceError(f"{path} is read-only: give write access to the file and its folder.")
    if not side_files_suit_owner(path):
        raise SourceError(
            f"Writing to {path} as this user would make -wal and -shm files that its owner cannot "
            "write to. Run timetravel as the owner, or give the file and its folder a group that "
            "both are in, with chmod g+w on the file and g+ws on the folder."
        )
    async with AsyncExitStack() as stack:
        try:
            connection = await stack.enter_async_context(
                aiosqlite.connect(f"{path.as_uri()}?mode=rw", uri=True, timeout=BUSY_SECONDS)
            )
            # A lock that never clears is better met before a node has run than after.
            await connection.execute("BEGIN IMMEDIATE")
            await connection.rollback()
            checkpoints = await _columns(connection, "checkpoints")
            writes = await _columns(connection, "writes")
        except sqlite3.Error as error:
            raise SourceError(f"Cannot write to {path}: {error}.") from None
        if "checkpoint_ns" not in checkpoints or "checkpoint_ns" not in writes:
            raise SourceError(f"{path} lacks the tables of a current LangGraph SQLite saver.")
        saver = _Saver(connection, serde=serde)
        saver._has_task_path = "task_path" in writes
        yield saver


async def _columns(connection: aiosqlite.Connection, table: str) -> set[str]:
    rows = await connection.execute_fetchall("SELECT name FROM pragma_table_info(?)", [table])
    return {name for (name,) in rows}


async def trim(saver: AsyncSqliteSaver, thread_id: str, whole: bool, confirm: Confirm) -> None:
    """Delete a thread. The write lock keeps the application out from the check to the commit."""
    assert whole, "SqliteSaver can only delete"
    connection = saver.conn
    try:
        await connection.execute_fetchall(f"PRAGMA busy_timeout = {TRIM_WAIT_MS}")
        await connection.execute_fetchall("PRAGMA secure_delete = ON")
        await connection.execute("BEGIN IMMEDIATE")
        try:
            await confirm()
            await saver.adelete_thread(thread_id)
        finally:
            await connection.rollback()
    except sqlite3.Error as error:
        raise SourceError(f"Cannot delete from the store: {error}.") from None
