"""The jobs that describe a graph or change a live thread, and their results."""

import dataclasses
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, fields
from typing import Any, Literal, Protocol

from timetravel.errors import Invalid
from timetravel.formats import wire
from timetravel.formats.rows import CheckpointRow, Key, WriteRow
from timetravel.formats.status import Question
from timetravel.formats.store_claims import Claimant
from timetravel.formats.tool_calls import Toolbox

from .setup import NodeInfo


@dataclass(frozen=True, slots=True)
class GraphSpec:
    """Where a graph's code is. `target` and `context_hook` are "file.py:attr" or "module:attr"."""

    name: str
    target: str
    root: str  # the folder that relative paths start from
    dependencies: tuple[str, ...] = ()  # more folders to import from
    env: dict[str, str] = field(default_factory=dict, repr=False)
    context_hook: str = ""
    invoke: Literal["", "sync", "async"] = ""  # overrules what follows from the graph's parts
    python: str = ""  # the interpreter's absolute path. Empty stands for timetravel's own.


@dataclass(frozen=True, slots=True)
class FieldInfo:
    """A state field. `schema` is self-contained JSON Schema, and empty where the type has none."""

    schema: dict[str, Any]
    type: str  # as a person would write it: "float", "list[str]", "Decimal | None"
    reducer: str = ""
    messages: bool = False


@dataclass(frozen=True, slots=True)
class LevelInfo:
    """A graph or one of its subgraphs. A breakpoint list may be ["*"]."""

    nodes: list[str]
    edges: list[tuple[str, str, bool]]  # source, target, and whether it is conditional
    before: list[str]
    after: list[str]
    fields: dict[str, FieldInfo]
    tool_nodes: list[str] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class GraphInfo:
    """What pages know of a graph. In `levels`, "" is the root, and "middle|inner" a subgraph."""

    levels: dict[str, LevelInfo]
    agent_name: str = ""  # what the graph puts into metadata as `lc_agent_name`
    required_context: list[str] = field(default_factory=list)
    has_hook: bool = False
    invoke: str = ""  # "sync" or "async"
    context_fields: list[str] = field(default_factory=list)
    context_defaults: dict[str, str] = field(default_factory=dict)  # of optional fields, in words
    preset_context: list[str] = field(default_factory=list)  # what the graph's own config supplies
    nodes: dict[str, NodeInfo] = field(default_factory=dict)  # by path, with the tasks found
    guarded_nodes: list[str] = field(default_factory=list)  # by path, where the code marks them
    tools: dict[str, bool] = field(default_factory=dict)  # those found, and if marked as safe
    toolboxes: list[Toolbox[dict[str, Any]]] = field(default_factory=list)  # argument schemas
    code: dict[str, Any] = field(default_factory=dict)  # see `source_files.code_version`


@dataclass(frozen=True, slots=True)
class Pause:
    """The question or breakpoint that was reviewed.

    `task_path` is `formats.tasks.Task.path`, and `digest` is `formats.tasks.Interrupt.digest`.
    """

    kind: Literal["interrupt", "breakpoint"]
    ns: str
    checkpoint_id: str
    node: str
    task_id: str = ""
    task_path: str = ""
    interrupt_id: str = ""
    number: int = 0
    digest: str = ""
    crashed: bool = False  # an answer is stored, and the node raised after it

    @classmethod
    def at_question(cls, question: Question, node: str) -> "Pause":
        return cls(
            "interrupt",
            *question.key,
            node,
            task_id=question.task.id or "",
            task_path=question.task.path,
            interrupt_id=question.interrupt.id or "",
            number=question.number,
            digest=question.interrupt.digest,
            crashed=question.crashed,
        )


@dataclass(frozen=True, slots=True)
class LiveJob:
    """A change to a live thread: a decision, part of a live action, or the preview of either.

    `at` is the pause that was reviewed or, where nothing is decided, just the head to act on.
    `checkpoints` holds the live heads, the root's first, and the ancestors that their DeltaChannel
    values need; `writes` holds the writes of them all. `heads` maps each namespace that the run
    is waiting in to its head. `edits` maps fields to whole values in `formats.values.plain` form,
    and `argument_edits` does the same for the argument of the paused Send.
    """

    run_id: int
    thread_id: str
    at: Pause | Key
    heads: dict[str, str]
    checkpoints: list[CheckpointRow] = field(repr=False)
    writes: list[WriteRow] = field(repr=False)
    metadata: dict[str, Any] = field(repr=False)  # the application's config values in this turn
    action: Literal["resume", "save", "reject"] = "resume"
    answer: Any = None
    edits: dict[str, Any] = field(default_factory=dict)
    argument_edits: dict[str, Any] = field(default_factory=dict)
    # Breakpoints that the application passes with each call, so the graph does not know them.
    interrupt_before: list[str] = field(default_factory=list)
    interrupt_after: list[str] = field(default_factory=list)
    context_defaults: list[str] = field(default_factory=list)  # fields that may be left out

    @property
    def key(self) -> Key:
        return Key(self.at.ns, self.at.checkpoint_id)


@dataclass(frozen=True, slots=True)
class Rehearsal:
    """What a decision would leave, before any node runs. Values are in plain form."""

    edited: dict[str, Any]  # each edited field, as it reads back
    next: list[str]
    notes: list[str]


@dataclass(frozen=True, slots=True)
class Outcome:
    """How a live job, or its preview, ended.

    `refused` promises that no node ran, and that nothing but a store claim was written.
    `stopped` means that the run ended between two steps because it was asked to.
    """

    status: Literal["succeeded", "failed", "refused", "stopped"]
    error: str = ""
    traceback: str = ""
    field: str = ""  # for a refusal: "answer", or "edits.NAME", if one of those is at fault
    rehearsal: Rehearsal | None = None
    warnings: tuple[str, ...] = ()
    details: dict[str, Any] = dataclasses.field(default_factory=dict)  # for the run's result
    stopped_at: str = ""  # the last checkpoint that a stopped run saved for the root graph


class Gate(Protocol):
    """What a run asks before it starts or writes. A call that is not allowed never returns."""

    claimant: Claimant  # who the run is, to other parties that share its store
    suspending: bool  # whether to stop after the root graph's current step, and be continued later

    async def start(self) -> None:
        """Call once, after the last check and before the first write or node."""

    async def permit_write(self) -> None:
        """Call before each write to the source."""

    def on_stop(self, stop: Callable[[], None]) -> None:
        """Have `stop` called, on any thread, when the run should end at the next step boundary."""


@dataclass(frozen=True, slots=True)
class Sample:
    """A thread at its head, for a factory that builds no graph without a thread's config."""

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


@dataclass(frozen=True, slots=True)
class GivenReply:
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
    replies: list[GivenReply] = dataclasses.field(default_factory=list)
    update: dict[str, Any] = dataclasses.field(default_factory=dict)
    goto: str = ""
    error: str = ""
    partial: bool = False  # the task still runs, for its calls that have no reply here


@dataclass(frozen=True, slots=True)
class Ending:
    """What the open tool calls are told when a run is ended: their reply, or else the `note`."""

    replies: list[GivenReply]
    note: str


@dataclass(frozen=True, slots=True)
class OperateJob:
    """A live action, or its preview.

    `live` has the rows at the live heads, and resumes them or saves edits to them.
    `becomes` holds the checkpoint whose copy is to be the live head, as if it were a thread's head:
    an earlier one with its edits and without its writes, or the last one of an experiment.
    """

    live: LiveJob
    becomes: LiveJob | None = None
    adopts: bool = False
    stand_ins: list[StandIn] = dataclasses.field(default_factory=list)
    ending: Ending | None = None


def dump_job(job: LiveJob) -> dict[str, Any]:
    """A decision's job as JSON, for a hand-over. Its `at` goes under the key "pause"."""
    assert isinstance(job.at, Pause)
    parts = {item.name: getattr(job, item.name) for item in fields(job) if item.name != "at"}
    if not job.context_defaults:  # an application refuses a part that it does not know
        del parts["context_defaults"]
    return parts | {
        "pause": asdict(job.at),
        "checkpoints": [wire.dump(row, wire.KEEP) for row in job.checkpoints],
        "writes": [wire.dump(row, wire.KEEP) for row in job.writes],
    }


def load_job(record: dict[str, Any]) -> LiveJob:
    """Read `dump_job`'s form. An unknown part is refused, since it may change what was decided."""
    try:
        parts = dict(record)
        at = Pause(**parts.pop("pause"))
        rows: dict[str, Any] = {
            "checkpoints": [wire.load_checkpoint(row) for row in record["checkpoints"]],
            "writes": [wire.load_write(row)[0] for row in record["writes"]],
        }
        return LiveJob(at=at, **(parts | rows))
    except (TypeError, KeyError):
        raise Invalid(
            "The application cannot read this decision: give it the dashboard's version of "
            "timetravel."
        ) from None
