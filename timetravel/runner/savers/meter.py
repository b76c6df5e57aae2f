"""Timing a saver's saves and restores, in memory."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from langgraph.checkpoint.base import CheckpointTuple

from timetravel.formats import measures
from timetravel.formats.measures import Readings, Tally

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
