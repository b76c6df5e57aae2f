"""Letting sync code use the async checks of `graphs`, on a saver that is only sync."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

from langgraph.checkpoint.base import CheckpointTuple

from timetravel.graphs.wrapping import WrappingSaver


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
