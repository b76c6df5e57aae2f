"""Replaying what a tool did beside replying: its changes to the state, and where it sent the run.

A checkpoint holds the writes of a whole task, and does not say which came from a tool, and which
from its node or from middleware. Those two run again, so only the writes that they leave
unaccounted for are taken from the recording.
"""

import dataclasses
import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, get_origin

from langchain_core.messages import AIMessage, BaseMessage, ToolMessage
from langchain_core.tools import BaseTool
from langgraph._internal._runnable import RunnableCallable, RunnableSeq
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.prebuilt import ToolNode
from langgraph.pregel._loop import PregelLoop
from langgraph.pregel._write import ChannelWrite
from langgraph.types import Command, PregelExecutableTask, Send

from timetravel.formats import channels

from .forks import Recording
from .forms import equal, members, shown
from .standins import Writes

_GOTO = "branch:to:"


@dataclass(slots=True)
class ToolUpdates:
    """The recorded writes that one task owes, for the tools that it did not really call."""

    task: PregelExecutableTask
    loop: PregelLoop
    serde: SerializerProtocol
    _updates: Writes = field(default_factory=list)
    _routes: Writes = field(default_factory=list)

    def around(self, task: PregelExecutableTask) -> PregelExecutableTask:
        """The task, with the updates made after the node's own and before its routers read them."""
        steps = getattr(task.proc, "steps", [])
        at = len(steps) - len(self.loop.nodes[task.name].flat_writers) + 1
        if not 1 < at <= len(steps):
            return task
        update = RunnableCallable(self._update, trace=False, recurse=False)
        return dataclasses.replace(task, proc=RunnableSeq(*steps[:at], update, *steps[at:]))

    def covers(self, tool: BaseTool, recording: Recording) -> bool:
        """Whether the recording tells all that this call would do, given the same arguments."""
        if recording.step.get("hands_off"):
            return self.loop.is_nested
        if not any(channels.is_state(name) for name, _ in recording.writes):
            return True
        return self._is_the_tools(tool) and self._same_calls(recording)

    def take(self, tool: BaseTool, recording: Recording, reply: Any) -> Any:
        """What a tool returns that is given its recorded reply. Its other writes are then owed."""
        if not isinstance(reply, ToolMessage):
            return reply
        reply.name = recording.message.get("name", reply.name)  # a tool's own message may lack it
        if recording.writes and self._is_the_tools(tool) and self._same_calls(recording):
            writes, words = self._writes(recording, reply.tool_call_id), _words_in(tool)
            self._updates = [write for write in writes if channels.is_state(write[0])]
            # A route that the tool did not choose was a router's, which has chosen afresh.
            if "goto" in words or ("Command" in words and not self._has_router):
                self._routes = _routes(writes)
        held_in = recording.step.get("field", channels.ROOT)
        is_command = _declares_command(tool) or (self._updates and "Command" in _words_in(tool))
        return (
            Command(update={held_in: [reply]}) if is_command and held_in != channels.ROOT else reply
        )

    def hand_off(self, recording: Recording, call_id: str | None, outer: "ToolUpdates") -> Any:
        """The command that leaves this graph. `outer` is of the task that ran the graph."""
        writes = self._writes(recording, call_id)
        outer._routes = _routes(writes)
        # A tool's command takes a dict, and a parent's fields need not be known to this graph.
        update = {name: value for name, value in writes if channels.is_state(name)}
        return Command(graph=Command.PARENT, update=update)

    def route(self) -> None:
        """Call once the task has ended. A tool's `goto` is stored before what edges lead to."""
        fresh = _routes(list(self.task.writes))
        owed = _unaccounted(self._routes, fresh, by=_target)
        if self._has_router:
            owed = owed[:1] + [write for write in owed[1:] if write[0] == channels.SENDS]
        self.task.writes.extend(write for write in owed if _target(write) in self.loop.nodes)

    def _update(self, output: Any) -> Any:
        writes, updates, self._updates = self.task.writes, self._updates, []
        for name in dict.fromkeys(name for name, _ in updates if name in self.loop.channels):
            recorded = [write for write in updates if write[0] == name]
            replied = {reply for _, value in recorded for reply in _replied_to(value)}
            fresh = [write for write in writes if write[0] == name]
            for write in [write for write in fresh if _replied_to(write[1])]:
                fresh.remove(write)
                if _replied_to(write[1]) <= replied:  # recorded again, among further messages
                    writes.remove(write)
            writes.extend(_unaccounted(recorded, fresh, by=lambda write: shown(write[1])))
        return output

    def _is_the_tools(self, tool: BaseTool) -> bool:
        """Whether writes beside the reply can be the tool's, and not just its node's own."""
        node = self.loop.nodes[self.task.name].bound
        if isinstance(getattr(node, "runnable", node), ToolNode):
            return True
        return "Command" in _words_in(tool)

    @property
    def _has_router(self) -> bool:
        writers = self.loop.nodes[self.task.name].writers
        return not all(isinstance(writer, ChannelWrite) for writer in writers)

    def _same_calls(self, recording: Recording) -> bool:
        """The writes of calls that shared a task cannot be told apart, so they go together."""
        then = recording.step.get("calls", [])
        if len(then) < 2:
            return True
        now = self._calls() if self.task.path[0] == channels.PULL else []
        sides = [[[call["name"], shown(call["args"])] for call in calls] for calls in (then, now)]
        return equal(*sides)

    def _calls(self) -> list[Any]:
        asking = [m for m in self._conversation() if isinstance(m, AIMessage) and m.tool_calls]
        return asking[-1].tool_calls if asking else []

    def _conversation(self) -> list[BaseMessage]:
        held = [channel.get() for channel in self.loop.channels.values() if channel.is_available()]
        return [message for value in held for message in _messages(value)]

    def _writes(self, recording: Recording, call_id: str | None) -> Writes:
        then = [call.get("id") for call in recording.step.get("calls", [])]
        now = [call_id] if len(then) == 1 else [call["id"] for call in self._calls()]
        renewal = _Renewal(
            recording.step.get("messages", []),
            self._conversation(),
            dict(zip(then, now, strict=False)),
        )
        return [(name, renewal.of(self.serde.loads_typed(v))) for name, v in recording.writes]


@dataclass(frozen=True, slots=True)
class _Renewal:
    """Puts this run's messages in place of the original's, in a value that passes them on."""

    then: list[str | None]  # the IDs of the messages that the tool could see
    now: list[BaseMessage]
    call_ids: Mapping[str, str | None]

    def of(self, value: Any) -> Any:
        if isinstance(value, Send):
            fields = members(value.arg) if isinstance(value.arg, dict) else None
            return Send(value.node, {k: self.of(v) for k, v in fields.items()}) if fields else value
        if not isinstance(value, list):
            return self._message(value)
        ids, last = list(map(_id_of, value)), self.then[-1] if self.then else None
        if last and last in ids[len(self.then) - 1 :]:  # it passes on the whole conversation
            return [*self.now, *map(self._message, value[ids.index(last) + 1 :])]
        return list(map(self._message, value))

    def _message(self, item: Any) -> Any:
        if isinstance(item, AIMessage) and any(c["id"] in self.call_ids for c in item.tool_calls):
            asking = [m for m in self.now if isinstance(m, AIMessage) and m.tool_calls]
            return asking[-1] if asking else item
        if isinstance(item, ToolMessage) and item.tool_call_id in self.call_ids:
            return item.model_copy(update={"tool_call_id": self.call_ids[item.tool_call_id]})
        if isinstance(item, dict) and item.get("tool_call_id") in self.call_ids:
            return item | {"tool_call_id": self.call_ids[item["tool_call_id"]]}
        same = (m for m in self.now if m.id and m.id == _id_of(item) and m.type == item.type)
        return next(same, item)


def _function_of(tool: BaseTool) -> Any:
    return inspect.unwrap(
        getattr(tool, "func", None) or getattr(tool, "coroutine", None) or tool._run
    )


def _declares_command(tool: BaseTool) -> bool:
    returned = getattr(_function_of(tool), "__annotations__", {}).get("return")
    return (get_origin(returned) or returned) in (Command, "Command")


def _words_in(tool: BaseTool) -> set[Any]:
    """The names and keywords that its code uses, which tell whether it makes a `Command`."""
    code = getattr(_function_of(tool), "__code__", None)
    keywords = [one for one in getattr(code, "co_consts", ()) if isinstance(one, tuple)]
    words = {*getattr(code, "co_names", ()), *(word for some in keywords for word in some)}
    return words | {"Command"} if _declares_command(tool) else words


def _id_of(item: Any) -> str | None:
    return item.id if isinstance(item, BaseMessage) else None


def _messages(value: Any) -> Iterator[BaseMessage]:
    items = value if isinstance(value, list) else [value]
    return (item for item in items if isinstance(item, BaseMessage))


def _replied_to(value: Any) -> set[str]:
    return {item.tool_call_id for item in _messages(value) if isinstance(item, ToolMessage)}


def _routes(writes: Writes) -> Writes:
    return [w for w in writes if w[0] == channels.SENDS or w[0].startswith(_GOTO)]


def _target(write: tuple[str, Any]) -> str:
    channel, value = write
    return str(value.node) if channel == channels.SENDS else channel.removeprefix(_GOTO)


def _unaccounted(recorded: Writes, fresh: Writes, *, by: Callable[[Any], Any]) -> Writes:
    """The recorded writes that no fresh one stands for. One that differs from all stands for the
    last of those left, since a tool writes before the code around it."""
    left, unmatched = list(recorded), 0
    for write in fresh:
        same = [at for at, old in enumerate(left) if equal(by(old), by(write))]
        if same:
            del left[same[-1]]
        else:
            unmatched += 1
    return left[: max(len(left) - unmatched, 0)]
