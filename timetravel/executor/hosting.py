"""Keeping a child process ready, with its graphs loaded."""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from timetravel import conf
from timetravel.graphs.jobs import GraphInfo, GraphSpec, Sample, Unbuilt
from timetravel.graphs.snapshots import Snapshot

from .processes import Child, ChildDied


class GraphFailed(Exception):
    def __init__(self, message: str, traceback: str = "") -> None:
        super().__init__(message)
        self.traceback = traceback


class NeedsThread(GraphFailed):
    """The graph was imported, but its factory raised, and may do better with a thread's config."""


class Host:
    """One child process, replaced whenever it dies or has to be killed.

    Each child imports the application's code from `snapshot`, or with none from the disk.
    """

    def __init__(self, stopping: Callable[[], bool] = lambda: False) -> None:
        self._child: Child | None = None
        self._stopping = stopping
        self.snapshot: Snapshot | None = None

    @property
    def child(self) -> Child:
        if self._child is None or not self._child.alive:
            self.close()
            self._child = Child()
            if self.snapshot:
                with suppress(ChildDied):  # whoever sends it a job is told
                    self._child.send("pin", None, self.snapshot)
        return self._child

    def ask(self, verb: str, spec: GraphSpec | None, *arguments: Any) -> Any:
        """Run a job that writes nothing, and wait for its result."""
        limit = conf.current().load_timeout
        deadline, child = time.monotonic() + limit, self.child
        try:
            child.send(verb, spec, *arguments)
            while (message := child.receive(0.1)) is None:
                if time.monotonic() > deadline or self._stopping():
                    child.kill()
                    raise GraphFailed(f"It did not load within {limit:g} seconds.")
        except ChildDied as error:
            raise GraphFailed(str(error)) from None
        if message[0] == "raised":
            raise GraphFailed(*message[1:])
        return message[1]

    def describe(self, spec: GraphSpec, sample: Sample | None = None) -> GraphInfo:
        info: GraphInfo | Unbuilt = self.ask("describe", spec, sample)
        if isinstance(info, Unbuilt):
            raise NeedsThread(info.error, info.traceback)
        return info

    def imported(self) -> Snapshot | None:
        """What the present child has imported, if there is one."""
        if self._child is None or not self._child.alive:
            return None
        try:
            snapshot: Snapshot = self.ask("snapshot", None)
        except GraphFailed:
            return None
        return snapshot

    def close_if_outdated(self) -> None:
        """End a child that has imported a file which has changed since."""
        if (imported := self.imported()) and imported.changes():
            self.close()

    def use(self, snapshot: Snapshot | None) -> bool:
        """Run this code from now on, and say whether it is other code. Call it between jobs."""
        if snapshot is self.snapshot:
            return False
        self.close()
        self.snapshot = snapshot
        return True

    def close(self) -> None:
        if self._child:
            self._child.kill()
