"""Naming threads on the command line, for the commands that hold or erase them."""

from typing import Any

from django.core.management.base import CommandParser
from django.db.models import QuerySet

from timetravel.archive.queries import source_named
from timetravel.errors import Invalid
from timetravel.models import Thread
from timetravel.retention.keys import BusinessKey


def add_thread_options(parser: CommandParser) -> None:
    parser.add_argument("thread_ids", metavar="THREAD_ID", nargs="*")
    parser.add_argument("--key", metavar="NAME=VALUE", help="all threads with this business key")
    parser.add_argument("--source", default="", help="only this source's threads")


def chosen_key(options: dict[str, Any]) -> BusinessKey | None:
    if bool(options["thread_ids"]) == (options["key"] is not None):
        raise Invalid("Name the threads either by their IDs or with --key NAME=VALUE.")
    return None if options["key"] is None else BusinessKey.parse(options["key"])


def chosen_threads(options: dict[str, Any]) -> QuerySet[Thread]:
    """At least one. An ID that two sources use for different threads is refused."""
    key = chosen_key(options)
    threads = (key.threads() if key else Thread.objects.all()).select_related("source")
    if options["source"]:
        threads = threads.filter(source=source_named(options["source"]))
    if key and not threads.exists():
        raise Invalid(f"No thread has the business key {options['key']!r}.")
    for thread_id in options["thread_ids"]:
        found = list(threads.filter(digest=Thread.digest_of(thread_id)))
        if not found:
            raise Invalid(f"No thread has the ID {thread_id!r}.")
        if len(found) > 1:
            names = ", ".join(sorted(thread.source.name for thread in found))
            raise Invalid(f"Several sources have {thread_id!r}. Choose with --source: {names}.")
    digests = list(map(Thread.digest_of, options["thread_ids"]))
    return threads if key else threads.filter(digest__in=digests)
