"""Filters and tags for timetravel's templates."""

import datetime as dt
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import urlencode, urlsplit

from django import template
from django.template import defaultfilters
from django.template.context import Context
from django.urls import reverse
from django.utils import timezone
from django.utils.html import format_html
from django.utils.safestring import SafeString
from django.utils.text import Truncator

from timetravel import conf
from timetravel.accounts.masking import masks_for
from timetravel.accounts.permissions import Permission, may
from timetravel.archive.erasure import holds_on
from timetravel.archive.history import ArchivedHistory, Step, Steps
from timetravel.archive.related_tables import Belongings
from timetravel.archive.store_claims import ForeignClaim, foreign_claim
from timetravel.audit.retention.erasure import waiting_deletions
from timetravel.experiments.queries import experiment_of, summary_of
from timetravel.formats.diffs import Change
from timetravel.formats.english import duration, tally
from timetravel.formats.masks import Masks
from timetravel.formats.messages import is_conversation
from timetravel.formats.rows import Key
from timetravel.formats.secrets import labels_in
from timetravel.formats.values import MASK
from timetravel.markup import Markup, visible
from timetravel.models import Checkpoint, Decision, Graph, Review, Run, Source, Thread
from timetravel.models.experiments import Experiment
from timetravel.models.live_actions import Operation
from timetravel.models.retention import Hold, Thinning, Trim
from timetravel.monitoring.health.alarms import worker_problems
from timetravel.pages import EXACT, is_fragment, time_tag
from timetravel.reviews.validation import context_warning
from timetravel.runner.protocol.setup import SETUP
from timetravel.runs.cluster import processes
from timetravel.runs.graphs.reloads import CodeStatus
from timetravel.runs.graphs.setup import GraphSetup, may_set_up
from timetravel.runs.live_actions import actions
from timetravel.runs.live_actions.actions import errors_at_head
from timetravel.runs.live_actions.approvals import first_approval
from timetravel.runs.live_actions.preconditions import Position, why_not_live
from timetravel.runs.live_actions.preview import ActionPreview, ActionRequest
from timetravel.threads.logs.links import LineLink, level_name

_AGENT_NAME = "lc_agent_name"  # LangChain's own, which is kept to tell the graph

register = template.Library()
register.filter(tally)
register.filter(level_name)
register.filter("visible", lambda text: visible(str(text)))


def _markup(context: Context, field_url: str) -> Markup:
    request = context["request"]
    query = request.GET.copy()
    query["all"] = "1"
    return Markup(
        everything=bool(request.GET.get("all")),
        more_url=f"?{query.urlencode()}",
        field_url=field_url,
    )


def _fit_to_show(context: Context, value: Any, name: str = "") -> Any:
    """Masked by the rules of the page's thread, or of every source if the page has no thread."""
    thread, masks = context.get("thread"), context.get("masks")
    if not isinstance(masks, Masks):
        masks = masks_for(thread.source if isinstance(thread, Thread) else None)
    return masks.value(value, (name,) if name else ())


@register.simple_tag(takes_context=True)
def show_value(context: Context, value: Any, field_url: str = "", name: str = "") -> SafeString:
    """Give `name` with the value of a single field, which its name alone may hide."""
    return _markup(context, field_url).value(_fit_to_show(context, value, name))


@register.simple_tag(takes_context=True)
def show_changes(
    context: Context, changes: list[Change], field_url: str = "", name: str = ""
) -> SafeString:
    shown = _fit_to_show(context, list(map(_abridged, changes)), name)
    return _markup(context, field_url).changes(shown)


def _abridged(change: Change) -> Change:
    """Only the parts of a changed list are shown, so only its labels need the rest."""
    if not change.parts:
        return change
    sides = change.before, change.after
    before, after = (s[:1] if isinstance(s, list) and not labels_in(s) else s for s in sides)
    return replace(change, before=before, after=after, parts=list(map(_abridged, change.parts)))


@register.simple_tag(takes_context=True)
def show_text(context: Context, text: Any, length: int = 0) -> str:
    """Stored text, such as an error. It is cut after masking, as half a secret would not match."""
    shown = visible(_fit_to_show(context, str(text)))
    return Truncator(shown).chars(length) if length else shown


@register.filter
def business_keys(thread: Thread) -> list[tuple[str, Any]]:
    """A masked one is nothing to know a thread by."""
    keys = masks_for(thread.source).value(thread.keys)
    return [(name, value) for name, value in keys.items() if value != MASK and name != _AGENT_NAME]


@register.filter
def ago(time: dt.datetime | None) -> str:
    if time is None:
        return "never"
    seconds = (timezone.now() - time).total_seconds()
    return time_tag(time, "just now" if seconds < 10 else f"{duration(seconds, rough=True)} ago")


@register.filter
def moment(time: dt.datetime | None, form: str = EXACT) -> str:
    return time_tag(time, form=form) if time else "time unknown"


@register.filter(is_safe=True)
@defaultfilters.stringfilter
def truncatechars(text: str, length: int) -> str:
    """As Django's own, which is slow to find that a text is short enough."""
    return text if len(text) <= int(length) else defaultfilters.truncatechars(text, length)


@register.filter
def thousands(number: int) -> str:
    return f"{number:,}"


@register.filter
def entries(mapping: dict[Any, Any]) -> list[tuple[Any, Any]]:
    """In a template, `mapping.items` would find a key named "items" first."""
    return list(mapping.items())


@register.filter
def gravest(links: list[LineLink], count: int) -> list[LineLink]:
    """The most serious of these log lines, still in order of time."""
    kept = {link.line.pk for link in sorted(links, key=lambda link: -link.line.level)[:count]}
    return [link for link in links if link.line.pk in kept]


# Tags for reviews.


@register.filter
def from_now(time: dt.datetime) -> str:
    seconds = (time - timezone.now()).total_seconds()
    return f"in {duration(seconds, rough=True)}" if seconds >= 10 else "any moment now"


@register.filter
def any_active(runs: list[Run]) -> bool:
    return any(run.active for run in runs)


@register.filter
def done_to(action: str, review: Review) -> str:
    if action == Decision.Action.RESUME:
        return "approved" if review.kind == Review.Kind.BREAKPOINT else "answered"
    return "rejected" if action == Decision.Action.REJECT else "edited"


# What pages show about a graph: links to its set-up, and a notice when its code is stale.

register.filter(context_warning)


@register.filter
def open_questions(graph: Graph) -> int:
    """How many nodes and context defaults nobody has answered for. A hook may cover the latter."""
    setup = GraphSetup(graph)
    fields = [] if setup.has_hook else setup.fields.values()
    unsure = [f for f in fields if not (f.required or f.preset or f.accepted)]
    return len(setup.unclassified) + len(unsure)


@register.inclusion_tag("timetravel/runs/graphs/_link.html", takes_context=True)
def setup_link(context: Context, graph: Any, label: str = "Set up the graph") -> dict[str, str]:
    """A button to the set-up page, which leads back here. `graph` is a `Graph` or its name."""
    request = context["request"]
    if not Graph.objects.filter(name=str(graph)).exists():
        return {}
    back = request.get_full_path() if request.method == "GET" else ""
    if is_fragment(request):
        shown = urlsplit(request.headers.get("HX-Current-URL", ""))
        back = f"{shown.path}?{shown.query}".rstrip("?")
    url = reverse("timetravel:graph-setup", args=[str(graph)])
    return {"url": f"{url}?{urlencode({'back': back})}" if back else url, "label": label}


@register.inclusion_tag("timetravel/runs/graphs/_link.html", takes_context=True)
def setup_link_for(context: Context, run: Run | None) -> dict[str, str]:
    """The same button, if the run was refused for want of a set-up."""
    if run and run.result.get("field") == SETUP:
        return setup_link(context, run.graph)
    return {}


@register.inclusion_tag("timetravel/runs/graphs/_code_notice.html", takes_context=True)
def code_notice(
    context: template.Context, graph: Graph | str | None = None, *, polls: bool = False
) -> dict[str, Any]:
    """About one graph, or all. With `polls`, the page loads again until a reload has ended."""
    graphs = Graph.objects.only("name", "state", "loads", "reloads", "edited")
    status = CodeStatus(list(graphs.filter(name=str(graph)) if graph else graphs))
    request = context["request"]
    return {
        "status": status,
        "may_reload": may_set_up(request.actor),
        "polls": polls,
        "request": request,
        "csrf_token": context.get("csrf_token"),
    }


# Tags for experiments, on their own pages and in the thread page's slots.

register.filter("fork_summary", lambda fork: visible(summary_of(fork)))
register.filter(duration)
register.simple_tag(experiment_of)


@register.filter
def node_path(path: str) -> str:
    names = {"__start__": "START", "__end__": "END"}
    return visible(" › ".join(names.get(part, part) for part in path.split("|")))


# What the thread page and an experiment's page offer to those who act on live threads.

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
    outlook = ActionPreview(thread, ActionRequest(action))
    position = outlook.position
    if outlook.unsettled or position.review or position.running:
        return {}
    errors = errors_at_head(position)
    return {
        "failed": failed,
        "nodes": outlook.next,
        "offer": Offer(f"{action.label}…", _url(thread, action), outlook.obstacle),
        "error": errors[0] if errors else None,
        "alike": actions.failed_with(context["actor"], errors[0]).count() if errors else 0,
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
    obstacle = ActionPreview(thread, ActionRequest(Action.ADOPT, experiment=experiment)).obstacle
    url = _url(thread, Action.ADOPT, experiment=experiment.thread_id)
    return Offer("Adopt as the live head…", url, obstacle)


# What the thread page says about holds, thinning and trims.

register.simple_tag(waiting_deletions)


@register.simple_tag
def retention_of(thread: Thread, has: Belongings | None = None) -> dict[str, Any]:
    if has is not None and has.isdisjoint({Hold, Thinning, Trim, Experiment}):
        return {}
    trim = Trim.objects.filter(thread=thread, state=Trim.State.DONE).first()
    return {
        "holds": list(holds_on(thread).order_by("pk")),
        "thinning": Thinning.objects.filter(thread=thread, removed__gt=0).first(),
        "trim": trim if trim and thread.checkpoint_set.filter(gone=True).exists() else None,
    }


# Tags for every page that follows a run.


@register.inclusion_tag("timetravel/runs/_why_queued.html")
def why_queued(run: Run) -> dict[str, list[str]]:
    """What keeps any worker from taking the run. A hand-over waits for its application instead."""
    if run.status != Run.Status.QUEUED or run.kind == Run.Kind.HANDOVER:
        return {"problems": []}
    graphs = [run.graph] if run.graph else []
    return {"problems": list(worker_problems(processes(), graphs, queues=["runs"]))}


@register.inclusion_tag("timetravel/runs/_overdue.html")
def overdue_notice(run: Run) -> dict[str, Run]:
    return {"run": run}


@register.simple_tag
def claim_on(history: ArchivedHistory) -> ForeignClaim | None:
    return foreign_claim(history)


@register.simple_tag
def cancel_hint(run: Run) -> str:
    """What cancelling does to a node that is running. An application's own is never killed."""
    if run.status != Run.Status.RUNNING or not run.started_at or run.kind == Run.Kind.HANDOVER:
        return ""
    return format_html(
        "<small>A cancelled run has {} to finish its node. After that it is killed, and somebody "
        "has to find out whether the node had its effect.</small>",
        duration(conf.current().stop_grace),
    )
