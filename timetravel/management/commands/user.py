"""The `user` command."""

from typing import Any

from django.core.management.base import CommandParser
from django.urls import reverse

from timetravel import conf
from timetravel.accounts import actions, users
from timetravel.accounts.throttle import lift_locks
from timetravel.accounts.tokens import administered_source
from timetravel.audit.events import SHELL
from timetravel.conf import PERSON_ROLES
from timetravel.errors import Invalid
from timetravel.management import base
from timetravel.models import Source
from timetravel.runs import cluster

_VERBS = ["add", "link", "remove", "disable", "enable", "unlock", "list"]


class Command(base.Command):
    help = (
        "add: give a person exactly these roles and print a one-time sign-in link. link: print a "
        "new link. remove: take their roles away. disable, enable: stop or allow signing in. "
        "unlock: lift the sign-in locks on NAME, or all. list: print everybody."
    )

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("verb", choices=_VERBS)
        parser.add_argument("name", metavar="NAME", nargs="?")
        parser.add_argument(
            "--role", action="append", help=f"repeatable: {', '.join(PERSON_ROLES)}"
        )
        parser.add_argument("--source", action="append", help="repeatable; default: all sources")
        parser.add_argument("--url", help="default: base_url, or where the archive was last served")
        parser.add_argument(
            "--revoke-tokens", action="store_true", help="also revoke every token that they made"
        )

    def check_input(self, options: dict[str, Any]) -> None:
        verb = options["verb"]
        if options["name"] is None and verb not in ("list", "unlock"):
            raise Invalid(f"user {verb} needs a NAME.")
        if verb == "add" and not options["role"]:
            raise Invalid(f"A user needs a --role: {', '.join(PERSON_ROLES)}.")
        if options["source"] and verb not in ("add", "remove"):
            raise Invalid("Only user add and user remove take --source.")
        if options["revoke_tokens"] and verb in ("list", "unlock"):
            raise Invalid(f"user {verb} does not take --revoke-tokens.")

    def run(self, **options: Any) -> None:
        verb, name = options["verb"], options["name"]
        user = None if name is None else users.find_user(name)
        if verb == "list":
            self._list(name or "")
        elif verb != "add" and name is not None and not user:
            raise Invalid(f"No user is named {name!r}.")
        elif verb == "unlock":
            self.stdout.write(f"Lifted {lift_locks(actor=SHELL, name=name)}.")
        else:
            had_admin = bool(users.admins())
            made = list(actions.tokens_made_by(user)) if user else []
            with users.keeping_an_admin(force=True):
                if user and options["revoke_tokens"]:
                    actions.revoke_tokens_of(actor=SHELL, user=user)
                self.stdout.write(self._change(verb, name, user, options))
            if ended := actions.ended_among(made):
                self.note(base.shown(ended))
            if had_admin and not users.admins():
                how = "timetravel user add NAME --role admin"
                self.note(f"That was the last admin. Add one with: {how}")

    def _change(self, verb: str, name: str, user: Any, options: dict[str, Any]) -> str:
        sources: list[Source | None]
        sources = [administered_source(SHELL, source) for source in options["source"] or ()]
        if verb in ("disable", "enable"):
            actions.set_active(actor=SHELL, user=user, active=verb == "enable", force=True)
            return f"{name} is {verb}d."
        if verb == "remove":
            actions.remove_roles(actor=SHELL, user=user, sources=sources, force=True)
            left = _roles(actions.Person(user, list(users.grants_of(user))))
            return f"{name} still has: {left}." if left else f"{name} has no roles now."
        if verb == "add":
            for source in sources or [None]:
                user = users.set_roles(
                    actor=SHELL, name=name, roles=options["role"], source=source, force=True
                )
        path = reverse("timetravel:sign-in-link", args=[users.issue_link(actor=SHELL, user=user)])
        if not options["url"] and (base_url := conf.base_url() or _served_at()):
            return f"{base_url.rstrip('/')}/{path.removeprefix(reverse('timetravel:home'))}"
        return str(options["url"] or "http://127.0.0.1:8000").rstrip("/") + path

    def _list(self, named: str) -> None:
        from timetravel.accounts.forms import PeopleFilter  # imports DRF, which is slow

        filters = PeopleFilter({"name": named}, actions.managed_users(SHELL))
        found = actions.as_people(SHELL, filters.qs)
        rows = [(person.name, person.state, _roles(person) or "none") for person in found]
        self.stdout.write(base.table(("NAME", "SIGN-IN", "ROLES"), rows))


def _served_at() -> str:
    """The address of a cluster's web process, or else of the data folder's last server."""
    urls = [process.url for process in cluster.processes() if process.url and process.alive]
    return urls[-1] if urls else conf.last_address()


def _roles(person: actions.Person) -> str:
    return "; ".join(
        f"{', '.join(roles)} on {source or 'all sources'}" for source, roles in person.roles
    )
