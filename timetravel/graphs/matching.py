"""Telling whether a guarded call is one that the original run made."""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

from langchain_core.messages import BaseMessage
from langchain_core.tools import BaseTool
from langgraph.channels import BinaryOperatorAggregate, UntrackedValue
from langgraph.channels.delta import DeltaChannel
from langgraph.prebuilt.tool_node import _get_all_injected_args
from langgraph.pregel._algo import task_path_str
from langgraph.pregel._loop import PregelLoop
from langgraph.types import PregelExecutableTask, Send

from timetravel.formats import channels

from .forks import Recording, beside_talk
from .forms import equal, shown

# These differ between two runs that say the same thing.
_NOISE = ("id", "response_metadata", "usage_metadata")
# A tool's own arguments are under this, since masking rules name fields from the top.
CALL = "(call)"
# An ID is told by its key in a message or a tool call, or anywhere else by its length.
_ID_KEYS = ("id", "tool_call_id", "call_id", "tool_use_id")
_TALK_KEYS = frozenset({"content", "args", "function", "input", "call_id"})
_UNMISTAKABLE = 16


def comparable(data: Any) -> Any:
    if isinstance(data, list):
        return list(map(comparable, data))
    if not isinstance(data, dict):
        return data
    noise = _NOISE if _is_message(data) else ()
    return {name: comparable(item) for name, item in data.items() if name not in noise}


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


def plain_arguments(value: Any) -> Any:
    return comparable(_plain(value))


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


class Arguments:
    """What a call is given, in plain form."""

    def __init__(self, value: Any) -> None:
        self._whole = _plain(value)
        self.value = comparable(self._whole)
        self.place: str | None = None  # of an `@task`, among the calls that its caller makes
        self._reads: list[str] | None = None
        self._defaults: dict[str, Any] = {}
        self._sees: list[str] | None = None

    @classmethod
    def of_tool(cls, tool: BaseTool, given: Any, loop: PregelLoop | None) -> "Arguments":
        """A tool that is handed the state, or a field of it, answers for that as well."""
        if type(given) is not dict:
            return cls(given)
        own = tool._filter_injected_args(given)
        injected = _get_all_injected_args(tool) if own.keys() != given.keys() else None
        if loop is None or injected is None or not (injected.runtime or injected.state):
            return cls(own)
        found = cls(own)
        whole = injected.runtime or None in injected.state.values()
        held = {
            name: channel
            for name, channel in loop.channels.items()
            if channels.is_state(name) and not isinstance(channel, UntrackedValue)
            if whole or name in injected.state.values()
        }
        values = {name: plain_arguments(c.get()) for name, c in held.items() if c.is_available()}
        compared = beside_talk(values)
        # Stored, a conversation may not look like one: a DeltaChannel keeps its input as given.
        found._sees = [name for name in held if name in compared or name not in values]
        found.value = {CALL: found.value} | compared
        return found

    @classmethod
    def of_node(cls, task: PregelExecutableTask, loop: PregelLoop | None) -> "Arguments":
        """From the channels, since the node's own input has defaults that no checkpoint holds."""
        if not task.writers:
            found = cls(_by_name(task))
            found.place = task_path_str(task.path)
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
        return comparable(with_ids(recorded, self.new_ids(recording)))

    def new_ids(self, recording: Recording) -> dict[str, str]:
        """A model gives its messages and calls new IDs in each run. These are by the old ones."""
        pairs = _id_pairs(recording.arguments, self._whole)
        named = [(old, new) for old, new in pairs if isinstance(old, str) and isinstance(new, str)]
        return {old: new for old, new in named if old != new}

    def match(self, recording: Recording) -> bool:
        return equal(self.value, self.counterpart(recording))
