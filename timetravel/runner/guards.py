"""Keeping an experiment from repeating a real effect, and stopping it between steps.

Only what is safe runs unasked. Any other call takes a recorded or given result, or is blocked.
"""

import asyncio
import hashlib
import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from langchain_core.messages import ToolMessage
from langchain_core.tools import BaseTool
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.errors import GraphInterrupt
from langgraph.graph.state import CompiledStateGraph
from langgraph.pregel import Pregel
from langgraph.types import PregelExecutableTask
from typing_extensions import Self

from timetravel.formats import channels
from timetravel.formats.history import RowHistory
from timetravel.formats.rows import Encoded

from . import compat
from .branch import node_result
from .compat import Graph, PregelLoop
from .fields import levels
from .nodes import code_of, find_nodes, marked_class
from .patches import InterceptedCall
from .protocol import forks
from .protocol.forks import BlockedCall, BlockedCallChoice, ForkEnding, ForkJob, Guards, Recording
from .protocol.setup import NodeClass
from .recordings import Arguments, ToolUpdates, keep_routing, raising, returning, with_ids
from .savers.scratch import ExperimentSaver
from .savers.shields import Put

_HANDLERS = (compat.ERROR_HANDLER, compat.DEFAULT_ERROR_HANDLER)
_scope: ContextVar["_Scope | None"] = ContextVar("timetravel_scope", default=None)


@dataclass(slots=True)
class Memory:
    """What an experiment keeps from one run to the next, beside its checkpoints."""

    choices: dict[str, BlockedCallChoice] = field(default_factory=dict)
    results: dict[str, tuple[str, bytes]] = field(default_factory=dict)  # of tools that really ran
    used: dict[str, int | str] = field(default_factory=dict)  # the recording that each call took
    passed: list[str] = field(default_factory=list)
    # A task that is blocked after its question was answered loses the answer, so it is given again.
    answers: dict[str, Any] = field(default_factory=dict)
    store: list[Put] = field(default_factory=list)

    @classmethod
    def load(cls, stored: Encoded | None, serde: SerializerProtocol) -> Self:
        if stored is None:
            return cls()
        choices, results, used, passed, answers, store = serde.loads_typed(stored)
        return cls(
            {key: BlockedCallChoice(*choice) for key, choice in choices.items()},
            {key: (codec, data) for key, (codec, data) in results.items()},
            used,
            passed,
            answers,
            [Put(at, tuple(ns), key, serde.loads_typed(tuple(v))) for at, ns, key, v in store],
        )

    def for_fork(self, checkpoint_id: str) -> "Memory":
        """What a fork inherits: the store as it was at its start, and no confirmation."""
        return Memory(store=[put for put in self.store if put.stamp < checkpoint_id])

    def dump(self, serde: SerializerProtocol) -> Encoded:
        choices = {key: [v.action, v.value] for key, v in self.choices.items()}
        store = []
        for *place, value in list(self.store):
            with suppress(TypeError, ValueError):  # a store in memory takes any object
                store.append([*place, serde.dumps_typed(value)])
        parts = [choices, self.results, self.used, self.passed, self.answers, store]
        return Encoded(*serde.dumps_typed(parts))


def unclassified_in(graph: Graph, guards: Guards) -> dict[str, str]:
    """The code of each node that nobody has answered for, by path."""
    return {
        path: node.code
        for path, node in find_nodes(graph).items()
        if guards.class_of(path, node.marked) == "unclassified"
    }


@dataclass(slots=True)
class _StepLimits:
    """Stops an experiment between steps: before a node, after each step, at its limit, or if told.

    Steps are counted in subgraphs too, or an agent inside a node could loop for ever.
    """

    job: ForkJob
    passed: list[str]  # the tasks that it has already stopped before
    steps: int = 0
    stopped: ForkEnding | None = None
    cancelled: bool = False  # it has stopped because it was told to
    _told_to_stop: bool = False
    _counts: dict[int, int] = field(default_factory=dict)
    _left_start: bool = False

    def cancel(self) -> None:
        self._told_to_stop = True

    def before_step(self, loop: PregelLoop) -> None:
        self._counts[id(loop)] = self.steps
        if self._told_to_stop and _is_kept(loop):
            self.cancelled = True
        elif ending := self._reason_to_stop(loop):
            self.stopped = self.stopped or ending
        else:
            return
        loop.status = "interrupt_before"
        raise GraphInterrupt

    def _reason_to_stop(self, loop: PregelLoop) -> ForkEnding | None:
        fork, tasks = self.job.fork, [task for task in loop.tasks.values() if not task.writes]
        if self.steps >= self.job.step_limit:
            return "step_limit"
        if not _is_kept(loop):
            return None  # it would have to start again
        if self._is_routed_to_breakpoint(loop):
            return "breakpoint"
        chosen = [task.id for task in tasks if forks.names_node(fork.stop_before, _path_of(task))]
        if new := [task_id for task_id in chosen if task_id not in self.passed]:
            self.passed += new
            return "stop"
        return "step" if fork.stepwise and self.steps else None

    def _is_routed_to_breakpoint(self, loop: PregelLoop) -> bool:
        """Whether a fork's new route starts at another breakpoint than the original stood at.

        LangGraph passes any breakpoint at a run's first step.
        """
        job, ns = self.job, loop.checkpoint_config["configurable"]["checkpoint_ns"]
        if job.start is None or job.start.ns != ns or self._left_start:
            return False
        self._left_start = True
        if not (job.fork.as_node or job.fork.goto):
            return False
        pending = RowHistory(job.checkpoints, job.writes).next_nodes(job.start)
        new = [task.name for task in loop.tasks.values() if task.name not in pending]
        stood_in_for = [job.fork.as_node] if job.fork.as_node in pending else []
        return _breaks(loop.interrupt_before, new) or _breaks(loop.interrupt_after, stood_in_for)

    def after_step(self, loop: PregelLoop) -> None:
        """Count the step, unless it only took input or only ran a subgraph's steps."""
        ran = any(task.name != channels.START for task in loop.tasks.values())
        if self._counts.pop(id(loop), None) == self.steps and ran:
            self.steps += 1


@dataclass(slots=True)
class _Scope:
    """The task that the running code belongs to."""

    task_id: str = ""
    loop: PregelLoop | None = None
    confirmed: bool = False  # a person let this call run, with whatever tools it calls itself
    blocked: bool = False
    stopped: bool = False  # a graph that it runs was stopped between two steps
    calls: Counter[str] = field(default_factory=Counter)
    updates: ToolUpdates | None = None  # what its tools' recordings have yet to write
    # In a graph whose steps are not kept: the task that starts it again, after a stop.
    owner: "_Scope | None" = None
    path: str = ""
    caller: "_Scope | None" = None
    is_subgraph: bool = False


class Guard:
    """Decides each node and tool call of one run. It is that run's `patches.Interceptor`."""

    def __init__(
        self, graph: Graph, job: ForkJob, memory: Memory, serde: SerializerProtocol
    ) -> None:
        self._job, self._memory, self._serde, self._levels = job, memory, serde, levels(graph)
        self._loops: dict[str, PregelLoop] = {}
        self._running: dict[str, _Scope] = {}
        self._loose = _Scope()
        self.limits = _StepLimits(job, memory.passed)
        self.path: list[str] = []
        self.blocked: dict[str, BlockedCall] = {}
        self._unclassified: dict[str, str] = {}  # the code of each that was blocked, by path
        self.effects: list[dict[str, str]] = []
        self.in_flight: set[str] = set()  # confirmed tool calls whose result is not yet kept
        self.closed = self.abandoned = False

    def before_step(self, loop: PregelLoop) -> None:
        try:
            self.limits.before_step(loop)
        except GraphInterrupt:
            caller = _scope.get() if _is_kept(loop) else None
            while caller:
                caller.stopped, caller = True, caller.caller
            raise
        self._loops.update(dict.fromkeys(loop.tasks, loop))

    def after_step(self, loop: PregelLoop) -> None:
        self.limits.after_step(loop)

    @contextmanager
    def node(self, task: PregelExecutableTask) -> Iterator[InterceptedCall]:
        """Let a task run, put a result in its place, or block it. This is the run's task hook."""
        loop, recorded = self._loops.pop(task.id, None), None
        call, scope = InterceptedCall(task), self._place(task, loop)
        path, place = scope.path, task.config["configurable"]["checkpoint_ns"]
        if loop is not None and not _is_kept(loop):
            around = _scope.get() or self._loose
            scope.owner = around.owner or around
        faults = [
            text for name, text in self._job.fork.faults.items() if forks.names_node([name], path)
        ]
        if faults:
            call.subject = raising(task, faults[0])
        elif (node_class := self._class_of(task, path, loop)) in ("guarded", "unclassified"):
            arguments = Arguments.of_node(task, loop)
            if loop and task.name in loop.nodes:
                self._add_context(arguments, loop.nodes[task.name].bound)
            choice, recording = self._choose_for_node(task, scope, node_class, arguments)
            scope.confirmed = choice.action == "run"
            if not scope.confirmed and not task.writers:  # an @task of the functional API
                call.made, call.result = True, choice.value
                if recording and choice.action == "recorded":
                    call.result = self._serde.loads_typed(dict(recording.writes)[channels.RETURN])
                task.writes.append((channels.RETURN, call.result))
            elif choice.action == "result":
                level = self._levels.get(path.rpartition("|")[0])
                call.subject = returning(task, *node_result(level, task.name, choice.value))
            elif recording and not scope.confirmed:
                ids = arguments.new_ids(recording)
                loaded = ((name, self._serde.loads_typed(v)) for name, v in recording.writes)
                recorded = [(name, with_ids(value, ids)) for name, value in loaded]
                call.subject = returning(task, recorded)
        if loop is not None and call.subject is task:
            scope.updates = ToolUpdates(task, loop, self._serde)
            call.subject = scope.updates.around(task)
        if task.name != channels.START:
            self.path.append(path)
        token = _scope.set(scope)
        self._running[place] = scope
        try:
            yield call
        except asyncio.CancelledError:
            self.abandoned = True
            raise
        except Exception as error:
            if scope.confirmed and not (_asks(error) or scope.is_subgraph):
                self._memory.choices.pop(task.id, None)  # starting again would repeat its effect
            if not scope.blocked:
                if _asks(error):
                    self._keep_answers(task, error.args[0])
                raise
        finally:
            _scope.reset(token)
            self._running.pop(place, None)
        # Even if the node caught the signal and carried on, as some old ToolNodes do.
        if scope.blocked or scope.stopped:
            self._memory.choices.pop(task.id, None)
            task.writes.clear()
            raise GraphInterrupt
        if scope.updates:
            scope.updates.route()
        if recorded:
            keep_routing(task, recorded, self._declared_ends(path))
        if scope.confirmed:
            self._memory.choices.pop(task.id, None)  # it is good for one call
        if task.writes and all(name in channels.CONTROL_WRITES for name, _ in task.writes):
            task.writes.append((compat.NO_WRITES, None))  # or old versions would run it again

    def _keep_answers(self, task: PregelExecutableTask, questions: Sequence[Any]) -> None:
        """Store the answers of a task that asks again, and give none of them a second time.

        Old versions give all of a task's questions one ID, and the oldest store no answer.
        """
        for question in questions:
            self._memory.answers.pop(question.id, None)
        running = compat.RunningTask(task.config)
        if running.answers and all(name != channels.RESUME for name, _ in task.writes):
            running.write([(channels.RESUME, running.answers)])

    def _place(self, task: PregelExecutableTask, loop: PregelLoop | None) -> _Scope:
        """A task's scope, with its whole path and the node in whose code it started.

        A graph that runs as a thread of its own does not say where that was, and its nodes would
        otherwise pass for those of the same names at the root.
        """
        parts = task.config["configurable"]["checkpoint_ns"].split("|")[:-1]
        if parts and task.name.startswith(_HANDLERS):
            parts.pop()  # it runs within the node that failed, but is a node beside it
        while parts and parts[-1].isdigit():
            parts.pop()
        caller = self._running.get(outer := "|".join(parts))
        if not outer and not (loop and _is_kept(loop)):
            possible = self._innermost() if loop else []
            caller = _scope.get() or min(possible, key=lambda scope: scope.path, default=None)
        around = caller.path if caller else channels.graph_path(outer)
        path = f"{around}|{task.name}".removeprefix("|")
        return _Scope(task.id, loop, path=path, caller=caller, is_subgraph=_is_subgraph(task, loop))

    def _class_of(
        self, task: PregelExecutableTask, path: str, loop: PregelLoop | None
    ) -> NodeClass:
        guards, node = self._job.guards, loop.nodes.get(task.name) if loop else None
        if task.name == channels.START:
            return "builtin"
        if self._job.fork.given("node", path):
            return "guarded"
        if guards.class_of(_path_of(task)) == "guarded":  # as the graph that it is in calls it
            return "guarded"
        node_class = guards.class_of(path, marked_class(node) if node else "unclassified")
        # What a person chose for this call stands, though the node has been called safe since.
        return "guarded" if node_class == "safe" and task.id in self._memory.choices else node_class

    def _add_context(self, arguments: Arguments, code: Any) -> None:
        """Count the fork's overrides among the arguments of code that takes them."""
        overrides = self._job.fork.configurable | self._job.fork.context
        if overrides and compat.takes_context(code):
            own = arguments.value
            fields = own if isinstance(own, dict) else {"argument": own}
            arguments.value = fields | {"(context)": overrides}

    def _choose_for_node(
        self, task: PregelExecutableTask, scope: _Scope, node_class: NodeClass, arguments: Arguments
    ) -> tuple[BlockedCallChoice, Recording | None]:
        """As `_choose`. Only a person can choose for an unclassified node."""
        known = node_class == "guarded"
        try:
            with self._blocking_owner(scope):
                return self._choose(task.id, "node", scope.path, arguments, classified=known)
        except GraphInterrupt:
            if not known:
                self.blocked[task.id] = replace(self.blocked[task.id], reason="unclassified")
                node = scope.loop.nodes.get(task.name) if scope.loop else None
                self._unclassified[scope.path] = code_of(node.bound if node else task.proc)
            caller = scope.caller
            while caller:  # its code may catch the signal, and carry on without this node
                caller.blocked = caller.blocked or not caller.is_subgraph
                caller = caller.caller
            raise

    def unanswered(self) -> dict[str, str]:
        """If an unclassified node was blocked: its code and that of the graph's others, by path."""
        if not self._unclassified:
            return {}
        return self._unclassified | unclassified_in(self._levels[""], self._job.guards)

    def _declared_ends(self, path: str) -> list[str]:
        outer, _, name = path.rpartition("|")
        level = self._levels.get(outer)
        node = level.builder.nodes.get(name) if isinstance(level, CompiledStateGraph) else None
        return list(node.ends or ()) if node else []

    @contextmanager
    def tool(self, tool: BaseTool, given: Any, call_id: str | None) -> Iterator[InterceptedCall]:
        """Let a tool call be made, give a result in its place, or block it."""
        scope = _scope.get() or self._loose
        callers = self._innermost() if scope is self._loose else [scope]
        safe = (tool.metadata or {}).get(forks.SAFE) or self._job.guards.trusts_tool(tool.name)
        unasked = safe or (callers and all(caller.confirmed for caller in callers))
        if unasked and not self._job.fork.given("tool", tool.name):
            yield InterceptedCall(tool)
            return
        arguments = Arguments.of_tool(tool, given, scope.loop)
        # A graph that starts again has new IDs for its tasks, and its model for its calls.
        owner, lasting_id = (scope.owner, None) if scope.owner else (scope, call_id)
        parts = [owner.task_id, tool.name, lasting_id, arguments.value]
        identity = json.dumps(parts, sort_keys=True)
        # Middleware may take a block for a failure, and try the same call again.
        if not (lasting_id and _call_key(identity, owner.calls[identity]) in self.blocked):
            owner.calls[identity] += 1
        key = _call_key(identity, owner.calls[identity])
        # Its node starts again after each stop, and must not repeat the calls that it made before.
        if key in self._memory.results:
            result = self._serde.loads_typed(self._memory.results[key])
            if isinstance(result, ToolMessage) and call_id:
                result.tool_call_id = call_id
            yield InterceptedCall(tool, True, result)
            return

        self._add_context(arguments, tool)

        def is_whole(recording: Recording) -> bool:
            # Called without an ID, it returns a bare value, which a reply only may have kept as is.
            return bool(call_id) and (
                scope.updates is None or scope.updates.covers(tool, recording)
            )

        try:
            with self._blocking_owner(scope):
                choice, recording = self._choose(key, "tool", tool.name, arguments, is_whole)
        except GraphInterrupt:
            for caller in callers:
                caller.blocked = not caller.confirmed
            raise
        if choice.action == "run":
            with self._really_calling(key, InterceptedCall(tool), scope) as call:
                yield call
            return
        recording, updates = recording if choice.action == "recorded" else None, scope.updates
        outer = scope.caller.updates if scope.caller else None
        if recording and recording.step.get("hands_off") and updates and outer:
            yield InterceptedCall(tool, True, updates.hand_off(recording, call_id, outer))
            return
        reply = recording.message if recording else {}
        content, status = reply.get("content", choice.value), reply.get("status") or "success"
        result = compat.tool_output(tool, call_id, content, reply.get("artifact"), status)
        if recording and updates:
            result = updates.take(tool, recording, result)
        yield InterceptedCall(tool, True, result)

    @contextmanager
    def _blocking_owner(self, scope: _Scope) -> Iterator[None]:
        """If a call is blocked, also block the task that runs its graph as a thread of its own.

        Such a graph returns when it is stopped, as if it had finished.
        """
        try:
            yield
        except GraphInterrupt:
            if scope.owner:
                for owner in self._innermost() if scope.owner is self._loose else [scope.owner]:
                    owner.blocked = True
            raise

    def _innermost(self) -> list[_Scope]:
        """The running tasks with no other inside. A thread without context may be any of theirs."""
        running = dict(self._running)
        return [s for at, s in running.items() if not any(o.startswith(f"{at}|") for o in running)]

    @contextmanager
    def _really_calling(
        self, key: str, call: InterceptedCall, scope: _Scope
    ) -> Iterator[InterceptedCall]:
        """Make a confirmed call, and keep its result. A confirmation is good for one call."""
        choice = self._memory.choices.pop(key)
        self.in_flight.add(key)
        token = _scope.set(_Scope(key, confirmed=True, path=scope.path, caller=scope))
        try:
            yield call
            with suppress(TypeError, ValueError):  # it asks again if the result cannot be kept
                self._memory.results[key] = self._serde.dumps_typed(call.result)
        except GraphInterrupt as error:
            if _asks(error):
                self._memory.choices[key] = choice
            raise
        finally:
            _scope.reset(token)
            self.in_flight.discard(key)

    def _choose(
        self,
        key: str,
        kind: Literal["node", "tool"],
        name: str,
        arguments: Arguments,
        is_whole: Callable[[Recording], bool] = lambda recording: True,
        classified: bool = True,
    ) -> tuple[BlockedCallChoice, Recording | None]:
        """What to do with a guarded call, and its nearest recording. Raises if it has to wait.

        Calls that were recorded twice are used in turn.
        """
        recordings, used = self._job.guards.recordings, self._memory.used
        taken = {at for other, at in used.items() if other != key}
        named = [at for at, r in enumerate(recordings) if (r.kind, r.name) == (kind, name)]
        # Not by place in the list, which changes as nodes are classified. Older memory has places.
        labels = {at: f"{kind} {name} {number}" for number, at in enumerate(named)}
        named = [at for at in named if recordings[at].step.get("place") == arguments.place]
        named.sort(key=lambda at: labels[at] in taken or at in taken)
        same = [at for at in named if arguments.match(recordings[at])]
        nearest = next(iter(same or named), None)
        recording = None if nearest is None else recordings[nearest]
        choice = self._memory.choices.get(key) or self._job.fork.given(kind, name)
        fits = (same and is_whole(recordings[same[0]])) or (named and self._job.fork.reuse_recorded)
        if choice is None and classified and fits:
            choice = BlockedCallChoice("recorded")
        if self.closed or choice is None or (choice.action == "recorded" and not recording):
            call = BlockedCall(key, kind, name, arguments.value)
            if recording:
                recorded = arguments.counterpart(recording)
                call = replace(call, has_recording=True, recorded=recorded, result=recording.result)
            self.blocked[key] = call
            raise GraphInterrupt  # with no question in it, nothing is stored for the task
        if choice.action == "recorded" and nearest is not None:
            used[key] = labels[nearest]
        self.effects.append({"kind": kind, "name": name, "action": choice.action})
        return choice, recording


def _call_key(identity: str, number: int) -> str:
    return hashlib.sha256(f"{identity}{number}".encode()).hexdigest()[:32]


def _path_of(task: PregelExecutableTask) -> str:
    """The node's name, after those of the nodes whose subgraphs it is in."""
    return channels.graph_path(task.config["configurable"]["checkpoint_ns"])


def _is_kept(loop: PregelLoop) -> bool:
    """Whether its steps are saved with the experiment, so that it can go on after a stop."""
    return isinstance(loop.checkpointer, ExperimentSaver)


def _breaks(breakpoints: Sequence[str], nodes: list[str]) -> bool:
    return any(breakpoints == "*" or node in breakpoints for node in nodes)


def _asks(error: Exception) -> bool:
    """Whether this is the code's own `interrupt()`. Such code is written to start again."""
    return isinstance(error, GraphInterrupt) and bool(error.args[0])


def _is_subgraph(task: PregelExecutableTask, loop: PregelLoop | None) -> bool:
    """Whether the node is a graph, which goes on from its checkpoints with no code to repeat."""
    return loop is not None and isinstance(loop.nodes[task.name].bound, Pregel)
