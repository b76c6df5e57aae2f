"""Naming threads and checkpoints on the command line, and printing how two states differ."""

import json
from collections.abc import Iterator
from typing import Any

from django.core.management.base import CommandParser
from django.db.models import QuerySet

from timetravel.accounts.masking import masked
from timetravel.archive.history import ArchivedHistory, Steps
from timetravel.archive.queries import source_named
from timetravel.audit.retention.targets import BusinessKey
from timetravel.errors import Invalid
from timetravel.formats.diffs import Change, diff_fields, differences
from timetravel.formats.messages import as_message
from timetravel.formats.rows import Key
from timetravel.formats.values import plain
from timetravel.models import Thread
from timetravel.runs.live_actions.preconditions import line_to

from .base import shown

CHECKPOINT_HELP = "a checkpoint's ID, a step's number, before:NODE or head"
Place = tuple[Thread, Key]


def add_thread_options(parser: CommandParser) -> None:
    parser.add_argument("thread_ids", metavar="THREAD_ID", nargs="*")
    parser.add_argument("--key", metavar="NAME=VALUE", help="all threads with this business key")
    parser.add_argument("--source", default="", help="only this source's threads")


def chosen_key(options: dict[str, Any]) -> BusinessKey | None:
    if bool(options["thread_ids"]) == (options["key"] is not None):
        raise Invalid("Name the threads either by their IDs or with --key NAME=VALUE.")
    return None if options["key"] is None else BusinessKey.parse(options["key"])


def chosen_threads(options: dict[str, Any]) -> QuerySet[Thread]:
    """The threads that the options of `add_thread_options` name: at least one."""
    key = chosen_key(options)
    threads = (key.threads() if key else Thread.objects.all()).select_related("source")
    if options["source"]:
        threads = threads.filter(source=source_named(options["source"]))
    if key and not threads.exists():
        raise Invalid(f"No thread has the business key {options['key']!r}.")
    for thread_id in options["thread_ids"]:
        only_thread(threads, thread_id)
    digests = list(map(Thread.digest_of, options["thread_ids"]))
    return threads if key else threads.filter(digest__in=digests)


def add_thread_arguments(parser: CommandParser) -> None:
    parser.add_argument("thread_id", metavar="THREAD_ID")
    parser.add_argument("--source", metavar="NAME", help="if several sources have that ID")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def find_thread(thread_id: str, source: str | None = None) -> Thread:
    return only_thread(Thread.objects.with_checkpoints(), thread_id, source)


def only_thread(threads: QuerySet[Thread], thread_id: str, source: str | None = None) -> Thread:
    """The one of these threads that has this ID. An ID that two sources use is refused."""
    threads = threads.filter(digest=Thread.digest_of(thread_id))
    found = list(threads if source is None else threads.filter(source=source_named(source)))
    if not found:
        raise Invalid(f"No thread has the ID {thread_id!r}.")
    if len(found) > 1:
        names = ", ".join(sorted(thread.source.name for thread in found))
        raise Invalid(f"Several sources have {thread_id!r}. Choose with --source: {names}.")
    return found[0]


def find_checkpoint(thread: Thread, text: str) -> Key:
    """The checkpoint that the text names. Steps and nodes are looked for on the live branch."""
    if found := ArchivedHistory(thread).find(None if text == "head" else text or "?", None):
        return found.key
    steps = Steps(thread)
    live = line_to(steps, thread.head_id)
    keys = {step.key for step in live}
    inside = [step for step in reversed(steps.values()) if Key("", step.enclosing_id) in keys]
    for step in live:
        if text == str(step.step):
            return step.key
    for step in (*live, *inside):
        if text in (f"before:{node}" for node in step.summary.get("next", ())):
            return step.key
    raise Invalid(f"{text!r} is no checkpoint of this thread. Give {CHECKPOINT_HELP}.")


def changes_between(before: Place | None, after: Place) -> list[Change]:
    places = [place for place in (before, after) if place]
    states = [ArchivedHistory(thread).state(key) for thread, key in places]
    for state in states:
        if state.problem:
            raise Invalid(f"A checkpoint cannot be compared: it is {state.problem.reason}.")
    compare = differences if before and before[0] != after[0] else diff_fields
    changes = compare(states[0].values if before else {}, states[-1].values)
    return list(masked(changes, after[0].source))


def changes_as_json(changes: list[Change]) -> dict[str, object]:
    names = [change.name for change in changes]
    return {"changed_fields": names, "changes": [change.as_json() for change in changes]}


def change_lines(changes: list[Change], path: str = "") -> Iterator[str]:
    for change in changes:
        name = f"{path}.{change.name}" if path else change.name
        if change.parts:
            yield from change_lines(change.parts, name)
            continue
        sides = ("-", change.before, "added"), ("+", change.after, "removed")
        for sign, value, absent in sides:
            if change.kind != absent:
                yield shown(f"{sign} {name}: {_text(value)}")


def _text(value: object) -> str:
    """A value to print. A message is cut down to what it says; `--json` has all of it."""
    if message := as_message(value):
        calls = [[c.get("name"), c.get("args")] for c in message.tool_calls if isinstance(c, dict)]
        return " ".join([message.role, *map(_text, [message.content, *calls])])
    return json.dumps(plain(value), ensure_ascii=False)
