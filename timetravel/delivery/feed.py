"""The feed that applications read by cursor. It is not masked: they act on what it says."""

import json
from dataclasses import dataclass
from typing import Any

from django.db import transaction

from timetravel.access.sealing import seal, unseal
from timetravel.archive import bulk
from timetravel.errors import Invalid, SourceError
from timetravel.models import Run, Source, Thread
from timetravel.models.delivery import FeedEntry, FeedHead
from timetravel.models.encryption import ENCRYPTED, decrypt, encrypt, why_locked

from .endpoints import endpoints
from .keys import real_keys


def _subject(run: Run, thread: Thread) -> dict[str, Any]:
    return {
        "source": thread.source.name,
        "thread_id": thread.thread_id,
        "keys": real_keys(thread),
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
    """Add an entry, and queue it for the source's webhook. Hold the thread's lock."""
    text = json.dumps(_subject(run, thread) | data, separators=(",", ":"))
    entry = FeedEntry.objects.create(
        kind=kind,
        thread=thread,
        run=run,
        data=seal(encrypt(text)) if thread.encrypted else text,
        sealed=thread.encrypted,
    )
    if webhook := endpoints().get(f"applications.{thread.source.name}"):
        webhook.queue(kind=kind, thread=thread, entry=entry)


def event_of(entry: FeedEntry) -> dict[str, Any]:
    try:
        data = json.loads(_decrypted(entry.data) if entry.sealed else entry.data)
    except SourceError as error:
        problem = str(error)
        data = _subject(entry.run, entry.thread) | {"problem": problem}
    return {
        "id": f"msg_{entry.uid.hex}",
        "type": entry.kind,
        "timestamp": entry.created_at.isoformat(),
        "data": data,
    }


def _decrypted(sealed: str) -> str:
    """An entry of an earlier release is under the secret key alone."""
    try:
        inner = unseal(sealed)
    except SourceError:
        problem = "Its details were encrypted with another secret key than this server's."
        raise SourceError(problem) from None
    if (text := decrypt(inner) if inner.startswith(ENCRYPTED) else inner) is None:
        raise SourceError(f"Its details are {why_locked(inner)}.")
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
        bulk.update(FeedEntry, [{"position": position, "id": key} for position, key in numbered])
        head.position += len(keys)
        head.save(update_fields=["position"])
    return head


@dataclass(frozen=True, slots=True)
class Page:
    """`expired` says that entries after the reader's cursor may have been deleted for their age."""

    entries: list[FeedEntry]
    cursor: int
    more: bool
    expired: bool


def read(sources: list[Source], *, after: int, limit: int, waiting: bool = False) -> Page:
    """With `waiting`, only the decisions that nobody has taken yet."""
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
    return Page(entries[:limit], cursor, more, not waiting and 0 < after < head.expired_through)
