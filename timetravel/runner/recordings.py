"""Replaying recorded calls: matching a call to its recording, and running a result in its place."""

import builtins
import dataclasses
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, get_origin

from langchain_core.messages import AIMessage, BaseMessage, ToolMessage
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import BaseTool
from langgraph.channels import BinaryOperatorAggregate, UntrackedValue
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.constants import END
from langgraph.func import entrypoint
from langgraph.types import Command, PregelExecutableTask, Send

from timetravel.formats import channels

from . import compat
from .compat import DeltaChannel, PregelLoop
from .protocol.forks import Recording, beside_talk
from .values import equal, members, shown

# These differ between two runs that say the same thing.
_NOISE = ("id", "response_metadata", "usage_metadata")
# A tool's own arguments are under this, since masking rules name fields from the top.
CALL = "(call)"
# An ID is told by its key in a message or a tool call, or anywhere else by its length.
_ID_KEYS = ("id", "tool_call_id", "call_id", "tool_use_id")
_TALK_KEYS = frozenset({"content", "args", "function", "input", "call_id"})
_UNMISTAKABLE = 16
_Writes = list[tuple[str, Any]]
_GOTO = "branch:to:"


class Arguments:
    """What a call is given, in plain form."""

    def __init__(self, value: Any) -> None:
        self._whole = _plain(value)
        self.value = _comparable(self._whole)
        self.place: str | None = None  # of an `@task`, among the calls that its caller makes
        self._reads: list[str] | None = None
        self._defaults: dict[str, Any] = {}
        self._sees: list[str] | None = None

    @classmethod
    def of_tool(cls, tool: BaseTool, given: Any, loop: PregelLoop | None) -> "Arguments":
        """A tool call's arguments, with whatever part of the state the tool is handed."""
        if type(given) is not dict:
            return cls(given)
        own = compat.model_arguments(tool, given)
        found, handed = (
            cls(own),
            compat.injected_state(tool) if own.keys() != given.keys() else set(),
        )
        if loop is None or not handed:
            return found
        held = {
            name: channel
            for name, channel in loop.channels.items()
            if channels.is_state(name) and not isinstance(channel, UntrackedValue)
            if None in handed or name in handed
        }
        values = {name: cls(c.get()).value for name, c in held.items() if c.is_available()}
        compared = beside_talk(values)
        # Stored, a conversation may not look like one: a DeltaChannel keeps its input as given.
        found._sees = [name for name in held if name in compared or name not in values]
        found.value = {CALL: found.value} | compared
        return found

    @classmethod
    def of_node(cls, task: PregelExecutableTask, loop: PregelLoop | None) -> "Arguments":
        """A node's arguments, from the channels: its own input has defaults that no store holds."""
        if not task.writers:
            found = cls(_by_name(task))
            found.place = compat.task_path_text(task.path)
            return found
        reads = loop.nodes[task.name].channels if loop and task.path[0] == channels.PULL else None
        if loop is None or not isinstance(reads, list) or channels.ROOT in reads:
            return cls(task.input)
        held = {name: loop.channels[name] for name in reads if name in loop.channels}
        values = {name: channel.get() for name, channel in held.items() if channel.is_available()}
        found = cls(values)
        found._reads = list(held)
        # A store may leave out a reducer's field that was never written.
        for name, value in values.items():
            reduces = isinstance(held[name], BinaryOperatorAggregate | DeltaChannel)
            if reduces and isinstance(value, list | dict | set | int | float | str) and not value:
                found._defaults[name] = shown(value)
        return found

    def counterpart(self, recording: Recording) -> Any:
        """The part of a recorded call's arguments that this call would have read."""
        recorded = recording.arguments
        if self._reads is not None and isinstance(recorded, dict):
            recorded = self._defaults | {k: v for k, v in recorded.items() if k in self._reads}
        if self._sees is not None:
            now = self.value
            then = {k: v for k, v in recording.state.items() if k in self._sees and (v or k in now)}
            # As above, a field that is empty on one side may be missing on the other.
            recorded = {k: v for k, v in now.items() if not v} | then | {CALL: recorded}
        return _comparable(with_ids(recorded, self.new_ids(recording)))

    def new_ids(self, recording: Recording) -> dict[str, str]:
        """This run's IDs of messages and tool calls, by the recording's. Each run has new ones."""
        pairs = _id_pairs(recording.arguments, self._whole)
        named = [(old, new) for old, new in pairs if isinstance(old, str) and isinstance(new, str)]
        return {old: new for old, new in named if old != new}

    def match(self, recording: Recording) -> bool:
        return equal(self.value, self.counterpart(recording))


def _routes(writes: _Writes) -> _Writes:
    return [w for w in writes if w[0] == channels.SENDS or w[0].startswith(_GOTO)]


@dataclass(slots=True)
class ToolUpdates:
    """Replays what a task's tools did beside replying: their updates, and where they sent the run.

    A checkpoint holds the writes of a whole task, and does not say which came from a tool, and
    which from its node or from middleware. Those two run again, so only the writes that they leave
    unaccounted for are taken from the recording.
    """

    task: PregelExecutableTask
    loop: PregelLoop
    serde: SerializerProtocol
    _updates: _Writes = field(default_factory=list)
    _routes: _Writes = field(default_factory=list)

    def around(self, task: PregelExecutableTask) -> PregelExecutableTask:
        """The task, with the updates made after the node's own and before its routers read them."""
        steps = getattr(task.proc, "steps", [])
        at = len(steps) - len(self.loop.nodes[task.name].flat_writers) + 1
        if not 1 < at <= len(steps):
            return task
        update = compat.RunnableCallable(self._update, trace=False, recurse=False)
        return dataclasses.replace(task, proc=compat.RunnableSeq(*steps[:at], update, *steps[at:]))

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
        """Add the tools' routes once the task has ended. They are stored before its edges'."""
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
        if compat.is_tool_node(getattr(node, "runnable", node)):
            return True
        return "Command" in _words_in(tool)

    @property
    def _has_router(self) -> bool:
        writers = self.loop.nodes[self.task.name].writers
        return not all(isinstance(writer, compat.ChannelWrite) for writer in writers)

    def _same_calls(self, recording: Recording) -> bool:
        """Whether the task makes the same calls as then, since their writes only go together."""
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

    def _writes(self, recording: Recording, call_id: str | None) -> _Writes:
        then = [call.get("id") for call in recording.step.get("calls", [])]
        now = [call_id] if len(then) == 1 else [call["id"] for call in self._calls()]
        renewal = _Renewal(
            recording.step.get("messages", []),
            self._conversation(),
            dict(zip(then, now, strict=False)),
        )
        return [(name, renewal.of(self.serde.loads_typed(v))) for name, v in recording.writes]


def returning(
    task: PregelExecutableTask, writes: _Writes, goto: str | list[str] = ""
) -> PregelExecutableTask:
    """The task, made to give these writes in place of running its node."""
    if END in (result := dict(writes)):  # an @entrypoint, which returns a value and not fields
        final = entrypoint.final(value=result[END], save=result.get(compat.PREVIOUS, result[END]))
        return _running(task, lambda _: final)
    update = [(name, value) for name, value in writes if channels.is_state(name)]
    command: Command[Any] = Command(update=update or None, goto=goto or ())
    return _running(task, lambda _: command if update or goto else None)


def raising(task: PregelExecutableTask, fault: str) -> PregelExecutableTask:
    """The task, made to raise. `fault` is a message, or as in "TimeoutError: no answer"."""
    name, _, message = fault.partition(":")
    kind = getattr(builtins, name.strip(), None)
    if not (isinstance(kind, type) and issubclass(kind, Exception)):
        kind, message = RuntimeError, fault

    def fail(_: Any) -> None:
        raise kind(message.strip() or f"A fault was injected into {task.name}.")

    return _running(task, fail)


def with_ids(value: Any, ids: Mapping[str, str], name: str = "") -> Any:
    """A recorded value, with this run's IDs in place of the original's. `name` is its key."""
    if not ids:
        return value
    if isinstance(value, str):
        # Some models number their calls, and "1" may well be an argument or an order's ID too.
        is_id = name in _ID_KEYS or len(value) >= _UNMISTAKABLE
        return ids.get(value, value) if is_id else value
    if type(value) is list:
        return [with_ids(item, ids) for item in value]
    if type(value) is dict:
        is_talk = name != "args" and not _TALK_KEYS.isdisjoint(value)
        return {key: with_ids(item, ids, key if is_talk else "") for key, item in value.items()}
    if isinstance(value, BaseMessage):
        return value.model_copy(update=with_ids(dict(value), ids))
    return Send(value.node, with_ids(value.arg, ids)) if isinstance(value, Send) else value


def keep_routing(task: PregelExecutableTask, recorded: _Writes, ends: Collection[str]) -> None:
    """Add the recorded routes that the node chose itself. Its edges were followed afresh."""

    def routes(channel: str) -> bool:
        return channel == channels.SENDS or channels.is_trigger(channel)

    fresh = {channel for channel, _ in task.writes if routes(channel)}
    has_router = len(task.writers) > 1 and not ends
    for channel, value in recorded:
        target = value.node if channel == channels.SENDS else channel.rpartition(":")[2]
        if (
            routes(channel)
            and channel not in fresh
            and (target in ends or not (fresh or has_router))
        ):
            task.writes.append((channel, value))


def _comparable(data: Any) -> Any:
    if isinstance(data, list):
        return list(map(_comparable, data))
    if not isinstance(data, dict):
        return data
    noise = _NOISE if _is_message(data) else ()
    return {name: _comparable(item) for name, item in data.items() if name not in noise}


def _is_message(data: dict[str, Any]) -> bool:
    return {"content", "type", "additional_kwargs"} <= data.keys()


def _id_pairs(then: Any, now: Any) -> Iterator[tuple[Any, Any]]:
    """The IDs of the messages and tool calls that stand at the same place in two plain values."""
    if isinstance(then, list) and isinstance(now, list):
        for old, new in zip(then, now, strict=False):
            yield from _id_pairs(old, new)
    elif isinstance(then, dict) and isinstance(now, dict) and then.get("type") == now.get("type"):
        if _is_message(then) or then.get("type") == "tool_call":
            yield then.get("id"), now.get("id")
        for name in then.keys() & now.keys():
            yield from _id_pairs(then[name], now[name])


def _plain(value: Any) -> Any:
    try:
        return shown(value)
    except Exception:  # it cannot have been stored, so it matches no recording
        return repr(value)


def _by_name(task: PregelExecutableTask) -> dict[str, Any]:
    """An `@task`'s arguments under the names of its parameters, which masks go by too."""
    args, options = task.input
    try:
        call = getattr(task.proc, "steps", [task.proc])[0]
        signature = inspect.signature(call.func or call.afunc)
        return dict(signature.bind(*args, **options).arguments)
    except (AttributeError, TypeError, ValueError):  # it has no signature, or they do not fit it
        return {f"argument {number}": value for number, value in enumerate(args, 1)} | dict(options)


def _running(task: PregelExecutableTask, body: Callable[[Any], Any]) -> PregelExecutableTask:
    """The task with another body. Its edges, retry policy and error handler still apply."""
    first = RunnableLambda(body, name=task.name)
    proc = compat.RunnableSeq(first, *task.writers) if task.writers else first
    untimed: dict[str, Any] = {"timeout": None} if hasattr(task, "timeout") else {}
    return dataclasses.replace(task, proc=proc, **untimed)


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


def _declares_command(tool: BaseTool) -> bool:
    returned = getattr(inspect.unwrap(compat.function_of(tool)), "__annotations__", {}).get(
        "return"
    )
    return (get_origin(returned) or returned) in (Command, "Command")


def _words_in(tool: BaseTool) -> set[Any]:
    """The names and keywords that its code uses, which tell whether it makes a `Command`."""
    code = getattr(inspect.unwrap(compat.function_of(tool)), "__code__", None)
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


def _target(write: tuple[str, Any]) -> str:
    channel, value = write
    return str(value.node) if channel == channels.SENDS else channel.removeprefix(_GOTO)


def _unaccounted(recorded: _Writes, fresh: _Writes, *, by: Callable[[Any], Any]) -> _Writes:
    """The recorded writes that no fresh one stands for.

    One that differs from all stands for the last of those left, since a tool writes before the code
    around it.
    """
    left, unmatched = list(recorded), 0
    for write in fresh:
        same = [at for at, old in enumerate(left) if equal(by(old), by(write))]
        if same:
            del left[same[-1]]
        else:
            unmatched += 1
    return left[: max(len(left) - unmatched, 0)]
