"""Opening a source's own saver. Opening and reading change nothing in the store."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from functools import partial
from pathlib import Path

from langgraph.checkpoint.serde.base import SerializerProtocol

from timetravel.runner.checkpoints import Saver

from .postgres import open_postgres
from .sqlite import open_sqlite

OpenSaver = Callable[[SerializerProtocol], AbstractAsyncContextManager[Saver]]


def open_store(address: str, schema: str = "") -> OpenSaver:
    """For a SQLite path or a Postgres URL. A store that cannot be written raises on opening."""
    if address.startswith(("postgresql://", "postgres://")):
        return partial(open_postgres, address, schema)
    return partial(open_sqlite, Path(address))
