"""The checkpoints whose `put` returned before their commit.

When `put` returns, LangGraph counts on two things: that no descendant is stored without that
checkpoint, and that its run would have been told of a failure. Both are kept from here.
"""

import copy
import threading
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import NamedTuple

Place = tuple[str, str, str]
# A failure is forgotten once its run has heard of it. Some runs end without asking.
_KEPT_FAILURES = 10_000


class _Failure(NamedTuple):
    commit: Future[None]
    version: object


class Rides:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._pending: dict[Place, Future[None]] = {}
        self._failed: dict[Place, _Failure] = {}

    def add(self, place: Place, newest_version: object, commit: Future[None]) -> None:
        self._pending[place] = commit
        commit.add_done_callback(partial(self._ended, place, newest_version))

    def _ended(self, place: Place, version: object, commit: Future[None]) -> None:
        if error := commit.exception():
            with suppress(Exception):
                error = copy.copy(error)  # without the traceback, which holds the rows
            (failed := Future[None]()).set_exception(error)
            with self._lock:
                self._failed[place] = _Failure(failed, version)
                if len(self._failed) > _KEPT_FAILURES:
                    del self._failed[next(iter(self._failed))]
        self._pending.pop(place, None)

    def commit_of(self, place: Place) -> Future[None] | None:
        """For a child to depend on. None if nothing is in doubt."""
        return self._pending.get(place) or self.forget(place)

    def forget(self, place: Place) -> Future[None] | None:
        """Also for a checkpoint that was read back: only the reply to its commit was lost."""
        if not self._failed:
            return None
        with self._lock:
            failure = self._failed.pop(place, None)
        return failure.commit if failure else None

    def check(self, version: object) -> None:
        """Raise what kept out the checkpoint whose newest version this is.

        LangGraph asks for the next version as a step ends, and so before another can start.
        """
        if self._failed:
            with self._lock:
                places = [
                    place for place, found in self._failed.items() if found.version == version
                ]
            for failed in filter(None, map(self.forget, places)):
                failed.result()
