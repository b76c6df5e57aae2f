"""The saver with which the executor resumes a Checkpointer's thread."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from langgraph.checkpoint.serde.base import SerializerProtocol

from timetravel.errors import SourceError

from .saver import Checkpointer


@asynccontextmanager
async def open_for_run(
    source: str, lease: str, serde: SerializerProtocol
) -> AsyncIterator[Checkpointer]:
    """Graph code may have pointed this process at another database, even at a copy of ours."""
    with await asyncio.to_thread(Checkpointer, source, serde=serde) as saver:
        if not await saver.shares_archive_with(lease):
            raise SourceError(
                "The graph's process uses another archive than this server. Give both the same "
                "TIMETRAVEL_HOME, TIMETRAVEL_DATABASE_URL or Django database."
            )
        yield saver
