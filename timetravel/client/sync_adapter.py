"""Using any saver from sync or from async code, whichever of the two interfaces it has."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import CheckpointTuple

from timetravel.runner.checkpoints import Saver
from timetravel.runner.savers.live import Histories, WrappingSaver

from .http import PushError

Take = Callable[[CheckpointTuple], None]
_USE_APUSH = "Use `await timetravel.client.apush(...)`, which reads it on its own event loop."
_READ_TIMEOUT = 120


class AsyncAdapter(WrappingSaver):
    """The async interface over a saver's sync one."""

    async def aget_tuple(self, config: Any) -> CheckpointTuple | None:
        return await asyncio.to_thread(self._inner.get_tuple, config)

    async def alist(self, config: Any, **options: Any) -> AsyncIterator[CheckpointTuple]:
        for saved in await asyncio.to_thread(lambda: [*self._inner.list(config, **options)]):
            yield saved

    async def aget_delta_channel_history(self, **options: Any) -> Histories:
        return await asyncio.to_thread(self._inner.get_delta_channel_history, **options)

    async def aput(self, *arguments: Any, **options: Any) -> Any:
        return await asyncio.to_thread(self._inner.put, *arguments, **options)

    async def aput_writes(self, *arguments: Any, **options: Any) -> None:
        await asyncio.to_thread(self._inner.put_writes, *arguments, **options)


def read(saver: Saver, thread_ids: Sequence[str] | None, take: Take) -> None:
    """Pass each checkpoint to `take`, and block. An async saver is read on another loop."""
    loop = getattr(saver, "loop", None)
    if not isinstance(loop, asyncio.AbstractEventLoop):
        try:
            return _read_sync(saver, thread_ids, take)
        except NotImplementedError:
            pass
    elif loop.is_running() and loop is not asyncio._get_running_loop():
        return asyncio.run_coroutine_threadsafe(_read_async(saver, thread_ids, take), loop).result()
    if isinstance(lock := getattr(saver, "lock", None), asyncio.Lock) and lock.locked():
        raise PushError(f"A task of this event loop is using the saver. {_USE_APUSH}")
    with ThreadPoolExecutor(1) as pool:
        try:
            return pool.submit(
                asyncio.run, _read_async(saver, thread_ids, take, _READ_TIMEOUT)
            ).result()
        except (RuntimeError, asyncio.TimeoutError) as error:
            raise PushError(f"The saver could not be read: {error!r}. {_USE_APUSH}") from error


async def aread(saver: Saver, thread_ids: Sequence[str] | None, take: Take) -> None:
    try:
        await _read_async(saver, thread_ids, take)
    except NotImplementedError:
        await asyncio.to_thread(_read_sync, saver, thread_ids, take)


def _configs(thread_ids: Sequence[str] | None) -> list[RunnableConfig | None]:
    if thread_ids is None:
        return [None]
    return [{"configurable": {"thread_id": thread_id}} for thread_id in thread_ids]


def _read_sync(saver: Saver, thread_ids: Sequence[str] | None, take: Take) -> None:
    for config in _configs(thread_ids):
        for saved in saver.list(config):
            take(saved)


async def _read_async(
    saver: Saver, thread_ids: Sequence[str] | None, take: Take, timeout: float | None = None
) -> None:
    """List through the async interface. `timeout` is for a saver that waits on a blocked loop."""
    for config in _configs(thread_ids):
        found = aiter(saver.alist(config))
        while True:
            saved = await asyncio.wait_for(anext(found, None), timeout)
            if saved is None:
                break
            take(saved)
