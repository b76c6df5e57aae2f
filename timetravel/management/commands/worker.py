"""`timetravel worker`: all the work besides pages, where there is a broker."""

import os
from typing import Any

from django.core.management.base import CommandParser

from timetravel.archive.graph_match import Catalog
from timetravel.errors import Invalid
from timetravel.management import base
from timetravel.monitoring.notifications.channels import endpoint_problems
from timetravel.reviews.checks import policy_problems
from timetravel.runs.cluster import broker_url

from .serve import NO_GRAPHS, attach_all, needs_graphs

QUEUES = ("runs", "ingest", "chores")


def _queues(text: str) -> list[str]:
    named = text.replace(",", " ").split()
    if not named or set(named) - set(QUEUES):
        raise Invalid(f"--queues takes some of {','.join(QUEUES)}, not {text!r}.")
    return [queue for queue in QUEUES if queue in named]


class Command(base.Command):
    help = "With TIMETRAVEL_BROKER_URL: carry out decisions, sync the stores and do periodic work."

    def add_arguments(self, parser: CommandParser) -> None:
        base.add_graph_arguments(parser)
        parser.add_argument("--queues", default=",".join(QUEUES), help="default: %(default)s")
        parser.add_argument("--read-only", action="store_true", help="never write to a store")

    def check_input(self, options: dict[str, Any]) -> None:
        _queues(options["queues"])
        if not broker_url():
            raise Invalid(
                "A worker needs TIMETRAVEL_BROKER_URL. Without it, `timetravel serve` does all "
                "the work itself."
            )
        base.named_graphs(options)

    def run(self, **options: Any) -> None:
        from timetravel.worker import Worker  # imports Celery, which listing commands must not

        if options["read_only"]:
            os.environ["TIMETRAVEL_READ_ONLY"] = "1"
        specs = base.named_graphs(options)
        queues = _queues(options["queues"])

        def ready() -> None:
            problems = endpoint_problems()
            if "runs" in queues and not specs and needs_graphs():
                problems.append(NO_GRAPHS)
            elif "runs" in queues:
                problems += policy_problems(Catalog().usable)
            for problem in problems:
                self.note(base.shown(problem))
            self.stdout.write(f"Working on {', '.join(queues)} (Ctrl+C stops it)")
            self.stdout.flush()

        Worker(specs, queues).run(attach_all, ready)
