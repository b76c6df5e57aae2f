"""The `erase` command."""

import sys
from dataclasses import replace
from typing import Any

from django.core.management.base import CommandParser

from timetravel.archive.queries import source_named
from timetravel.audit.events import SHELL
from timetravel.audit.retention.erasure import erase, waiting_target
from timetravel.audit.retention.targets import Preview, Target, target_of
from timetravel.errors import Conflict, Invalid
from timetravel.formats.english import counted
from timetravel.management import base
from timetravel.management.arguments import add_thread_options, chosen_key, chosen_threads
from timetravel.models import RecentErasure, Source, Thread


class Command(base.Command):
    help = (
        "Erase threads for good, with their logs, search entries, experiments and the values in "
        "their audit entries."
    )

    def add_arguments(self, parser: CommandParser) -> None:
        add_thread_options(parser)
        parser.add_argument(
            "--deleted", action="store_true", help="those whose deletion in the store waits"
        )
        parser.add_argument("--reason", default="", help="kept in the audit trail")
        parser.add_argument(
            "--in-store",
            action="store_true",
            help="also delete them in the application's store, which ends their conversations",
        )
        parser.add_argument("--dry-run", action="store_true", help="only list what would go")
        parser.add_argument(
            "--preview", default="", metavar="TOKEN", help="erase only what that dry run listed"
        )
        parser.add_argument("--yes", action="store_true", help="do not ask first")

    def check_input(self, options: dict[str, Any]) -> None:
        if not options["deleted"]:
            chosen_key(options)
        elif options["thread_ids"] or options["key"] or not options["source"]:
            raise Invalid("--deleted takes --source NAME, and neither IDs nor --key.")

    def _target(self, options: dict[str, Any]) -> Target | None:
        """What to erase, or None if all of it is erased already."""
        source = source_named(options["source"]) if options["source"] else None
        if source and options["deleted"]:
            return waiting_target(SHELL, source)
        if key := chosen_key(options):
            target = target_of(SHELL, key, source)
            if not (target.threads or target.lines):
                raise Invalid(f"No thread or log line has the business key {options['key']!r}.")
            return target
        gone = tuple(_erased_already(options["thread_ids"], source))
        if gone:
            self.stdout.write(f"Erased already: {counted(len(gone), 'thread')}.")
        if not (left := [name for name in options["thread_ids"] if name not in gone]):
            return None
        target = target_of(SHELL, chosen_threads(options | {"thread_ids": left}), source)
        return replace(target, erased_ids=gone)

    def run(self, **options: Any) -> None:
        if (target := self._target(options)) is None:
            return
        target, in_store = target.as_previewed(options["preview"]), options["in_store"]
        if options["dry_run"] or not options["yes"]:
            self._show(preview := Preview(target, in_store=in_store))
            if options["dry_run"]:
                self.say(f"To erase no more than this, add: --preview {preview.token}")
                self.say("Nothing was changed.")
                return
            self._ask()
            target = target.as_previewed(preview.token)
        erased = erase(actor=SHELL, target=target, reason=options["reason"], in_store=in_store)
        if erased.threads or erased.log_lines:
            self.stdout.write("\n".join(erased.summary))
        for thread, why in erased.refused[1:]:
            self.note(base.shown(f"{thread.thread_id}: {why}"))
        if erased.refused:
            count, why = counted(len(erased.refused), "thread"), erased.refused[0].reason
            raise Conflict(base.shown(f"{count} could not be erased. {why}"))

    def _show(self, preview: Preview) -> None:
        for extent in preview.extents:
            thread = extent.thread
            self.say(f"{thread.source}: {thread.thread_id}: {extent.obstacle or extent.contents}")
        if preview.other_lines:
            self.stdout.write(f"And {counted(preview.other_lines, 'other log line')} with the key.")

    def _ask(self) -> None:
        if not sys.stdin.isatty():
            raise Invalid("Nothing was erased. Erasing cannot be undone: add --yes to go ahead.")
        self.stderr.write("This cannot be undone. Type erase to go ahead: ", str, ending="")
        self.stderr.flush()
        if sys.stdin.readline().strip() != "erase":
            raise Invalid("Nothing was erased.")


def _erased_already(thread_ids: list[str], source: Source | None) -> list[str]:
    """The IDs that were erased lately. A command can so be repeated, and a typo still fails."""
    threads = Thread.objects.filter(source=source) if source else Thread.objects.all()
    return [name for name in thread_ids if RecentErasure.has(name) and not threads.with_id(name)]
