import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from django.core.management.base import CommandParser
from tqdm import tqdm

from timetravel.audit.actors import SHELL
from timetravel.errors import Invalid
from timetravel.logs.importing import Imported, import_file
from timetravel.logs.times import DATE_ORDERS
from timetravel.management import base


class Command(base.Command):
    help = "Import business logs: JSON Lines, logfmt, CSV or plain text, gzipped or not."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("verb", choices=["import"])
        parser.add_argument("files", metavar="FILE", nargs="+", help="or - for standard input")
        parser.add_argument("--source", default="", help="link only to this source's threads")
        parser.add_argument("--timezone", default="", help="of times with no zone; by default UTC")
        parser.add_argument("--date-order", default="", choices=DATE_ORDERS, help="of 01/02/2026")
        parser.add_argument("--encoding", default="", help="if not UTF-8 or UTF-16")

    def run(self, **options: Any) -> None:
        for name in options["files"]:
            imported = self._import(name, options)
            stored = imported.stored
            remarks = [f"{name}, line {bad.number}: {bad.reason}." for bad in stored.bad_lines]
            if unlisted := stored.bad - len(stored.bad_lines):
                remarks.append(f"{unlisted:,} more bad lines are not listed.")
            for remark in (*remarks, *imported.notes):
                self.stderr.write(base.shown(remark), style_func=str)
            self.stdout.write(base.shown(imported.summary))

    def _import(self, name: str, options: dict[str, Any]) -> Imported:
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
