"""A thread as a factory is offered it, if it builds no graph without a thread's config.

Importing this loads no graph.
"""

from dataclasses import dataclass, field
from typing import Any, Protocol

from timetravel.formats.rows import CheckpointRow, WriteRow

from .jobs import Invocation, Stored


class ThreadJob(Invocation, Stored, Protocol):
    """A job with a thread's config values and its rows. Any such job can serve as a sample."""


@dataclass(frozen=True, slots=True)
class Sample:
    """A thread at its head."""

    thread_id: str
    metadata: dict[str, Any] = field(repr=False)
    checkpoints: list[CheckpointRow] = field(repr=False)
    writes: list[WriteRow] = field(repr=False)
    run_id: int = 0


@dataclass(frozen=True, slots=True)
class Unbuilt:
    """In place of a `GraphInfo`: the graph was imported, but its factory raised."""

    error: str
    traceback: str
