"""Timing a saver's saves and restores, in memory."""

import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from langgraph.checkpoint.base import CheckpointTuple

from timetravel.formats import measures
from timetravel.formats.measures import Readings, Tally

if TYPE_CHECKING:
    from timetravel.runner.protocol.jobs import Outcome

    from .stores import OpenSaver

Restored = CheckpointTuple | None


class Meter:
    """Tallies saves and restores. A cancelled call, or a read that finds nothing, is left out."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._readings: Readings = {}

    def note(self, name: str, began: float) -> None:
        seconds = time.perf_counter() - began
        with self._lock:
            if name not in self._readings:
                self._readings[name] = Tally()
            self._readings[name].time(seconds)

    def take(self) -> Readings:
        with self._lock:
            taken, self._readings = self._readings, {}
        return taken

    @contextmanager
    def _failing_as(self, name: str) -> Iterator[float]:
        began = time.perf_counter()
        try:
            yield began
        except Exception:
            self.note(name, began)
            raise

    @contextmanager
    def saving(self) -> Iterator[None]:
        with self._failing_as(measures.SAVE_FAILED) as began:
            yield
        self.note(measures.SAVE, began)

    @contextmanager
    def restoring(self) -> Iterator[Callable[[Restored], Restored]]:
        """Time a read. Pass its result through the function that this gives."""

        def found(saved: Restored) -> Restored:
            if saved is not None:
                self.note(measures.RESTORE, began)
            return saved

        with self._failing_as(measures.RESTORE_FAILED) as began:
            yield found


async def metered(
    work: "Callable[[OpenSaver], Awaitable[Outcome]]", open_saver: "OpenSaver"
) -> "Outcome":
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
