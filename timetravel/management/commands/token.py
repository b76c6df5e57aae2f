from typing import Any

from django.core.management.base import CommandParser

from timetravel.access.tokens import create_token, revoke_tokens
from timetravel.audit.actors import SHELL
from timetravel.errors import Invalid
from timetravel.management import base
from timetravel.models import Role


class Command(base.Command):
    help = "Create an API token and print it, or revoke the tokens of a name."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("verb", choices=["create", "revoke"])
        parser.add_argument("name", metavar="NAME", help="shown in the audit trail")
        parser.add_argument("--role", help=", ".join(Role.values))

    def run(self, **options: Any) -> None:
        if options["verb"] == "revoke":
            self.stdout.write(f"Revoked {revoke_tokens(actor=SHELL, name=options['name'])}.")
        elif options["role"] is None:
            raise Invalid(f"A token needs a --role: {', '.join(Role.values)}.")
        else:
            self.stdout.write(create_token(actor=SHELL, name=options["name"], role=options["role"]))
