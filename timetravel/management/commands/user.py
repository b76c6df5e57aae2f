from typing import Any

from django.core.management.base import CommandParser
from django.urls import reverse

from timetravel.access.users import find_user, issue_link, set_roles
from timetravel.audit.actors import SHELL
from timetravel.errors import Invalid
from timetravel.management import base
from timetravel.models import Role


class Command(base.Command):
    help = (
        "add: give a person these roles and print a one-time sign-in link. link: print a new "
        "link. remove: take all their roles away."
    )

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("verb", choices=["add", "link", "remove"])
        parser.add_argument("name", metavar="NAME")
        parser.add_argument("--role", action="append", help=f"repeatable: {', '.join(Role.values)}")
        parser.add_argument(
            "--url", default="http://127.0.0.1:8000", help="the dashboard's address"
        )

    def run(self, **options: Any) -> None:
        verb, name = options["verb"], options["name"]
        if verb == "add" and not options["role"]:
            raise Invalid(f"A user needs a --role: {', '.join(Role.values)}.")
        if verb != "add" and not find_user(name):
            raise Invalid(f"No user is named {name!r}.")
        if verb == "remove":
            set_roles(actor=SHELL, name=name, roles=[])
            self.stdout.write(f"{name} has no roles now.")
            return
        if verb == "add":
            set_roles(actor=SHELL, name=name, roles=options["role"])
        secret = issue_link(actor=SHELL, user=find_user(name))
        path = reverse("timetravel:sign-in-link", args=[secret])
        self.stdout.write(options["url"].rstrip("/") + path)
