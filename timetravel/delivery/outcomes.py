"""Telling the owning application what a live run did."""

import logging
from collections import Counter
from itertools import dropwhile
from typing import Any

from django.db import transaction

from timetravel.archive import queue
from timetravel.archive.history import ArchivedHistory
from timetravel.archive.outages import is_outage
from timetravel.errors import Invalid
from timetravel.formats.messages import Message, as_message
from timetravel.formats.rows import Key
from timetravel.formats.values import Unreadable, plain
from timetravel.models import Decision, Review, Run, Thread
from timetravel.models.delivery import FeedEntry

from . import feed

log = logging.getLogger(__name__)
_MESSAGE_FIELDS = ("content", "name", "tool_calls", "tool_call_id")
_NOT_KNOWN = dict.fromkeys(("messages", "edited_messages", "removed_messages", "questions"))


def publish_outcome(run: Run, thread: Thread) -> None:
    """Called in the transaction that ends a live run, with the thread's lock held."""
    try:
        with transaction.atomic():
            outcome = {
                "kind": run.kind,
                "status": run.status,
                "error": run.error or None,
                "decision": feed.decision_of(run),
                "took_effect": run.result.get("took_effect"),
                "needs_attention": thread.reviews.filter(status__in=Review.TROUBLED).exists(),
                "thread_status": thread.status,
                "checkpoint_id": thread.head_id or None,
            }
            feed.append(FeedEntry.Kind.OUTCOME, run, thread, outcome | _effect(run, thread))
    except Exception as error:  # a run that cannot end would lock its thread for good
        _raise_if_passing(error)
        log.exception("The outcome of run %s could not be published.", run.pk)


def _raise_if_passing(error: Exception) -> None:
    """After a full disk or a lost connection, the sweep ends the run again, with its outcome."""
    if is_outage(error):
        raise error


def _effect(run: Run, thread: Thread) -> dict[str, Any]:
    """What is not known is null, never an empty list."""
    try:
        with transaction.atomic():
            history = ArchivedHistory(thread)
            changes = _message_changes(run, history)
            questions = [
                {"id": q.interrupt.id, "node": q.task.name, "value": plain(q.interrupt.value)}
                for q in history.standing.waiting
            ]
            return changes | {"questions": questions, "problem": None}
    except Invalid as error:
        return _NOT_KNOWN | {"problem": str(error)}
    except Exception as error:
        _raise_if_passing(error)
        log.exception("The messages of run %s could not be read.", run.pk)
        return _NOT_KNOWN | {"problem": "The thread could not be read."}


def _span(run: Run, thread: Thread) -> tuple[Key | None, Key] | None:
    """The root's head before the run, and the last root checkpoint that the run wrote."""
    if not run.started_at:
        return None
    roots = thread.checkpoint_set.filter(ns="").order_by("-checkpoint_id")
    rows = roots.values_list("checkpoint_id", "summary")
    last = None
    for checkpoint_id, summary in dropwhile(lambda row: row[1].get("run") != run.pk, rows):
        if last and summary.get("run") != run.pk:
            return Key("", checkpoint_id), last
        if run.decision and checkpoint_id <= run.decision.checkpoint_id:
            break  # an earlier dashboard's run had the same number
        last = last or Key("", checkpoint_id)
    return (None, last) if last else None


def _message_changes(run: Run, history: ArchivedHistory) -> dict[str, Any]:
    span, decision = _span(run, history.thread), run.decision
    moved_on = decision and decision.action != Decision.Action.SAVE and run.status == "succeeded"
    if not span and moved_on and run.review and queue.is_pending(run.review, history):
        raise Invalid("The archive does not show what the run wrote. Read the thread's own store.")
    before, after = (_messages(history, key) for key in span or (None, None))
    edited = [now for key, now in after.items() if key in before and before[key] != now]
    return {
        "messages": [now for key, now in after.items() if key not in before],
        "edited_messages": edited,
        "removed_messages": [was for key, was in before.items() if key not in after],
    }


def _messages(history: ArchivedHistory, key: Key | None) -> dict[object, dict[str, Any]]:
    """By ID. One without an ID goes by its content, and by how often that has come before."""
    if key is None:
        return {}
    state, found = history.state(key), {}
    for problem in (state.problem, *state.values.values()):
        if isinstance(problem, Unreadable):
            raise Invalid(f"The state cannot be read in full: it is {problem.reason}.")
    seen: Counter[tuple[str, str]] = Counter()
    for name, value in state.values.items():
        for message in filter(None, map(_as_message, value if isinstance(value, list) else ())):
            shown = {"field": name, "id": message.id, "role": message.role}
            shown |= {part: plain(message.fields.get(part)) for part in _MESSAGE_FIELDS}
            identity = name, message.id or repr(shown)
            seen[identity] += 1
            found[identity, seen[identity]] = shown
    return dict(found.items())


def _as_message(value: Any) -> Message | None:
    match value:
        case [str(role), content]:  # a tuple, which a plain list reducer keeps as it is
            return as_message({"role": role, "content": content})
    return as_message(value)
