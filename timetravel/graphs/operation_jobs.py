"""What the executor asks of graph code for a live action. Importing this loads no graph."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from timetravel.formats.rows import Key

from .jobs import DecideJob


@dataclass(frozen=True, slots=True)
class Reply:
    """A tool message that the tool did not write."""

    call_id: str
    tool: str
    text: str
    failed: bool


@dataclass(frozen=True, slots=True)
class StandIn:
    """What one task gives in place of running: `replies` to its tool calls, or else a node's
    `update` in plain form, or its `error`. `path` is `formats.tasks.Task.path`."""

    key: Key
    path: str
    node: str
    field: str = ""  # the conversation that takes the replies
    replies: list[Reply] = dataclasses.field(default_factory=list)
    update: dict[str, Any] = dataclasses.field(default_factory=dict)
    goto: str = ""
    error: str = ""
    partial: bool = False  # the task still runs, for its calls that have no reply here


@dataclass(frozen=True, slots=True)
class Ending:
    """What the open tool calls are told when a run is ended: their reply, or else the `note`."""

    replies: list[Reply]
    note: str


@dataclass(frozen=True, slots=True)
class OperateJob:
    """`live` holds the rows at the live heads, and resumes them or saves edits to them.

    `becomes` holds the checkpoint whose copy is to be the live head, as if it were a thread's head:
    an earlier one with its edits and without its writes, or the last one of an experiment.
    """

    live: DecideJob
    becomes: DecideJob | None = None
    adopts: bool = False
    stand_ins: list[StandIn] = dataclasses.field(default_factory=list)
    ending: Ending | None = None
