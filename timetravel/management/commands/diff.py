"""`timetravel diff`: print what differs between two checkpoints."""

import json
from typing import Any

from django.core.management.base import CommandParser

from timetravel.archive.history import ArchivedHistory, before_unseen
from timetravel.errors import Invalid
from timetravel.management import arguments, base
from timetravel.models import Thread


class Command(base.Command):
    help = "Print what differs between two checkpoints. With none: what the last step changed."

    def add_arguments(self, parser: CommandParser) -> None:
        arguments.add_thread_arguments(parser)
        parser.add_argument("before", metavar="FROM", nargs="?", help=arguments.CHECKPOINT_HELP)
        parser.add_argument("after", metavar="TO", nargs="?", default="head", help="default: head")
        parser.add_argument(
            "--experiment",
            metavar="NAME",
            help="take TO from this experiment; FROM is then the live head by default",
        )

    def run(self, **options: Any) -> None:
        thread = other = arguments.find_thread(options["thread_id"], options["source"])
        named = options["before"]
        if options["experiment"] is not None:
            other, named = _experiment(thread, options["experiment"]), named or "head"
        after = arguments.find_checkpoint(other, options["after"])
        before = (
            _parent(thread) if named is None else (thread, arguments.find_checkpoint(thread, named))
        )
        changes = arguments.changes_between(before, (other, after))
        if options["json"]:
            self.stdout.write(json.dumps(arguments.changes_as_json(changes)))
        elif changes:
            self.stdout.write("\n".join(arguments.change_lines(changes)))
        else:
            self.note("The two states are the same.")


def _parent(thread: Thread) -> arguments.Place | None:
    history = ArchivedHistory(thread)
    head = history.outline(thread.head)
    if head is None:
        return None
    if head.parent is None:
        earlier = before_unseen(thread, head.key)
        return (thread, earlier) if earlier else None
    if history.stored(head.parent) is None:
        raise Invalid("The checkpoint before the head is not stored. Name one to compare with.")
    return thread, head.parent


def _experiment(thread: Thread, name: str) -> Thread:
    """The thread of the newest experiment of that name that has run."""
    named = Thread.objects.filter(
        experiment__root=thread, experiment__name=name, experiment__deleted=False
    )
    if found := named.filter(checkpoint_count__gt=0).order_by("pk").last():
        return found
    raise Invalid(f"This thread has no experiment named {name!r} that has run.")
