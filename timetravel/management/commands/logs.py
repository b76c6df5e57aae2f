"""`timetravel logs`: import business logs, list the imports, or undo one."""

import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from django.core.management.base import CommandParser
from django.utils import timezone
from tqdm import tqdm

from timetravel.audit.events import SHELL
from timetravel.errors import Invalid
from timetravel.formats.english import counted
from timetravel.management import base
from timetravel.models import LogImport
from timetravel.threads.logs.actions import Imported, import_file, imports_for, undo_import
from timetravel.threads.logs.times import DATE_ORDERS


class Command(base.Command):
    help = "Import business logs, list the imports, or undo one."

    def add_arguments(self, parser: CommandParser) -> None:
        verb = base.add_verbs(parser)
        add = verb("import", "read JSON, logfmt, CSV or plain text, gzipped or not")
        add("files", metavar="FILE", nargs="+", help="or - for standard input")
        add("--source", default="", help="link only to this source's threads")
        add("--timezone", default="", help="of times with no zone; by default UTC")
        add("--date-order", default="", choices=DATE_ORDERS, help="of 01/02/2026")
        add("--encoding", default="", help="if not UTF-8 or UTF-16")
        verb("list", "show the imports, newest first")
        add = verb("undo", "delete the lines that an import added or corrected")
        add("id", metavar="ID", type=int, help="as `list` numbers it")

    def run(self, **options: Any) -> None:
        getattr(self, f"_{options['verb']}")(options)

    def _list(self, options: dict[str, Any]) -> None:
        rows = [
            (
                *(each.pk, each.filename, each.source_name or "any", each.timezone or "-"),
                f"{each.line_count:,}",
                f"{timezone.localtime(each.imported_at):%Y-%m-%d %H:%M}",
                *(each.actor_name, each.undone_by or "-"),
            )
            for each in imports_for(SHELL)
        ]
        head = ("ID", "FILE", "SOURCE", "ZONE", "LINES", "IMPORTED", "BY", "UNDONE BY")
        self.stdout.write(base.table(head, rows))

    def _undo(self, options: dict[str, Any]) -> None:
        key = options["id"]
        try:
            deleted = undo_import(actor=SHELL, key=key)
        except LogImport.DoesNotExist:
            raise Invalid(f"No import has the ID {key}. See `timetravel logs list`.") from None
        self.stdout.write(f"Deleted {counted(deleted, 'line')}.")

    def _import(self, options: dict[str, Any]) -> None:
        for name in options["files"]:
            imported = self._read(name, options)
            stored = imported.stored
            remarks = [f"{name}, line {bad.number}: {bad.reason}." for bad in stored.bad_lines]
            if unlisted := stored.bad - len(stored.bad_lines):
                remarks.append(f"{unlisted:,} more bad lines are not listed.")
            for remark in (*remarks, *imported.notes):
                self.note(base.shown(remark))
            self.say(imported.summary)

    def _read(self, name: str, options: dict[str, Any]) -> Imported:
        try:
            opened = nullcontext(sys.stdin.buffer) if name == "-" else Path(name).open("rb")  # noqa: SIM115
        except OSError as error:
            raise Invalid(f"{name} cannot be read: {error.strerror}.") from None
        with opened as file, tqdm(unit=" lines", delay=2, disable=None) as bar:
            return import_file(
                actor=SHELL,
                file=file,
                filename="standard input" if name == "-" else Path(name).name,
                progress=bar.update,
                **{key: options[key] for key in ("source", "timezone", "date_order", "encoding")},
            )
