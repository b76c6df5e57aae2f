"""The feed of decisions and outcomes, which applications read by cursor or get by webhook.

It is not masked, since they act on what it says.
"""

import json
import logging
from collections import Counter
from dataclasses import dataclass
from itertools import dropwhile
from typing import Any

from django.db import transaction

from timetravel.archive import open_reviews, sql
from timetravel.archive.business_keys import real_keys
from timetravel.archive.history import ArchivedHistory
from timetravel.errors import Invalid, SourceError
from timetravel.formats.messages import Message, as_message
from timetravel.formats.rows import Key
from timetravel.formats.secrets import is_secret_name
from timetravel.formats.values import Unreadable, plain
from timetravel.models import Decision, FeedEntry, FeedHead, Review, Run, Source, Thread, encryption
from timetravel.models.encryption import decrypt, encrypt

from .actions import enqueue
from .channels import endpoints

log = logging.getLogger(__name__)

_MESSAGE_FIELDS = ("content", "name", "tool_calls", "tool_call_id")
_NOT_KNOWN = dict.fromkeys(("messages", "edited_messages", "removed_messages", "questions"))


def _keys(thread: Thread) -> dict[str, Any]:
    """A secret that LangGraph copied from the config, such as `api_key`, is no business key."""
    keys = real_keys(ArchivedHistory(thread))
    return {name: value for name, value in keys.items() if not is_secret_name(name)}


def _subject(run: Run, thread: Thread) -> dict[str, Any]:
    return {
        "source": thread.source.name,
        "thread_id": thread.thread_id,
        "keys": _keys(thread),
        "run": run.pk,
        "review": run.review_id,
    }


def decision_of(run: Run) -> dict[str, Any] | None:
    if (decision := run.decision) is None:
        return None
    names = ("action", "answer", "edits", "argument_edits", "reason", "checkpoint_id")
    found = {name: getattr(decision, name) for name in names}
    return found | {"node": decision.review.node, "decided_by": decision.actor_name}


def append(kind: FeedEntry.Kind, run: Run, thread: Thread, data: dict[str, Any]) -> None:
    """Add an entry, and queue it for the source's webhook. The thread must be locked."""
    text = json.dumps(_subject(run, thread) | data, separators=(",", ":"))
    entry = FeedEntry.objects.create(
        kind=kind,
        thread=thread,
        run=run,
        data=encryption.encrypt_url(encrypt(text)) if thread.encrypted else text,
        sealed=thread.encrypted,
    )
    if (webhook := f"applications.{thread.source.name}") in endpoints():
        enqueue(webhook, kind, thread=thread, entry=entry)


def event_of(entry: FeedEntry) -> dict[str, Any]:
    try:
        data = json.loads(_decrypted(entry.data) if entry.sealed else entry.data)
    except SourceError as error:
        data = _subject(entry.run, entry.thread) | {"problem": str(error)}
    return {
        "id": f"msg_{entry.uid.hex}",
        "type": entry.kind,
        "timestamp": entry.created_at.isoformat(),
        "data": data,
    }


def _decrypted(stored: str) -> str:
    """An encrypted entry's JSON. One of an earlier release is under the secret key alone."""
    try:
        inner = encryption.decrypt_url(stored)
    except SourceError:
        problem = "Its details were encrypted with another secret key than this server's."
        raise SourceError(problem) from None
    if (text := decrypt(inner) if inner.startswith(encryption.ENCRYPTED) else inner) is None:
        raise SourceError(f"Its details are {encryption.why_locked(inner)}.")
    return text


def number_entries() -> FeedHead:
    """Give positions to committed entries. One that commits later gets a later position."""
    new = FeedEntry.objects.filter(position=None).order_by("pk")
    if not new.exists():
        return FeedHead.objects.filter(pk=1).first() or FeedHead()
    with transaction.atomic():
        FeedHead.objects.get_or_create(pk=1)
        head = FeedHead.objects.select_for_update().get(pk=1)
        keys = list(new.values_list("pk", flat=True))
        numbered = enumerate(keys, head.position + 1)
        sql.update(FeedEntry, [{"position": position, "id": key} for position, key in numbered])
        head.position += len(keys)
        head.save(update_fields=["position"])
    return head


@dataclass(frozen=True, slots=True)
class FeedSlice:
    """What one read finds. With `expired`, entries after its cursor may have been deleted."""

    entries: list[FeedEntry]
    cursor: int
    more: bool
    expired: bool


def read(sources: list[Source], *, after: int, limit: int, waiting: bool = False) -> FeedSlice:
    """The entries after a cursor. With `waiting`, only the decisions that nobody has taken yet."""
    head = number_entries()
    if after > head.position:
        raise Invalid(
            f"The feed ends at {head.position}, so the cursor {after} is from another archive.",
            field="after",
        )
    found = FeedEntry.objects.filter(
        thread__source__in=sources, position__gt=after, position__lte=head.position
    )
    if waiting:
        found = found.filter(kind=FeedEntry.Kind.DECISION, run__status=Run.Status.QUEUED)
    entries = list(found.order_by("position")[: limit + 1])
    more = len(entries) > limit
    cursor = entries[limit - 1].position or 0 if more else head.position
    expired = not waiting and 0 < after < head.expired_through
    return FeedSlice(entries[:limit], cursor, more, expired)


def publish_outcome(run: Run, thread: Thread) -> None:
    """Add what a live run did. Call it as the run ends, with the thread locked."""
    try:
        with transaction.atomic():
            outcome = {
                "kind": run.kind,
                "status": run.status,
                "error": run.error or None,
                "decision": decision_of(run),
                "took_effect": run.result.get("took_effect"),
                "needs_attention": thread.reviews.filter(status__in=Review.TROUBLED).exists(),
                "thread_status": thread.status,
                "checkpoint_id": thread.head_id or None,
            }
            append(FeedEntry.Kind.OUTCOME, run, thread, outcome | _effect(run, thread))
    except Exception as error:  # a run that cannot end would lock its thread for good
        if sql.is_outage(error):  # a full disk or a lost connection: the sweep ends the run again
            raise
        log.exception("The outcome of run %s could not be published.", run.pk)


def _effect(run: Run, thread: Thread) -> dict[str, Any]:
    """The messages and questions that a run left. What is not known is null, not empty."""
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
        if sql.is_outage(error):
            raise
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
    if not span and moved_on and run.review and open_reviews.is_pending(run.review, history):
        raise Invalid("The archive does not show what the run wrote. Read the thread's own store.")
    before, after = (_messages(history, key) for key in span or (None, None))
    edited = [now for key, now in after.items() if key in before and before[key] != now]
    return {
        "messages": [now for key, now in after.items() if key not in before],
        "edited_messages": edited,
        "removed_messages": [was for key, was in before.items() if key not in after],
    }


def _messages(history: ArchivedHistory, key: Key | None) -> dict[object, dict[str, Any]]:
    """A state's messages, by ID or else by content and how often that has come before."""
    if key is None:
        return {}
    state, found = history.state(key), dict[object, dict[str, Any]]()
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
    return found


def _as_message(value: Any) -> Message | None:
    match value:
        case [str(role), content]:  # a tuple, which a plain list reducer keeps as it is
            return as_message({"role": role, "content": content})
    return as_message(value)
