"""A custom checkpointer for an Agent Server: a SQLite file in the server's folder."""

from contextlib import asynccontextmanager

from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver


@asynccontextmanager
async def checkpointer():
    async with AsyncSqliteSaver.from_conn_string("checkpoints.sqlite") as saver:
        yield saver
