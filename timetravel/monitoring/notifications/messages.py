"""What people are told: queueing a notification, and wording it. All of it is masked."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal
from urllib.parse import urlencode

from django.db import transaction
from django.urls import reverse

from timetravel import conf
from timetravel.accounts.masking import masked
from timetravel.formats.cipher import is_encrypted
from timetravel.formats.questions import headline
from timetravel.formats.rows import Encoded
from timetravel.formats.story import is_middleware
from timetravel.formats.values import one_line, plain
from timetravel.models import Delivery, Review

from .actions import TEST, enqueue
from .feed import event_of

log = logging.getLogger(__name__)

Occasion = Literal[
    "new", "overdue", "escalated", "failed", "assigned", "second_approval", "untaken", "ran_twice"
]

HEADINGS = {
    "review.new": "New review",
    "review.overdue": "Overdue review",
    "review.escalated": "Escalated review",
    "review.failed": "Failed review",
    "review.assigned": "Review assigned",
    "review.second_approval": "Second approval needed",
    "review.untaken": "Decision not taken by the application",
    "review.ran_twice": "Step also run by the application",
    "run.ended": "Outcome",
    "decision.handed_over": "Decision handed over",
    "health.crossed": "Threshold crossed",
    "health.recovered": "Threshold no longer crossed",
    TEST: "Test message",
}
_FACTS = {"queue": "Queue", "holder": "With", "source": "Source", "node": "Node"}


def notify(*, review: Review, occasion: Occasion, queue: str, channels: Sequence[str]) -> None:
    """Queue a message on each of these `[delivery.channels.NAME]`, in the caller's transaction."""
    if not channels or review.thread.source.origin_id:  # an experiment's question is not work
        return
    try:
        with transaction.atomic():
            kind, data = f"review.{occasion}", _describe(review, queue)
            for name in dict.fromkeys(channels):
                enqueue(f"channels.{name}", kind, thread=review.thread, review=review, data=data)
    except Exception:  # a message must never cost a decision or a sync
        log.exception("No notification could be queued for review %s.", review.pk)


def alert(*, kind: str, data: dict[str, Any], channels: Sequence[str]) -> None:
    """Queue a message that is not about a review. It may name no thread: no erasure reaches it."""
    for name in dict.fromkeys(channels):
        enqueue(f"channels.{name}", kind, data=data)


@dataclass(frozen=True, slots=True)
class Notification:
    """A delivery as a channel sends it: JSON for a program, or text for a person."""

    delivery: Delivery

    @property
    def recipient(self) -> str:
        """One of the channel's `recipients`."""
        return str(self.delivery.mailbox)

    @property
    def heading(self) -> str:
        return HEADINGS.get(self.delivery.kind, self.delivery.kind)

    @property
    def link(self) -> str:
        """The page to open. It is made late, since a command does not know the server's address."""
        delivery, home = self.delivery, reverse("timetravel:home")
        if delivery.review_id:
            path = reverse("timetravel:review", args=[delivery.review_id])
        elif delivery.kind.startswith("health."):
            query = urlencode({"source": delivery.data["source"]})
            path = f"{reverse('timetravel:health')}?{query}"
        else:
            path = reverse("timetravel:deliveries")
        return conf.base_url().rstrip("/").removesuffix(home.rstrip("/")) + path

    def as_event(self) -> dict[str, Any]:
        if (delivery := self.delivery).entry:
            return event_of(delivery.entry)
        return {
            "id": f"msg_{delivery.uid.hex}",
            "type": delivery.kind,
            "timestamp": delivery.created_at.isoformat(),
            "data": delivery.data | {"url": self.link},
        }

    def as_text(self) -> tuple[str, str]:
        """A subject and a body. Each value is one line, so none passes for a header or the link."""
        data, heading = self.delivery.data, self.heading
        if self.delivery.kind == TEST:
            return f"[timetravel] {heading}", f"This channel works.\n\n{self.link}\n"
        if self.delivery.kind.startswith("health."):
            title = f"{heading}: {_line(data['title'])}"
            lines = [title, "", _line(data["summary"], 400), "", f"Open it: {self.link}"]
            return f"[timetravel] {title}", "\n".join(lines) + "\n"
        title = _line(data["title"]) or "(no text)"
        facts = [(label, data[name]) for name, label in _FACTS.items() if data.get(name)]
        facts = [fact for fact in facts if not (fact[0] == "Node" and is_middleware(fact[1]))]
        facts += [("Thread", data["thread_id"]), *data["keys"].items()]
        if data.get("needs_attention"):
            facts.insert(0, ("Needs attention", "its run did not finish, so the thread is stuck"))
        lines = [f"{heading}: {title}", "", f"Open it: {self.link}", ""]
        lines += [f"{_line(name)}: {_line(value)}" for name, value in facts]
        subject = f"[{_line(data['queue'], 40) or 'timetravel'}] {heading}: {_line(title, 100)}"
        return subject, "\n".join(lines) + "\n"


def _line(value: Any, width: int = 160) -> str:
    return "".join(char if char.isprintable() else "\ufffd" for char in one_line(value, width))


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
        "holder": review.holder_name if review.claimed else "",
        "asked_at": review.asked_at.isoformat(),
    }
