"""Telling people about reviews. What they are sent is masked."""

import logging
from collections.abc import Sequence
from typing import Any, Literal

from django.db import transaction

from timetravel.accounts.masking import masked
from timetravel.formats.cipher import is_encrypted
from timetravel.formats.questions import headline
from timetravel.formats.rows import Encoded
from timetravel.formats.values import plain
from timetravel.models import Review
from timetravel.models.notifications import Delivery

from .endpoints import endpoints

log = logging.getLogger(__name__)

Occasion = Literal[
    "new", "overdue", "escalated", "failed", "assigned", "second_approval", "untaken", "ran_twice"
]


def notify(*, review: Review, occasion: Occasion, queue: str, channels: Sequence[str]) -> None:
    """Queue a message on each of these `[delivery.channels.NAME]`, in the caller's transaction."""
    if not channels or review.thread.source.origin_id:  # an experiment's question is not work
        return
    try:
        with transaction.atomic():
            message = {"thread": review.thread, "review": review, "kind": f"review.{occasion}"}
            message["data"] = _describe(review, queue)
            known = endpoints()
            for name in dict.fromkeys(f"channels.{name}" for name in channels):
                if name in known:
                    known[name].queue(**message)
                else:  # it fails where an admin sees it, and can be sent once the table is there
                    Delivery.objects.create(endpoint=name, **message)
    except Exception:  # a message must never cost a decision or a sync
        log.exception("No notification could be queued for review %s.", review.pk)


def _describe(review: Review, queue: str) -> dict[str, Any]:
    thread, source = review.thread, review.thread.source
    secret = thread.encrypted or is_encrypted(Encoded(review.codec, bytes(review.payload)))
    if review.kind == Review.Kind.BREAKPOINT:
        title = review.title
    elif secret:
        title = "An encrypted question"
    else:
        title = headline(masked(review.interrupt.value, source))
    return {
        "review": review.pk,
        "kind": review.kind,
        "title": title,
        "queue": queue,
        "source": source.name,
        "thread_id": masked(thread.thread_id, source),
        "keys": {} if secret else plain(masked(thread.keys, source)),
        "node": review.node,
        "needs_attention": review.needs_attention,
        "holder": review.holder_name if review.held else "",
        "asked_at": review.asked_at.isoformat(),
    }


# MERGED: Telling people of something that is not about a review.


def alert(*, kind: str, data: dict[str, Any], channels: Sequence[str]) -> None:
    """Queue it in the caller's transaction. No erasure reaches it, so it may name no thread."""
    known = endpoints()
    for name in dict.fromkeys(f"channels.{name}" for name in channels):
        if name in known:
            known[name].queue(kind=kind, data=data)
        else:  # it fails where an admin sees it
            Delivery.objects.create(endpoint=name, kind=kind, data=data)
