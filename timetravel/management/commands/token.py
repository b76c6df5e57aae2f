"""The `token` command."""

import datetime as dt
from typing import Any

from django.core.management.base import CommandParser
from django.utils import timezone

from timetravel.accounts.tokens import create_token, read_expiry, revoke_tokens
from timetravel.audit.events import SHELL
from timetravel.errors import Invalid
from timetravel.management import base
from timetravel.models import Role, Token


class Command(base.Command):
    help = "Create an API token and print it, list the tokens, or revoke those of a name or an ID."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("verb", choices=["create", "list", "revoke"])
        parser.add_argument("name", metavar="NAME", nargs="?", help="shown in the audit trail")
        parser.add_argument("--role", help=", ".join(Role.values))
        parser.add_argument("--source", action="append", help="repeatable; default: all sources")
        parser.add_argument(
            "--expires", default="never", metavar="WHEN", help="12h, 90d or a date; default: never"
        )
        parser.add_argument("--id", type=int, help="revoke: one token, as `list` numbers it")

    def check_input(self, options: dict[str, Any]) -> None:
        verb, named = options["verb"], options["name"] is not None
        if verb == "create" and not named:
            raise Invalid("A token needs a NAME.")
        if verb == "create" and options["role"] is None:
            raise Invalid(f"A token needs a --role: {', '.join(Role.values)}.")
        if verb == "revoke" and named == (options["id"] is not None):
            raise Invalid("Name the tokens to revoke by either NAME or --id.")
        if verb != "create" and (options["source"] or options["expires"] != "never"):
            raise Invalid("Only token create takes --source and --expires.")
        read_expiry(options["expires"])

    def run(self, **options: Any) -> None:
        verb, name = options["verb"], options["name"]
        if verb == "list":
            self._list(name)
        elif verb == "revoke":
            self.say(f"Revoked {revoke_tokens(actor=SHELL, name=name, key=options['id'])}.")
        else:
            secret = create_token(
                actor=SHELL,
                name=name,
                role=options["role"],
                sources=options["source"] or (),
                expires_at=read_expiry(options["expires"]),
            )
            self.stdout.write(secret)

    def _list(self, name: str | None) -> None:
        rows = [
            (
                *(token.pk, token.name, token.role, _sources(token), token.state),
                *(_time(token.expires_at), _time(token.last_used_at)),
            )
            for token in Token.objects.prefetch_related("scopes").order_by("pk")
            if name in (None, token.name)
        ]
        head = ("ID", "NAME", "ROLE", "SOURCES", "STATE", "EXPIRES", "LAST USED")
        self.stdout.write(base.table(head, rows))


def _sources(token: Token) -> str:
    names = ", ".join(scope.name for scope in token.scopes.all())
    return "all" if token.everywhere else names or "none left"


def _time(time: dt.datetime | None) -> str:
    return f"{timezone.localtime(time):%Y-%m-%d %H:%M}" if time else "never"
