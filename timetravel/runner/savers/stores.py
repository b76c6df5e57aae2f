"""Opening a source's own saver, for a run or a trim. Opening and reading change nothing in it."""

import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from dataclasses import replace
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any, NamedTuple

from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

from timetravel.errors import Conflict, SourceError, first_line
from timetravel.formats import measures
from timetravel.runner.checkpoints import Saver
from timetravel.runner.protocol.jobs import Outcome
from timetravel.runner.protocol.messages import JobRequest, StoreAccess

from .meter import Meter

OpenSaver = Callable[[SerializerProtocol], AbstractAsyncContextManager[Saver]]
Confirm = Callable[[], Awaitable[None]]
# While a thread is trimmed the server has a lock in the archive, so a busy store is left for later.
TRIM_WAIT_MS, TRIM_WORK_MS = 2000, 8000


class _Kind(NamedTuple):
    """A kind of store. Its module here has `open_saver` and `trim`."""

    module: str
    package: str  # what an application installs to have its saver


_POSTGRES = _Kind("postgres", "langgraph-checkpoint-postgres")
_MONGODB = _Kind("mongodb", "langgraph-checkpoint-mongodb")
# By the scheme of a store's address.
_KINDS = {
    "": _Kind("sqlite", "langgraph-checkpoint-sqlite"),
    "postgresql": _POSTGRES,
    "postgres": _POSTGRES,
    "mongodb": _MONGODB,
    "mongodb+srv": _MONGODB,
}
SAVER_PACKAGES = tuple(dict.fromkeys(kind.package for kind in _KINDS.values()))


def open_store(address: str, schema: str = "") -> OpenSaver:
    """For a path or a URL. A store that cannot be written raises on opening."""
    return partial(_module_for(address).open_saver, address, schema)


def _module_for(address: str) -> ModuleType:
    """Imported only now, since an application has only the saver that it uses."""
    scheme, is_url, _ = address.partition("://")
    if (kind := _KINDS.get(scheme if is_url else "")) is None:
        raise SourceError("The runner has no saver for this kind of store.")
    try:
        return import_module(f"{__package__}.{kind.module}")
    except ImportError as error:
        raise SourceError(
            f"{sys.executable} cannot import the saver of {kind.package} ({first_line(error)}). "
            "Give the interpreter of the application that writes this store, with --python."
        ) from None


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
        assert isinstance(job.store, StoreAccess)
        await self.open(job)
        thread_id, whole = job.arguments
        try:
            await _module_for(job.store.address).trim(self._saver, thread_id, whole, confirm)
        except NotImplementedError:
            raise Conflict("Its saver refuses to trim it, as it does for a DeltaChannel.") from None
        except UnicodeError:
            raise Conflict("Its ID is not text that the saver can name.") from None
