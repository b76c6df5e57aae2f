"""The live actions that the thread page and an experiment's page offer, as buttons."""

from dataclasses import dataclass
from typing import Any
from urllib.parse import urlencode

from django.urls import reverse

from timetravel.accounts.permissions import Permission, may
from timetravel.archive.history import ArchivedHistory, Step, Steps
from timetravel.audit.events import Actor
from timetravel.formats.messages import is_conversation
from timetravel.formats.rows import Key
from timetravel.models import Experiment, Review, Thread
from timetravel.runs.served.limits import why_no_action

from .actions import errors_at_head, failed_with
from .definitions import Action, ActionRequest
from .preconditions import why_not_live
from .preview import ActionPreview


@dataclass(frozen=True, slots=True)
class Offer:
    """A button for an action. With an `obstacle`, it is disabled and says why."""

    label: str
    url: str
    obstacle: str = ""


def restart_offer(actor: Actor, thread: Thread) -> dict[str, Any]:
    """How to get a failed or stalled run going again. A waiting review has its own alert."""
    failed = thread.standing == Thread.Standing.FAILED
    pending = thread.standing in (Thread.Standing.PENDING, Thread.Standing.PAUSED)
    if not (failed or pending) or not _operates(actor, thread) or why_not_live(thread):
        return {}
    action = Action.RETRY if failed else Action.CONTINUE
    preview = ActionPreview(thread, ActionRequest(action))
    position = preview.position
    if preview.unsettled or position.review or position.running:
        return {}
    errors = errors_at_head(position)
    return {
        "failed": failed,
        "nodes": preview.next,
        "offer": Offer(f"{action.label}…", _url(thread, action), preview.obstacle),
        "error": errors[0] if errors else None,
        "alike": failed_with(actor, errors[0]).count() if errors else 0,
    }


def troubled_review(thread: Thread) -> Review | None:
    """The review after whose decision the thread needs attention."""
    if thread.standing == Thread.Standing.DONE:
        return None
    return thread.reviews.filter(status__in=Review.TROUBLED).order_by("pk").first()


def step_offers(actor: Actor, history: ArchivedHistory, steps: Steps, key: Key) -> list[Offer]:
    """The actions at one step. Each one's own page makes the remaining checks."""
    thread = history.thread
    if not _operates(actor, thread):
        return []
    heads, not_live, offers = history.standing.heads, why_not_live(thread, history), []
    if key in heads:
        ns = {"ns": key.ns} if key.ns else {}
        obstacle = not_live or why_no_action(thread.source, Action.EDIT)
        offers.append(Offer("Edit the live state…", _url(thread, Action.EDIT, **ns), obstacle))
    obstacle = not_live or why_no_action(thread.source, Action.ROLLBACK)
    if key == thread.head and thread.standing == Thread.Standing.DONE:
        values = history.state(key).values
        chats = {name for name, value in values.items() if is_conversation(value)}
        if before := _before_last_answer(steps, key, chats):
            url = _url(thread, Action.ROLLBACK, checkpoint=before.checkpoint_id)
            offers.append(Offer("Redo the last answer…", url, obstacle))
    else:
        inside = "A thread cannot be rolled back into a subgraph. Fork from here instead."
        url = _url(thread, Action.ROLLBACK, checkpoint=key.checkpoint_id)
        offers.append(Offer("Roll back to here…", url, obstacle or (inside if key.ns else "")))
    return offers


def adoption_offer(actor: Actor, experiment: Experiment) -> Offer | None:
    """The offer to make an experiment's state the live thread's."""
    thread = experiment.real_thread
    if not _operates(actor, thread):
        return None
    obstacle = ActionPreview(thread, ActionRequest(Action.ADOPT, experiment=experiment)).obstacle
    url = _url(thread, Action.ADOPT, experiment=experiment.thread_id)
    return Offer("Adopt as the live head…", url, obstacle)


def _url(thread: Thread, action: str, **query: object) -> str:
    given = urlencode({"action": action, **query}, errors="replace")
    return f"{reverse('timetravel:operate', args=[thread.pk])}?{given}"


def _operates(actor: Actor, thread: Thread) -> bool:
    live = not thread.source.capabilities.for_experiments
    return live and may(actor, Permission.OPERATE, thread.source)


def _before_last_answer(steps: Steps, head: Key, chats: set[str]) -> Step | None:
    step = steps.get(head)
    for _ in range(len(steps) if chats else 0):
        if step is None or step.origin == "input":
            break
        if step.origin == "loop" and chats.intersection(step.summary.get("changed", ())):
            return steps.get(step.parent)
        step = steps.get(step.parent)
    return None
