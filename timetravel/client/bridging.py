"""Letting sync code use the async checks of `graphs`, on a saver that is only sync."""

import asyncio
import copy
import threading
from collections.abc import AsyncIterator, Callable, Collection, Coroutine, Iterator
from contextlib import contextmanager
from typing import Any, Self

from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple

from .reading import Saver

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


class Awaitable(BaseCheckpointSaver[Any]):
    """The async interface over a saver's sync one."""

    def __init__(self, inner: Saver) -> None:
        self._inner, self.serde = inner, inner.serde

    def with_allowlist(self, extra_allowlist: Collection[tuple[str, ...]]) -> Self:
        clone = copy.copy(self)
        clone._inner = self._inner.with_allowlist(extra_allowlist)
        clone.serde = clone._inner.serde
        return clone

    def get_next_version(self, current: Any, channel: None) -> Any:
        return self._inner.get_next_version(current, channel)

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
