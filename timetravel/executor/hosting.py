"""Keeping a child process ready, with its graphs loaded."""

import time
from collections.abc import Callable
from typing import Any

from timetravel import conf
from timetravel.graphs.jobs import GraphInfo, GraphSpec

from .processes import Child, ChildDied


class GraphFailed(Exception):
    def __init__(self, message: str, traceback: str = "") -> None:
        super().__init__(message)
        self.traceback = traceback


class Host:
    """One child process, replaced whenever it dies or has to be killed."""

    def __init__(self, stopping: Callable[[], bool] = lambda: False) -> None:
        self._child: Child | None = None
        self._stopping = stopping

    @property
    def child(self) -> Child:
        if self._child is None or not self._child.alive:
            self.close()
            self._child = Child()
        return self._child

    def ask(self, verb: str, spec: GraphSpec, *arguments: Any) -> Any:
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

    def describe(self, spec: GraphSpec) -> GraphInfo:
        info: GraphInfo = self.ask("describe", spec)
        return info

    def close(self) -> None:
        if self._child:
            self._child.kill()
