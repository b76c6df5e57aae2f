"""The `policies` command."""

from typing import Any

from django.core.management.base import CommandParser
from django.utils import timezone

from timetravel.accounts import safeguards
from timetravel.audit.events import SHELL
from timetravel.errors import Invalid
from timetravel.management import base
from timetravel.models import Policies


class Command(base.Command):
    help = (
        "show: compare timetravel.toml with the policies that the archive remembers. accept: make "
        "the file's the archive's, although some were taken out."
    )
    needs_policies = False

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("verb", choices=["show", "accept"], nargs="?", default="show")
        parser.add_argument("--reason", default="", help="accept: why, for the audit trail")

    def check_input(self, options: dict[str, Any]) -> None:
        if options["verb"] == "accept" and not options["reason"].strip():
            raise Invalid("policies accept needs a --reason, which goes on the audit trail.")
        if options["verb"] == "show" and options["reason"]:
            raise Invalid("Only policies accept takes --reason.")

    def run(self, **options: Any) -> None:
        if options["verb"] == "show":
            self._show()
        elif not safeguards.changed_tables():
            self.say("The archive has these policies already.")
        else:
            for loss in safeguards.accept_policies(actor=SHELL, reason=options["reason"]):
                self.say(f"Dropped: {loss}")
            self.say("The archive has the new policies. Restart the server and any workers.")

    def _show(self) -> None:
        if known := Policies.objects.first():
            since = f"{timezone.localtime(known.since):%Y-%m-%d %H:%M}"
            self.say(f"On record: {known.path or 'no file is known'}, read at {since}")
        else:
            self.say("On record: no policies")
        self.say(f"Here: {safeguards.own_file() or 'no file'}")
        changed, lost = safeguards.changed_tables(), safeguards.lost_policies()
        self.say(f"Changed: {', '.join(changed) or 'nothing'}")
        for loss in lost:
            self.say(f"Missing: {loss}")
        if lost:
            raise Invalid('Put them back, or run: timetravel policies accept --reason "WHY"')
        if changed:
            self.say("Nothing is lost. The changes take effect when the server starts.")
