"""Naming a thread and a checkpoint on the command line, and printing how two states differ."""

import json
from collections.abc import Iterator

from django.core.management.base import CommandParser

from timetravel.access.masking import masked
from timetravel.archive.history import ArchivedHistory
from timetravel.archive.queries import all_threads, source_named
from timetravel.archive.steps import Steps
from timetravel.errors import Invalid
from timetravel.executor.position import line_to
from timetravel.formats.diffing import Change, diff_fields
from timetravel.formats.gist import differences
from timetravel.formats.messages import as_message
from timetravel.formats.rows import Key
from timetravel.formats.values import plain
from timetravel.models import Thread

from .base import shown

CHECKPOINT_HELP = "a checkpoint's ID, a step's number, before:NODE or head"
Place = tuple[Thread, Key]


def add_thread_arguments(parser: CommandParser) -> None:
    parser.add_argument("thread_id", metavar="THREAD_ID")
    parser.add_argument("--source", metavar="NAME", help="if several sources have that ID")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def find_thread(thread_id: str, source: str | None = None) -> Thread:
    threads = all_threads().filter(digest=Thread.digest_of(thread_id))
    found = list(threads if source is None else threads.filter(source=source_named(source)))
    if len(found) > 1:
        names = ", ".join(sorted(thread.source.name for thread in found))
        raise Invalid(f"{thread_id!r} is in several sources ({names}). Choose with --source.")
    if not found:
        raise Invalid(f"No thread has the ID {thread_id!r}.")
    return found[0]


def find_checkpoint(thread: Thread, text: str) -> Key:
    """Steps and nodes repeat across branches, so they are looked for on the live one."""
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
    """A message is cut down to what it says. `--json` has all of it."""
    if message := as_message(value):
        calls = [[c.get("name"), c.get("args")] for c in message.tool_calls if isinstance(c, dict)]
        return " ".join([message.role, *map(_text, [message.content, *calls])])
    return json.dumps(plain(value), ensure_ascii=False)
