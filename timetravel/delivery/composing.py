"""A delivery as JSON for a program, or as text for a person."""

from typing import Any
from urllib.parse import urlencode

from django.urls import reverse

from timetravel import conf
from timetravel.formats.values import one_line
from timetravel.models.delivery import Delivery

from .feed import event_of

TEST = "test"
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


def _link(delivery: Delivery) -> str:
    """Made when it is sent, since a command that queued it does not know the server's address."""
    base, home = conf.base_url().rstrip("/"), reverse("timetravel:home")
    if delivery.review_id:
        path = reverse("timetravel:review", args=[delivery.review_id])
    elif delivery.kind.startswith("health."):
        path = f"{reverse('timetravel:health')}?{urlencode({'source': delivery.data['source']})}"
    else:
        path = reverse("timetravel:deliveries")
    return base.removesuffix(home.rstrip("/")) + path


def as_event(delivery: Delivery) -> dict[str, Any]:
    if delivery.entry:
        return event_of(delivery.entry)
    return {
        "id": f"msg_{delivery.uid.hex}",
        "type": delivery.kind,
        "timestamp": delivery.created_at.isoformat(),
        "data": delivery.data | {"url": _link(delivery)},
    }


def _line(value: Any, width: int = 160) -> str:
    return "".join(char if char.isprintable() else "\ufffd" for char in one_line(value, width))


def as_text(delivery: Delivery) -> tuple[str, str]:
    """A subject and a body. Each value is one line, so none can pass for a header or the link."""
    data, heading = delivery.data, HEADINGS.get(delivery.kind, delivery.kind)
    if delivery.kind == TEST:
        return f"[timetravel] {heading}", f"This channel works.\n\n{_link(delivery)}\n"
    if delivery.kind.startswith("health."):
        title = f"{heading}: {_line(data['title'])}"
        lines = [title, "", _line(data["summary"], 400), "", f"Open it: {_link(delivery)}"]
        return f"[timetravel] {title}", "\n".join(lines) + "\n"
    title = _line(data["title"]) or "(no text)"
    facts = [(label, data[name]) for name, label in _FACTS.items() if data.get(name)]
    facts += [("Thread", data["thread_id"]), *data["keys"].items()]
    if data.get("needs_attention"):
        facts.insert(0, ("Needs attention", "its run did not finish, so the thread is stuck"))
    lines = [f"{heading}: {title}", "", f"Open it: {_link(delivery)}", ""]
    lines += [f"{_line(name)}: {_line(value)}" for name, value in facts]
    subject = f"[{_line(data['queue'], 40) or 'timetravel'}] {heading}: {_line(title, 100)}"
    return subject, "\n".join(lines) + "\n"
