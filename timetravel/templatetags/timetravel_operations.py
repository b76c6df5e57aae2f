"""What the thread page and an experiment's page offer to those who act on live threads."""

from dataclasses import dataclass
from typing import Any
from urllib.parse import urlencode

from django import template
from django.template.context import Context
from django.urls import reverse

from timetravel.access.permissions import Permission, may
from timetravel.archive.steps import Step, Steps
from timetravel.executor.position import Position, why_not_live
from timetravel.formats.messages import is_conversation
from timetravel.formats.rows import Key
from timetravel.models import Checkpoint, Review, Run, Source, Thread
from timetravel.models.experiments import Experiment
from timetravel.models.operations import Operation
from timetravel.operations import bulk
from timetravel.operations.approvals import first_approval
from timetravel.operations.errors import errors_at_head
from timetravel.operations.outlook import Intent, Outlook
from timetravel.web.timeline import Row, Timeline

register = template.Library()
Action = Operation.Action
register.simple_tag(first_approval, name="awaited_action")


@dataclass(frozen=True, slots=True)
class Offer:
    label: str
    url: str
    obstacle: str = ""


def _url(thread: Thread, action: str, **query: object) -> str:
    given = urlencode({"action": action, **query}, errors="replace")
    return f"{reverse('timetravel:operate', args=[thread.pk])}?{given}"


def _operates(context: Context, thread: Thread) -> bool:
    live = thread.source.kind != Source.Kind.EXPERIMENTS
    return live and may(context["actor"], Permission.OPERATE, thread.source)


@register.simple_tag(takes_context=True)
def stuck(context: Context, thread: Thread) -> dict[str, Any]:
    """How to get a failed or stalled run going again. A waiting review has its own alert."""
    failed = thread.standing == Thread.Standing.FAILED
    pending = thread.standing in (Thread.Standing.PENDING, Thread.Standing.PAUSED)
    if not (failed or pending) or not _operates(context, thread) or why_not_live(thread):
        return {}
    action = Action.RETRY if failed else Action.CONTINUE
    outlook = Outlook(thread, Intent(action))
    position = outlook.position
    if outlook.unsettled or position.review or position.running:
        return {}
    errors = errors_at_head(position)
    return {
        "failed": failed,
        "nodes": outlook.next,
        "offer": Offer(f"{action.label}…", _url(thread, action), outlook.obstacle),
        "error": errors[0] if errors else None,
        "alike": bulk.failed_with(context["actor"], errors[0]).count() if errors else 0,
    }


@register.simple_tag
def troubled_review(thread: Thread) -> Review | None:
    """The review after whose decision the thread needs attention."""
    if thread.standing == Thread.Standing.DONE:
        return None
    return thread.reviews.filter(status__in=Review.TROUBLED).order_by("pk").first()


@register.inclusion_tag("timetravel/runs/_unfinished.html", takes_context=True)
def unfinished_work(context: Context, run: Run) -> dict[Any, Any]:
    """The tool calls and nodes that may have been running when the run was cut off."""
    left = Position(run.thread, recovering=run.review).work
    return context.flatten() | {"unfinished": [work for work in left if not work.waits]}


@register.simple_tag(takes_context=True)
def step_offers(context: Context, thread: Thread, selected: Checkpoint) -> list[Offer]:
    """The page of each action makes the remaining checks, and explains a refusal."""
    if not _operates(context, thread):
        return []
    view, key, obstacle = context["view"], selected.key, why_not_live(thread)
    heads, offers = view.history.standing.heads, []
    if key in heads:
        ns = {"ns": key.ns} if key.ns else {}
        offers.append(Offer("Edit the live state…", _url(thread, Action.EDIT, **ns), obstacle))
    if key == thread.head and thread.standing == Thread.Standing.DONE:
        values = view.history.state(key).values
        chats = {name for name, value in values.items() if is_conversation(value)}
        if before := _before_last_answer(view.steps, key, chats):
            url = _url(thread, Action.ROLLBACK, checkpoint=before.checkpoint_id)
            offers.append(Offer("Redo the last answer…", url, obstacle))
    else:
        inside = "A thread cannot be rolled back into a subgraph. Fork from here instead."
        url = _url(thread, Action.ROLLBACK, checkpoint=key.checkpoint_id)
        offers.append(Offer("Roll back to here…", url, obstacle or (inside if key.ns else "")))
    return offers


def _before_last_answer(steps: Steps, head: Key, chats: set[str]) -> Step | None:
    step = steps.get(head)
    for _ in range(len(steps) if chats else 0):
        if step is None or step.origin == "input":
            break
        if step.origin == "loop" and chats.intersection(step.summary.get("changed", ())):
            return steps.get(step.parent)
        step = steps.get(step.parent)
    return None


@register.simple_tag(takes_context=True)
def adoption(context: Context, experiment: Experiment) -> Offer | None:
    thread = experiment.real_thread
    if not _operates(context, thread):
        return None
    obstacle = Outlook(thread, Intent(Action.ADOPT, experiment=experiment)).obstacle
    url = _url(thread, Action.ADOPT, experiment=experiment.thread_id)
    return Offer("Adopt as the live head…", url, obstacle)


# For templates that a project overrides. Ours read the row's own fields.


@register.simple_tag
def passing_lanes(timeline: Timeline, row: Row) -> str:
    return timeline.lanes_below(row)


@register.simple_tag(takes_context=True)
def operations_at(context: Context, thread: Thread, step: Step) -> list[Operation]:
    return next((row.operations for row in context["timeline"].rows if row.point is step), [])
