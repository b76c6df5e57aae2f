"""Telling whether a guarded call is one that the original run made."""

from typing import Any

from langchain_core.tools import BaseTool
from langgraph.channels import BinaryOperatorAggregate, UntrackedValue
from langgraph.channels.delta import DeltaChannel
from langgraph.prebuilt.tool_node import _get_all_injected_args
from langgraph.pregel._loop import PregelLoop
from langgraph.types import PregelExecutableTask

from timetravel.formats import channels

from .forks import Recording, beside_talk
from .forms import equal, shown

# These differ between two runs that say the same thing.
_NOISE = ("id", "response_metadata", "usage_metadata")
# A tool's own arguments are under this, since masking rules name fields from the top.
CALL = "(call)"


def comparable(data: Any) -> Any:
    if isinstance(data, list):
        return list(map(comparable, data))
    if not isinstance(data, dict):
        return data
    noise = _NOISE if {"content", "type", "additional_kwargs"} <= data.keys() else ()
    return {name: comparable(item) for name, item in data.items() if name not in noise}


def plain_arguments(value: Any) -> Any:
    try:
        return comparable(shown(value))
    except Exception:  # it cannot have been stored, so it matches no recording
        return repr(value)


class Arguments:
    """What a call is given, in plain form."""

    def __init__(self, value: Any) -> None:
        self.value = plain_arguments(value)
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
        return comparable(recorded)

    def match(self, recording: Recording) -> bool:
        return equal(self.value, self.counterpart(recording))
