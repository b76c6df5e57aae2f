from typing import Any

from .jobs import Gate, Outcome
from .loading import LoadedGraph
from .savers import OpenSaver


async def rehearse_operation(loaded: LoadedGraph, job: Any) -> Outcome:
    raise NotImplementedError


async def operate(loaded: LoadedGraph, job: Any, open_saver: OpenSaver, gate: Gate) -> Outcome:
    raise NotImplementedError
