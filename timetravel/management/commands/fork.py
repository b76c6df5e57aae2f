import json
from typing import Any

from django.core.management.base import CommandParser

from timetravel.errors import Invalid
from timetravel.formats.json_input import exact_float
from timetravel.runner.protocol.forks import Fork

from . import replay

_VALUES = {
    "edits": ("--set", "set a field; VALUE is JSON, or else text"),
    "updates": ("--update", "pass a value through the field's reducer"),
    "context": ("--context", "change a value of the run's context"),
    "configurable": ("--configurable", "change a value of the config"),
}


class Command(replay.Command):
    help = (
        "Run today's code from a checkpoint with changes, in an experiment, and print how its "
        "result differs from the live head. With graphs it runs here; without, on the server."
    )

    def add_arguments(self, parser: CommandParser) -> None:
        super().add_arguments(parser)
        for name, (flag, text) in _VALUES.items():
            parser.add_argument(
                flag, dest=name, action="append", default=[], metavar="NAME=VALUE", help=text
            )
        parser.add_argument(
            "--unset", action="append", default=[], metavar="NAME", help="remove it"
        )
        parser.add_argument("--as-node", default="", metavar="NODE", help="as if it wrote these")
        parser.add_argument(
            "--goto", action="append", default=[], metavar="NODE", help="run this next instead"
        )
        parser.add_argument("--input", metavar="JSON", help="restart from START; state is kept")

    def fork(self, options: dict[str, Any]) -> Fork:
        names = "unset", "as_node", "goto", "stop_before"
        parts: dict[str, Any] = {name: options[name] for name in names}
        parts |= {name: _pairs(flag, options[name]) for name, (flag, _) in _VALUES.items()}
        if options["input"] is not None:
            parts["input"] = _value("--input", options["input"])
        return Fork(**parts)


def _pairs(flag: str, given: list[str]) -> dict[str, Any]:
    values = {}
    for pair in given:
        name, equals, text = pair.partition("=")
        if not (name and equals) or name in values:
            raise Invalid(f"{flag} takes NAME=VALUE, once for each name, not {pair[:80]!r}.")
        values[name] = _value(f"{flag} {name}", text)
    return values


def _value(label: str, text: str) -> Any:
    """What starts like JSON must be JSON, or a slip in a list would be stored as text."""
    try:
        return json.loads(text, parse_float=exact_float)
    except (ValueError, RecursionError) as error:
        if text.lstrip().startswith(("{", "[", '"')):
            raise Invalid(f"{label} is not valid JSON: {error}.") from None
        return text
