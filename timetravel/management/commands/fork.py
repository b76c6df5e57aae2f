"""`timetravel fork`: a replay that also takes the options which change values and routes."""

from django.core.management.base import CommandParser

from . import replay


class Command(replay.Command):
    help = (
        "Run today's code from a checkpoint with changes, in an experiment, and print how its "
        "result differs from the live head. With graphs it runs here; without, on the server."
    )

    def add_arguments(self, parser: CommandParser) -> None:
        super().add_arguments(parser)
        replay.add_fork_arguments(parser, in_replay=False)
