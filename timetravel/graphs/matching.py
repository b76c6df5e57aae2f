"""Telling whether a guarded call is one that the original run made."""

from typing import Any

from langgraph.channels import BinaryOperatorAggregate
from langgraph.channels.delta import DeltaChannel
from langgraph.pregel._loop import PregelLoop
from langgraph.types import PregelExecutableTask

from timetravel.formats import channels

from .forms import equal, shown

# These differ between two runs that say the same thing.
_NOISE = ("id", "response_metadata", "usage_metadata")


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

    def counterpart(self, recorded: Any) -> Any:
        """The part of a recorded call's arguments that this call would have read."""
        if self._reads is not None and isinstance(recorded, dict):
            recorded = self._defaults | {k: v for k, v in recorded.items() if k in self._reads}
        return comparable(recorded)

    def match(self, recorded: Any) -> bool:
        return equal(self.value, self.counterpart(recorded))
