"""`timetravel history`: print archived threads, as text or as JSON Lines."""

import json
from typing import Any

from django.core.management.base import CommandParser

from timetravel.archive.queries import listed_threads, source_named
from timetravel.audit.events import SHELL
from timetravel.audit.visits import allow_reveal
from timetravel.errors import Invalid
from timetravel.formats.masks import Revealed
from timetravel.formats.values import one_line
from timetravel.management import base
from timetravel.models import Thread
from timetravel.threads.reports import thread_report


class Command(base.Command):
    help = "Print archived threads."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("thread_ids", metavar="THREAD_ID", nargs="*", help="default: all")
        parser.add_argument("--source", metavar="NAME", help="only this source's threads")
        parser.add_argument(
            "--json", action="store_true", help="one thread a line, with its states"
        )
        parser.add_argument(
            "--reveal", metavar="REASON", help="show masked values; the audit trail records why"
        )

    def run(self, **options: Any) -> None:
        threads, reason = listed_threads(), options["reveal"]
        if options["source"] is not None:
            source = source_named(options["source"])
            threads = Thread.objects.with_checkpoints().filter(source=source)
        if wanted := options["thread_ids"]:
            threads = threads.filter(digest__in=list(map(Thread.digest_of, wanted)))
            if missing := set(wanted) - set(threads.values_list("thread_id", flat=True)):
                raise Invalid(f"No thread has the ID {min(missing)!r}.")
        for thread in threads.order_by("source_id", "thread_id").iterator(chunk_size=200):
            if reason is not None:
                allow_reveal(actor=SHELL, thread=thread, reason=reason, via="command")
            report = thread_report(thread, None if reason is None else Revealed())
            (self._json if options["json"] else self._text)(report)

    def _json(self, report: dict[str, Any]) -> None:
        checkpoints = report.pop("checkpoints")
        self.stdout.write(json.dumps(report)[:-1] + ', "checkpoints": [', ending="")
        for index, checkpoint in enumerate(checkpoints):
            self.stdout.write((", " if index else "") + json.dumps(checkpoint), ending="")
        self.stdout.write("]}")

    def _text(self, report: dict[str, Any]) -> None:
        lines = [f"{report['thread_id']}  {report['status']}  ({report['source']})"]
        for point in sorted(map(_brief, report["checkpoints"])):
            lines += point[1:]
        lines += [f"  waiting at {q['node']}: {one_line(q['value'])}" for q in report["interrupts"]]
        self.say(*lines, "")


def _brief(point: dict[str, Any]) -> list[str]:
    """The checkpoint's ID, to sort by, and then its lines."""
    indent = "  " * (point["ns"].count("|") + 2 if point["ns"] else 1)
    step = "?" if point["step"] is None else point["step"]
    what = ", ".join(point["nodes"]) or point["source"] or "?"
    parts = [f"{indent}{step:>3}", point["id"], (point["time"] or "")[:19], what]
    parts += [f"{name}: {', '.join(point[name])}" for name in ("changed", "next") if point[name]]
    if "unreadable" in point:
        parts.append(f"unreadable: {point['unreadable']}")
    errors = [f"{indent}     {error['node']} raised {error['error']}" for error in point["errors"]]
    return [point["id"], "  ".join(parts), *errors]
