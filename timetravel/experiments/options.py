"""The options of a fork. The page, the API and the commands all take theirs from this list.

To add one, give `runner.protocol.forks.Fork` the field, use it in the runner, and declare it here.
"""

from dataclasses import dataclass
from enum import Enum, auto


class ValueType(Enum):
    """What an option takes. The form, the serializer and the command each have an input for it."""

    SWITCH = auto()
    NAME = auto()
    NAMES = auto()
    JSON = auto()
    VALUES_BY_NAME = auto()
    TEXTS_BY_NAME = auto()


@dataclass(frozen=True, slots=True)
class ForkOption:
    """How people give one field of `Fork`. Its `name` is that field's, and the API's key."""

    name: str
    takes: ValueType
    description: str  # for the API's document
    label: str = ""  # on the page. Those without one have inputs of their own there.
    flag: str = ""  # of the commands. They do not offer an option without one.
    metavar: str = "NAME=VALUE"  # a switch has none
    flag_help: str | None = None
    in_replay: bool = False  # it changes no value and no route, so a replay has it too


_OPTIONS = [
    ForkOption(
        "edits",
        ValueType.VALUES_BY_NAME,
        "State fields, each with its whole new value. With none, this is a replay.",
        flag="--set",
        flag_help="set a field; VALUE is JSON, or else text",
    ),
    ForkOption(
        "updates",
        ValueType.VALUES_BY_NAME,
        "Values to pass through their fields' reducers.",
        flag="--update",
        flag_help="pass a value through the field's reducer",
    ),
    ForkOption(
        "context",
        ValueType.VALUES_BY_NAME,
        "Values of the run's context to change.",
        label="Context",
        flag="--context",
        flag_help="change a value of the run's context",
    ),
    ForkOption(
        "configurable",
        ValueType.VALUES_BY_NAME,
        "Values of the config's `configurable` to change.",
        label="Configurable values",
        flag="--configurable",
        flag_help="change a value of the config",
    ),
    ForkOption(
        "unset",
        ValueType.NAMES,
        "Fields to remove, as if they were never written.",
        flag="--unset",
        metavar="NAME",
        flag_help="remove it",
    ),
    ForkOption(
        "as_node",
        ValueType.NAME,
        "Route on as if this node had written the values.",
        label="Written by",
        flag="--as-node",
        metavar="NODE",
        flag_help="as if it wrote these",
    ),
    ForkOption(
        "goto",
        ValueType.NAMES,
        "The nodes to run in place of the next ones, or __end__.",
        label="Next node",
        flag="--goto",
        metavar="NODE",
        flag_help="run this next instead",
    ),
    ForkOption(
        "input",
        ValueType.JSON,
        "Restart from START with this; state is kept.",
        label="New input, as JSON",
        flag="--input",
        metavar="JSON",
        flag_help="restart from START; state is kept",
    ),
    ForkOption(
        "stop_before",
        ValueType.NAMES,
        "Nodes to stop before.",
        label="Stop before",
        flag="--stop-before",
        metavar="NODE",
        in_replay=True,
    ),
    ForkOption(
        "stepwise",
        ValueType.SWITCH,
        "Stop after the first step.",
        label="Advance one step at a time",
        in_replay=True,
    ),
    ForkOption(
        "reuse_recorded",
        ValueType.SWITCH,
        "Guarded calls take their recorded result, whatever the arguments.",
        label="Guarded calls take their recorded result even when their arguments differ",
        in_replay=True,
    ),
    ForkOption(
        "faults",
        ValueType.TEXTS_BY_NAME,
        'Nodes that raise in place of running, as in "TimeoutError: late".',
    ),
]
FORK_OPTIONS = {option.name: option for option in _OPTIONS}
