"""What the executor asks of graph code for a live action. Importing this loads no graph."""

from dataclasses import dataclass

from .jobs import DecideJob


@dataclass(frozen=True, slots=True)
class OperateJob:
    """`live` holds the rows at the live heads, and resumes them or saves edits to them.

    `becomes` holds the checkpoint whose copy is to be the live head, as if it were a thread's head:
    an earlier one with its edits and without its writes, or the last one of an experiment.
    """

    live: DecideJob
    becomes: DecideJob | None = None
    adopts: bool = False
