"""The `retention` command."""

import json
from typing import Any

from django.core.management.base import CommandParser

from timetravel import conf
from timetravel.archive.queries import source_named
from timetravel.audit.events import SHELL
from timetravel.audit.retention import compaction, holds
from timetravel.audit.retention.erasure import keep_deleted
from timetravel.audit.retention.reports import RetentionCounts, RetentionReport
from timetravel.audit.retention.rounds import OFF, apply_retention
from timetravel.errors import Conflict, Invalid
from timetravel.formats.english import counted, size
from timetravel.management import base
from timetravel.management.arguments import add_thread_options, chosen_threads


class Command(base.Command):
    help = (
        "plan: show what retention would remove. apply: remove it. hold, lift, holds: manage legal "
        "holds. keep: keep the threads whose deletion in a store waits for an admin. "
        "compact: free the space of what was removed."
    )

    def add_arguments(self, parser: CommandParser) -> None:
        verbs = ["plan", "apply", "hold", "lift", "holds", "keep", "compact"]
        parser.add_argument("verb", choices=verbs)
        add_thread_options(parser)
        parser.add_argument("--reason", default="", help="of a hold; lift takes only those with it")
        parser.add_argument("--dry-run", action="store_true", help="with apply, the same as plan")
        parser.add_argument("--json", action="store_true", help="plan or apply, as JSON Lines")
        parser.add_argument(
            "--rewrite", action="store_true", help="compact Postgres with VACUUM FULL, which locks"
        )

    def check_input(self, options: dict[str, Any]) -> None:
        """Refuse options that the verb would ignore, and so do more than was meant."""
        verb = options["verb"]
        given = {"THREAD_ID": options["thread_ids"]}
        names = ("key", "source", "reason", "dry_run", "json", "rewrite")
        given |= {f"--{name.replace('_', '-')}": options[name] for name in names}
        of_holds = ("THREAD_ID", "--key", "--source", "--reason")
        of_rounds = ("--dry-run", "--json")
        takes = {"hold": of_holds, "lift": of_holds, "plan": of_rounds, "apply": of_rounds}
        takes["compact"] = ("--rewrite",)
        if verb == "keep" and not given.pop("--source"):
            raise Invalid("Name the source: retention keep --source NAME.")
        for name, value in given.items():
            if value and name not in takes.get(verb, ()):
                raise Invalid(f"retention {verb} takes no {name}.")

    def run(self, **options: Any) -> None:
        verb = options["verb"]
        if verb in ("plan", "apply"):
            self._apply(verb == "plan" or options["dry_run"], options["json"])
        elif verb == "hold":
            threads = list(chosen_threads(options))
            for thread in threads:
                holds.place_hold(actor=SHELL, thread=thread, reason=options["reason"])
            self.stdout.write(f"Placed a legal hold on {counted(len(threads), 'thread')}.")
        elif verb == "lift":
            self._lift(options)
        elif verb == "holds":
            self._list()
        elif verb == "keep":
            count = keep_deleted(actor=SHELL, source=source_named(options["source"]))
            self.stdout.write(f"The archive keeps {counted(count, 'thread')}.")
        else:
            self._compact(options["rewrite"])

    def _apply(self, dry_run: bool, as_json: bool) -> None:
        settings = conf.current().retention
        report = apply_retention(actor=SHELL, dry_run=dry_run)
        if not settings.on:
            self.note(f"{OFF} This is what it would do.")
        for tally in report.tallies:
            self.stdout.write(json.dumps(tally.dump()) if as_json else _describe(tally, report))
        if not as_json and (dry_run or not report.tallies):
            self.stdout.write("Nothing was changed." if report.tallies else "There is no source.")
        if not dry_run and settings.compact_every_hours and compaction.is_due():
            before = compaction.archive_size()
            compaction.compact_soon()
            now = f"The archive takes {size(compaction.archive_size())}; it took {size(before)}."
            (self.stderr if as_json else self.stdout).write(now, style_func=str)
        if failed := [tally for tally in report.tallies if tally.error]:
            raise Invalid(base.shown(f"{failed[0].source}: {failed[0].error}"))

    def _lift(self, options: dict[str, Any]) -> None:
        found = holds.holds_of(SHELL).filter(thread__in=chosen_threads(options))
        if options["reason"]:
            found = found.filter(reason=options["reason"].strip())
        reasons = sorted(set(found.values_list("reason", flat=True)))
        if not reasons:
            raise Invalid("There is no such hold. `timetravel retention holds` lists them.")
        if len(reasons) > 1:
            raise Invalid(f"Choose a hold with --reason: {', '.join(map(repr, reasons))}.")
        for hold in found:
            holds.lift_hold(actor=SHELL, hold=hold)
        self.stdout.write(f"Lifted {counted(len(found), 'legal hold')}.")

    def _list(self) -> None:
        found = holds.holds_of(SHELL)
        for hold in found:
            columns = (hold.thread.source.name, hold.thread.thread_id, f"{hold.placed_at:%F}")
            self.stdout.write("\t".join(map(base.shown, (*columns, hold.actor_name, hold.reason))))
        if not found:
            self.note("No thread is under a legal hold.")

    def _compact(self, rewrite: bool) -> None:
        before = compaction.archive_size()
        result = compaction.compact_now(actor=SHELL, rewrite=rewrite)
        if result == compaction.Compacted.PENDING:
            raise Conflict("Another connection is still reading SQLite's log. Try again later.")
        after = size(compaction.archive_size())
        self.stdout.write(f"{result.value} The archive takes {after}; it took {size(before)}.")


def _describe(tally: RetentionCounts, report: RetentionReport) -> str:
    amounts = f"{counted(tally.checkpoints, 'checkpoint')} and {counted(tally.writes, 'write')}"
    verb = "Would remove" if report.dry_run else "Removed"
    lines = [f"{tally.source}: {tally.title.lower()}"]
    if tally.threads:
        lines.append(f"{verb} {amounts} of {counted(tally.threads, 'thread')}: {tally.size}.")
    lines += filter(None, [*tally.reasons, tally.error])
    return "\n  ".join(map(base.shown, lines if lines[1:] else [*lines, "Nothing is due."]))
