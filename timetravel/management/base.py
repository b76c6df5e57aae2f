"""What all commands share: a migrated archive, and errors of one line."""

import os
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

from django.core.management.base import BaseCommand, CommandError, CommandParser
from django.db import DatabaseError, InterfaceError, OperationalError, connection
from django.db.migrations.exceptions import MigrationSchemaMissing

from timetravel import conf
from timetravel.accounts import safeguards
from timetravel.archive.schema import migrate_if_needed
from timetravel.archive.status import derive_outdated
from timetravel.audit.retention.encryption import encrypt_clear_rows
from timetravel.errors import Invalid, TimetravelError, first_line
from timetravel.runner.protocol.jobs import GraphSpec
from timetravel.runs.graphs.registry import gather_specs
from timetravel.sources.agent_servers.connection import headers_from_environment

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
        parser.allow_abbrev = False  # or --python could be taken for Django's --pythonpath
        parser.__class__ = _Parser
        return parser

    def needs_archive(self, options: dict[str, Any]) -> bool:
        return True

    def check_input(self, options: dict[str, Any]) -> None:
        """Raise before the data folder is made, so that a mistake leaves nothing behind."""

    def run(self, **options: Any) -> None:
        raise NotImplementedError

    def say(self, *lines: str) -> None:
        """Print lines that may hold stored text."""
        for line in lines:
            self.stdout.write(shown(line))

    def note(self, text: str) -> None:
        """Print a remark on standard error, without the colour of an error."""
        self.stderr.write(text, style_func=str)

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


def add_verbs(parser: CommandParser) -> Callable[[str, str], Any]:
    """A function that adds a verb by its name and summary, and returns its `add_argument`."""
    verbs = parser.add_subparsers(dest="verb", metavar="VERB", required=True, parser_class=_Parser)
    return lambda name, about: verbs.add_parser(name, help=about, description=about).add_argument


def add_graph_arguments(parser: CommandParser) -> None:
    parser.add_argument("--graphs", default="", metavar="langgraph.json", help="the graphs to run")
    parser.add_argument(
        "--graph", action="append", default=[], metavar="module:attr", help="one more; repeatable"
    )
    parser.add_argument(
        "--python",
        default="",
        metavar="PATH",
        help="the interpreter that runs them; default: that of the active virtual environment",
    )


def named_graphs(options: dict[str, Any]) -> list[GraphSpec]:
    """The graphs that the options of `add_graph_arguments` and `timetravel.toml` name."""
    return gather_specs(
        options.get("graphs", ""), options.get("graph", ()), options.get("python", "")
    )


def add_header_arguments(parser: CommandParser) -> None:
    parser.add_argument(
        "--server", default="", metavar="URL", help="the Agent Server or Aegra that writes to STORE"
    )
    parser.add_argument(
        "--api-key-env", default="", metavar="VARIABLE", help="holds an Agent Server's API key"
    )
    parser.add_argument(
        "--header-env",
        action="append",
        default=[],
        metavar="HEADER=VARIABLE",
        help="a header for an Agent Server, and the variable that holds its value; repeatable",
    )


def named_headers(options: dict[str, Any]) -> dict[str, str]:
    """The headers that the options of `add_header_arguments` name, with their values."""
    pairs = [re.fullmatch(r"([\w-]+)=(.*)", text) for text in options.get("header_env", ())]
    if not all(pairs):
        raise Invalid("Give --header-env a header and a variable: Authorization=MY_TOKEN.")
    variables = {pair[1]: pair[2] for pair in pairs if pair}
    return headers_from_environment(variables, options.get("api_key_env", ""))
