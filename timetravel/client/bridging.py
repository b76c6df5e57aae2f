"""Letting sync code use the async checks of `graphs`, on a saver that is only sync."""

import asyncio
import threading
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from contextlib import contextmanager
from typing import Any

from langgraph.checkpoint.base import CheckpointTuple

from timetravel.graphs.wrapping import WrappingSaver

Wait = Callable[[Coroutine[Any, Any, Any]], Any]


@contextmanager
def side_loop() -> Iterator[Wait]:
    """A loop in another thread, which serves a run's saves while the caller runs its nodes."""
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, name="timetravel-decision", daemon=True)
    thread.start()
    try:
        yield lambda call: asyncio.run_coroutine_threadsafe(call, loop).result()
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


class Awaitable(WrappingSaver):
    """The async interface over a saver's sync one."""

    async def aget_tuple(self, config: Any) -> CheckpointTuple | None:
        return await asyncio.to_thread(self._inner.get_tuple, config)

    async def alist(self, config: Any, **options: Any) -> AsyncIterator[CheckpointTuple]:
        for saved in await asyncio.to_thread(lambda: [*self._inner.list(config, **options)]):
            yield saved

    async def aget_delta_channel_history(self, **options: Any) -> Any:
        return await asyncio.to_thread(self._inner.get_delta_channel_history, **options)

    async def aput(self, *arguments: Any, **options: Any) -> Any:
        return await asyncio.to_thread(self._inner.put, *arguments, **options)

    async def aput_writes(self, *arguments: Any, **options: Any) -> None:
        await asyncio.to_thread(self._inner.put_writes, *arguments, **options)
