from typing import Any

from timetravel.archive.history import ArchivedHistory
from timetravel.graphs.jobs import GraphSpec
from timetravel.models import Run, Thread


def request(run: Run, spec: GraphSpec) -> tuple[Any, ...]:
    """("rehearse", spec, job), or ("operate", spec, job, *where the store is)."""
    raise NotImplementedError


def release(run: Run, thread: Thread) -> None:
    raise NotImplementedError


def proven(run: Run, history: ArchivedHistory) -> str:
    raise NotImplementedError
