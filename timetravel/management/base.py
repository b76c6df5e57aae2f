"""What all commands share: a migrated archive, and errors of one line."""

import os
import sys
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

from django.core.management.base import BaseCommand, CommandError, CommandParser
from django.db import DatabaseError, InterfaceError, OperationalError, connection
from django.db.migrations.exceptions import MigrationSchemaMissing
from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from timetravel import conf
from timetravel.accounts import safeguards
from timetravel.archive.queries import source_counts
from timetravel.archive.schema import migrate_if_needed
from timetravel.archive.status import derive_outdated
from timetravel.audit.retention.encryption import encrypt_clear_rows
from timetravel.errors import Invalid, TimetravelError, first_line
from timetravel.formats.english import counted
from timetravel.models import Source
from timetravel.sources.sync import sync_source

_UNUSABLE = "The archive database cannot be used."


class _Parser(CommandParser):
    def error(self, message: str) -> NoReturn:
        if not self.called_from_command_line:
            raise CommandError(message)
        self.exit(2, f"{self.prog}: {message}\n")


class Command(BaseCommand):
    """A command that defines `run`, which finds the archive migrated and its policies in force."""

    needs_policies = True  # it refuses to run without those that the archive remembers
    remembers_policies = True  # False where it promises to change nothing
    requires_system_checks: list[str] = []
    suppressed_base_arguments = {
        *("--version", "--verbosity", "--settings", "--pythonpath"),
        *("--traceback", "--no-color", "--force-color"),
    }

    def create_parser(self, prog_name: str, subcommand: str, **kwargs: Any) -> CommandParser:
        parser = super().create_parser(prog_name, subcommand, **kwargs)
        parser.__class__ = _Parser
        return parser

    def needs_archive(self, options: dict[str, Any]) -> bool:
        return True

    def check_input(self, options: dict[str, Any]) -> None:
        """Raise before the data folder is made, so that a mistake leaves nothing behind."""

    def run(self, **options: Any) -> None:
        raise NotImplementedError

    def handle(self, *args: Any, **options: Any) -> None:
        try:
            conf.current()
            conf.read_only()
            self.check_input(options)
            if self.needs_archive(options):
                _open_archive()
                self._take_up_policies()
            self.run(**options)
        except TimetravelError as error:
            self._fail(str(error))
        except (OperationalError, InterfaceError) as error:
            self._fail(f"{_UNUSABLE} {first_line(error)}")
        except BrokenPipeError:  # as in `timetravel history | head`
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())

    def _take_up_policies(self) -> None:
        """Find the archive's policies, and only then derive anything by them."""
        safeguards.follow_file()
        if self.needs_policies:
            safeguards.prefer_pinned_file()
            safeguards.require_policies()
            if self.remembers_policies:
                safeguards.remember_policies(serving=False)
            if derive_outdated():  # after an upgrade, or once the store's key is given
                encrypt_clear_rows()

    def _fail(self, message: str) -> NoReturn:
        if not getattr(self, "_called_from_command_line", False):
            raise CommandError(message)
        sys.exit(f"timetravel: {' '.join(message.splitlines())}")


def _open_archive() -> None:
    settings = connection.settings_dict
    if not (settings["NAME"] or settings["OPTIONS"].get("service")):
        raise Invalid("TIMETRAVEL_DATABASE_URL must name a database: postgresql://HOST/DATABASE.")
    try:
        migrate_if_needed()
    except (DatabaseError, MigrationSchemaMissing) as error:
        # The second only wraps the database's own refusal, such as a missing grant.
        cause = error.__context__ if isinstance(error, MigrationSchemaMissing) else None
        raise Invalid(f"{_UNUSABLE} {first_line(cause or error)}") from error


def shown(text: str) -> str:
    """Stored text with its control characters spelt out, so that it cannot drive a terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def table(head: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Rows as aligned columns of text."""
    lines = [[shown(str(cell)) for cell in row] for row in (head, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def sync_with_progress(source: Source, *, full: bool = False) -> str:
    """Sync a source with a progress bar. Returns a line that says what the archive has of it."""
    bar: tqdm[NoReturn] | None = None

    def advance(done: int, total: int) -> None:
        nonlocal bar
        if bar is None and total:
            pace = 0.1 if sys.stderr.isatty() else 5
            bar = tqdm(desc=source.name, total=total, unit=" checkpoints", mininterval=pace)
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
