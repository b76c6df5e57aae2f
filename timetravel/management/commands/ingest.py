"""`timetravel ingest`, and the sync with a progress bar that `serve` starts with too."""

import sys
from collections.abc import Mapping
from typing import Any, NoReturn

from django.core.management.base import CommandParser
from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from timetravel.archive.queries import source_counts, source_named
from timetravel.audit.events import SHELL
from timetravel.errors import Invalid, SourceError
from timetravel.formats.english import counted
from timetravel.management import base
from timetravel.models import Source
from timetravel.sources.actions import attach, move_source, note_on_copy, note_on_server
from timetravel.sources.agent_servers.connection import ServerError
from timetravel.sources.backends import parse_address
from timetravel.sources.sync import sync_source


class Command(base.Command):
    help = "Attach a checkpoint store and sync it once. The store is only read."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("store", metavar="STORE", help="a SQLite path, or a URL")
        parser.add_argument("--name", default="", help="default: the file's, database's or host's")
        parser.add_argument(
            "--schema",
            default="",
            help="one of several: a Postgres schema, or MongoDB's DATABASE[/CHECKPOINTS/WRITES]",
        )
        base.add_header_arguments(parser)
        parser.add_argument("--full", action="store_true", help="compare every row, not just new")
        parser.add_argument(
            "--move", action="store_true", help="the store of the source --name has moved here"
        )

    def check_input(self, options: dict[str, Any]) -> None:
        if options["move"] and not options["name"]:
            raise Invalid("Say with --name which source has moved.")
        if options["move"] and options["server"]:
            raise Invalid("Move the store first, and then give it with --server.")
        headers = base.named_headers(options)
        check_store(options["store"], options["schema"], {} if options["server"] else headers)

    def run(self, **options: Any) -> None:
        place = {"address": options["store"], "schema": options["schema"]}
        place["headers"] = base.named_headers(options)
        if options["move"]:
            source = move_source(actor=SHELL, source=source_named(options["name"]), **place)
        else:
            source = attach(actor=SHELL, name=options["name"], server=options["server"], **place)
            if note := note_on_copy(source):
                self.note(note)
        self.stdout.write(sync_with_progress(source, full=options["full"]))
        source.refresh_from_db()
        for line in filter(None, (source.blind_spots, note_on_server(source))):
            self.note(line)
        if source.error:  # the rest was archived, but a script must not take it for all
            raise SourceError(source.error)


def check_store(text: str, schema: str, headers: Mapping[str, str]) -> None:
    """Raise unless the store can be read, without opening the archive."""
    try:
        parse_address(text).with_headers(headers).open(schema).close()
    except ServerError as error:
        # The archive may have its headers, from when it was attached.
        if headers or error.status not in (401, 403):
            raise


def sync_with_progress(source: Source, *, full: bool = False) -> str:
    """Sync a source with a progress bar. Returns a line that says what the archive has of it."""
    bar: tqdm[NoReturn] | None = None

    def advance(done: int, total: int) -> None:
        nonlocal bar
        if bar is None and total:
            pace = 0.1 if sys.stderr.isatty() else 5
            unit = f" {source.progress_unit}"
            bar = tqdm(desc=source.name, total=total, unit=unit, mininterval=pace)
        if bar is not None:
            bar.update(max(0, done - bar.n))

    try:
        with logging_redirect_tqdm():  # or a warning would continue the bar's line
            result = sync_source(source, progress=advance, full=full, may_fork=True)
    finally:
        if bar is not None:
            bar.close()
    counts = source_counts(source)
    line = (
        f"{source}: {counted(counts.threads, 'thread')}, "
        f"{counted(counts.checkpoints, 'checkpoint')} ({result.checkpoints:,} new)"
    )
    return line + (f", {counts.unreadable:,} unreadable" if counts.unreadable else "")
