"""Opening a source's own saver. Opening and reading change nothing in the store."""

import asyncio
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from functools import partial
from pathlib import Path

from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

from .changes import Saver
from .postgres import open_postgres
from .sqlite import open_sqlite

OpenSaver = Callable[[SerializerProtocol], AbstractAsyncContextManager[Saver]]


def open_store(address: str, schema: str = "") -> OpenSaver:
    """For a SQLite path or a Postgres URL. A store that cannot be written raises on opening."""
    if address.startswith(("postgresql://", "postgres://")):
        return partial(open_postgres, address, schema)
    return partial(open_sqlite, Path(address))


def require_writable(address: str, schema: str = "") -> None:
    """Raises SourceError if a run could not write to the store. Nothing is written."""

    async def open_and_close() -> None:
        async with open_store(address, schema)(JsonPlusSerializer()):
            pass

    asyncio.run(open_and_close())
