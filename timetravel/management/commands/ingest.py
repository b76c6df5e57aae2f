from typing import Any

from django.core.management.base import CommandParser

from timetravel.archive.queries import source_named
from timetravel.audit.events import SHELL
from timetravel.errors import Invalid, SourceError
from timetravel.management import base
from timetravel.management.base import sync_with_progress
from timetravel.sources.actions import attach, move_source, note_on_copy
from timetravel.sources.backends import parse_address


class Command(base.Command):
    help = "Attach a checkpoint store and sync it once. The store is only read."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("store", metavar="STORE", help="a SQLite path or a postgresql:// URL")
        parser.add_argument("--name", default="", help="default: the file's or database's name")
        parser.add_argument("--schema", default="", help="the Postgres schema, if several have one")
        parser.add_argument("--full", action="store_true", help="compare every row, not just new")
        parser.add_argument(
            "--move", action="store_true", help="the store of the source --name has moved here"
        )

    def check_input(self, options: dict[str, Any]) -> None:
        if options["move"] and not options["name"]:
            raise Invalid("Say with --name which source has moved.")
        parse_address(options["store"]).open(options["schema"]).close()

    def run(self, **options: Any) -> None:
        place = {"address": options["store"], "schema": options["schema"]}
        if options["move"]:
            source = move_source(actor=SHELL, source=source_named(options["name"]), **place)
        else:
            source = attach(actor=SHELL, name=options["name"], **place)
            if note := note_on_copy(source):
                self.stderr.write(note, style_func=str)
        self.stdout.write(sync_with_progress(source, full=options["full"]))
        source.refresh_from_db()
        if source.error:  # the rest was archived, but a script must not take it for all
            raise SourceError(source.error)
