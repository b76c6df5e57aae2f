"""An experiment's job, with its guards and recordings, and its outcome."""

import dataclasses
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any, Literal

from typing_extensions import Self

from timetravel.formats import channels
from timetravel.formats.channels import EDITED_CALLS
from timetravel.formats.decoder import decode
from timetravel.formats.messages import is_conversation
from timetravel.formats.rows import CheckpointRow, Encoded, Key, WriteRow
from timetravel.formats.values import plain

from .jobs import LiveJob, Sample
from .setup import NodeClass

# Keys in the metadata of a node or a tool, for teams that keep the marks beside the code.
GUARDED = "timetravel_guarded"
SAFE = "timetravel_safe"
# In a result that a person gives, what stands for the node's `Command(goto=...)`.
GOTO = "__goto__"
# In the `step` of a recording that is JSON from a server's API: the path of the graph whose fields
# it has, and whether it is not known where its task sent the run.
JSON_LEVEL, UNROUTED = "json_level", "unrouted"

ForkEnding = Literal["done", "question", "breakpoint", "held", "stop", "step", "step_limit"]


@dataclass(frozen=True, slots=True)
class Fork:
    """How an experiment differs from the original. With nothing set, it is a replay.

    Values are in `formats.values.plain` form. In `stop_before` and `faults` a node is named alone,
    or by its path, as in "billing|pay".
    """

    edits: dict[str, Any] = field(default_factory=dict)  # fields to set
    updates: dict[str, Any] = field(default_factory=dict)  # values to pass through reducers
    unset: list[str] = field(default_factory=list)  # fields to remove, as if never written
    as_node: str = ""  # route as if this node had written the values
    goto: list[str] = field(default_factory=list)  # run these in place of the next nodes
    input: Any = None  # restart from START with this, keeping the state
    context: dict[str, Any] = field(default_factory=dict)
    configurable: dict[str, Any] = field(default_factory=dict)
    stop_before: list[str] = field(default_factory=list)
    stepwise: bool = False  # stop after each step
    reuse_recorded: bool = False  # guarded calls take their recorded result, whatever the arguments
    faults: dict[str, str] = field(default_factory=dict)  # node: "TimeoutError: no answer"
    # By name, what these return in place of running. A suite's case gives them.
    node_results: dict[str, Any] = field(default_factory=dict)
    tool_results: dict[str, Any] = field(default_factory=dict)

    @property
    def fields(self) -> list[str]:
        """The state fields that it changes."""
        return [*self.edits, *self.updates, *self.unset]

    @property
    def reroutes(self) -> bool:
        return bool(self.as_node or self.goto or self.input is not None)

    def given(self, kind: str, name: str) -> "BlockedCallChoice | None":
        """The result that it has ready for a node or a tool."""
        results = self.node_results if kind == "node" else self.tool_results
        values = (value for key, value in results.items() if names_node([key], name))
        return next((BlockedCallChoice("result", value) for value in values), None)

    def dump(self) -> dict[str, Any]:
        """Only what is set. `Fork(**data)` reads it back."""
        blank = dataclasses.asdict(Fork())
        return {name: v for name, v in dataclasses.asdict(self).items() if v != blank[name]}


@dataclass(frozen=True, slots=True)
class Recording:
    """A call that the original run made, and its result.

    A node's `name` is its path, its `arguments` the state or its Send's argument, and its result
    is `writes`. A tool's result is `message`: the content, artifact and status of its reply. Its
    `state` holds the fields of the time, but for conversations, since a tool may read them too.
    Its `writes` are what its task wrote beside replies, and `step` tells more of that task:
    its `calls`, the `field` of their replies, the IDs of the `messages` that it saw, whether it
    `hands_off` to the parent graph, and as `ran_graph_in` its path, if it ran a subagent.
    An `@task` is a node whose `arguments` are not known. Its `step` has the `place` of the call.
    """

    kind: Literal["node", "tool"]
    name: str
    arguments: Any = field(repr=False)
    writes: list[tuple[str, Encoded]] = field(default_factory=list, repr=False)
    message: dict[str, Any] = field(default_factory=dict, repr=False)
    state: dict[str, Any] = field(default_factory=dict, repr=False)
    step: dict[str, Any] = field(default_factory=dict, repr=False)

    @property
    def result(self) -> Any:
        """In plain form, as a person would give it."""
        if self.kind == "tool":
            return self.message.get("content")
        fields = {name: plain(decode(v)) for name, v in self.writes if channels.is_state(name)}
        whole = (channels.ROOT, "__end__", channels.RETURN)
        return next((fields[name] for name in whole if name in fields), fields)


@dataclass(frozen=True, slots=True)
class Guards:
    """What an experiment may run. Every tool that is not safe is guarded.

    The lists take patterns, such as "get_*". `answers` are engineers', each for one exact path.
    """

    nodes: list[str] = field(default_factory=list)
    safe_tools: list[str] = field(default_factory=list)
    recordings: list[Recording] = field(default_factory=list)
    safe_nodes: list[str] = field(default_factory=list)
    answers: dict[str, str] = field(default_factory=dict)

    def class_of(self, path: str, marked: NodeClass = "unclassified") -> NodeClass:
        """`marked` is what the node's code says. A guard wins, wherever it comes from."""
        answer = self.answers.get(path)
        if "guarded" in (marked, answer) or names_node(self.nodes, path):
            return "guarded"
        if marked == "unclassified" and (answer == "safe" or names_node(self.safe_nodes, path)):
            return "safe"
        return marked

    def trusts_tool(self, name: str) -> bool:
        return any(fnmatchcase(name, pattern) for pattern in self.safe_tools)

    def not_entered(self, effects: list[dict[str, str]]) -> list[str]:
        """The nodes in which a tool ran a graph of its own, such as a subagent, and now did not."""
        spared = {e["name"] for e in effects if e["kind"] == "tool" and e["action"] != "run"}
        places = (r.step.get("ran_graph_in") for r in self.recordings if r.name in spared)
        return sorted(set(filter(None, places)))


def beside_talk(values: dict[str, Any]) -> dict[str, Any]:
    """The fields that are not conversations, which a model words anew in each run."""
    return {k: v for k, v in values.items() if k != EDITED_CALLS and not is_conversation(v)}


def names_node(patterns: list[str], path: str) -> bool:
    names = path, path.rpartition("|")[2]
    return any(name == p or fnmatchcase(name, p) for name in names for p in patterns)


@dataclass(frozen=True, slots=True)
class BlockedCall:
    """A call that did not run. `recorded` and `result` are of the nearest recording."""

    key: str
    kind: Literal["node", "tool"]
    name: str
    arguments: Any
    has_recording: bool = False
    recorded: Any = None
    result: Any = None
    reason: Literal["guarded", "unclassified"] = "guarded"

    @property
    def cannot_compare(self) -> bool:
        """Whether its result was recorded without its arguments, as an `@task`'s is."""
        return self.has_recording and self.recorded is None


@dataclass(frozen=True, slots=True)
class BlockedCallChoice:
    """What to do with a blocked call: run it, use its recorded result, or return `value`."""

    action: Literal["run", "recorded", "result"]
    value: Any = None
    node: str = ""  # the blocked node's path, so that its result is checked before anything runs


@dataclass(frozen=True, slots=True)
class ForkJob:
    """One stretch of an experiment: from `start`, or with no `start` from where it stopped.

    The rows are those of `archive.history.rows_for`. Their own thread ID does not matter.
    """

    thread_id: str
    start: Key | None
    checkpoints: list[CheckpointRow] = field(repr=False)
    writes: list[WriteRow] = field(repr=False)
    metadata: dict[str, Any] = field(default_factory=dict, repr=False)
    fork: Fork = field(default_factory=Fork, repr=False)
    guards: Guards = field(default_factory=Guards)
    context_defaults: list[str] = field(default_factory=list)  # fields that may be left out
    step_limit: int = 100
    run_id: int = 0
    name: str = ""
    origin_thread_id: str = ""  # what the context hook is given
    interrupt_before: list[str] = field(default_factory=list)
    interrupt_after: list[str] = field(default_factory=list)
    # For continuing: the last outcome's `memory`, answers by interrupt ID, and choices by call.
    # With a `start`, the memory is that of the experiment that is forked.
    memory: Encoded | None = field(default=None, repr=False)
    answers: dict[str, Any] = field(default_factory=dict, repr=False)
    choices: dict[str, BlockedCallChoice] = field(default_factory=dict, repr=False)

    def as_origin(self) -> Self:
        return dataclasses.replace(self, thread_id=self.origin_thread_id or self.thread_id)


# A job with a thread's config values and its rows. Any such job can serve as a sample.
ThreadJob = LiveJob | ForkJob | Sample


@dataclass(slots=True)
class ForkOutcome:
    """How a stretch of an experiment ended. `refused` means that no node ran. Values are plain."""

    status: Literal["succeeded", "failed", "refused", "stopped"] = "succeeded"
    error: str = ""
    traceback: str = ""
    field: str = ""  # the part of the fork that is at fault, such as "edits.amount"
    ending: ForkEnding | Literal[""] = ""
    code: dict[str, Any] = dataclasses.field(default_factory=dict)
    # Before any node ran: each changed field's "before" and "after", and the paths of what is next.
    changes: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)
    next: list[str] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)
    # The root graph's state once the edits were made, and at the end.
    first_values: dict[str, Any] = dataclasses.field(default_factory=dict)
    values: dict[str, Any] = dataclasses.field(default_factory=dict)
    path: list[str] = dataclasses.field(default_factory=list)  # each node that started, by path
    # How each guarded call went: its "kind", "name" and "action", as in a `BlockedCallChoice`.
    effects: list[dict[str, str]] = dataclasses.field(default_factory=list)
    not_entered: list[str] = dataclasses.field(default_factory=list)  # see `Guards.not_entered`
    blocked: list[BlockedCall] = dataclasses.field(default_factory=list)
    # What the graph's set-up lacks: the code of each such node by path, and fields of the context.
    unclassified: dict[str, str] = dataclasses.field(default_factory=dict)
    unsure_context: list[str] = dataclasses.field(default_factory=list)
    left_running: bool = False  # a node that was abandoned may still be running in its thread
    # These two have the thread's values, so they are encoded, and encrypted, as it is.
    stored_blocked: Encoded | None = None
    memory: Encoded | None = None
