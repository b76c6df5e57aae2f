"""How a node or a tool can tell which experiment it runs in. Importing this loads no graph."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class Ambient(Generic[T]):
    """A context variable that a thread started by a node, which inherits no context, also sees.

    That is safe because a process that runs experiments runs nothing else meanwhile.
    """

    def __init__(self, name: str) -> None:
        self._variable: ContextVar[T | None] = ContextVar(name, default=None)
        self._active: list[T] = []

    def get(self) -> T | None:
        return self._variable.get() or next(reversed(self._active), None)

    @contextmanager
    def using(self, value: T) -> Iterator[None]:
        token = self._variable.set(value)
        self._active.append(value)
        try:
            yield
        finally:
            self._active.remove(value)
            self._variable.reset(token)


@dataclass(frozen=True, slots=True)
class CurrentExperiment:
    name: str
    thread_id: str
    origin_thread_id: str  # of the real thread that it was forked from


experiment: Ambient[CurrentExperiment] = Ambient("timetravel_experiment")
# Set by `patches.TASK_HOOK`, for logging. On Python 3.10, `get_config` fails in an async run.
async_task_config: ContextVar[Mapping[str, Any] | None] = ContextVar(
    "timetravel_task_config", default=None
)


def current_experiment() -> CurrentExperiment | None:
    """The replay, fork or suite case that this code is running in. None in a real run."""
    return experiment.get()


def in_experiment() -> bool:
    return current_experiment() is not None
