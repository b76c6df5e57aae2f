"""Filters and tags for timetravel's templates.

A feature's logic lives in its own package, and its tag here only passes on the page's context.
"""

import datetime as dt
import re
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
from timetravel.archive.store_claims import foreign_claim
from timetravel.audit.retention.erasure import waiting_deletions
from timetravel.audit.retention.holds import retention_of
from timetravel.experiments.queries import experiment_of, starting_words, summary_of
from timetravel.formats.diffs import Change
from timetravel.formats.english import duration, tally
from timetravel.formats.masks import Masks
from timetravel.formats.story import node_subject, node_words
from timetravel.formats.values import MASK
from timetravel.markup import Markup, abridged, code_version, node_path, visible
from timetravel.models import Graph, Run, Thread
from timetravel.monitoring.health.thresholds import worker_problems
from timetravel.pages import EXACT, is_fragment, time_tag
from timetravel.reviews.summaries import request_of, verdict_of
from timetravel.reviews.validation import context_warning
from timetravel.runner.protocol.setup import SETUP
from timetravel.runs.cluster import processes
from timetravel.runs.graphs.reloads import CodeStatus
from timetravel.runs.graphs.setup import may_set_up, open_questions
from timetravel.runs.live_actions import offers
from timetravel.runs.live_actions.approvals import first_approval
from timetravel.runs.live_actions.preconditions import Position
from timetravel.threads.logs.links import gravest
from timetravel.threads.story import own_nodes

_AGENT_NAME = "lc_agent_name"  # LangChain's own, which is kept to tell the graph
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)

register = template.Library()
register.filter(tally)
register.filter(duration)
register.filter(node_path)
register.filter(code_version)
register.filter(gravest)
register.filter(own_nodes)
register.filter(node_words)
register.filter(node_subject)
register.filter(request_of)
register.filter(verdict_of)
register.filter(context_warning)
register.filter(open_questions)
register.filter("visible", lambda text: visible(str(text)))
register.filter("fork_summary", lambda fork: visible(summary_of(fork)))
register.filter("starting_words", lambda point, after: visible(starting_words(point, after)))
register.simple_tag(experiment_of)
register.simple_tag(first_approval, name="awaited_action")
register.simple_tag(foreign_claim, name="claim_on")
register.simple_tag(offers.adoption_offer)
register.simple_tag(offers.restart_offer)
register.simple_tag(offers.step_offers)
register.simple_tag(offers.troubled_review)
register.simple_tag(retention_of)
register.simple_tag(waiting_deletions)


def _markup(context: Context, field_url: str) -> Markup:
    request = context["request"]
    query = request.GET.copy()
    query["all"] = "1"
    everything = bool(request.GET.get("all"))
    return Markup(everything=everything, more_url=f"?{query.urlencode()}", field_url=field_url)


def _fit_to_show(context: Context, value: Any, name: str = "") -> Any:
    """Mask a value by the rules of the page's thread, or of every source if it has none."""
    thread, masks = context.get("thread"), context.get("masks")
    if not isinstance(masks, Masks):
        masks = masks_for(thread.source if isinstance(thread, Thread) else None)
    return masks.value(value, (name,) if name else ())


@register.simple_tag(takes_context=True)
def show_value(context: Context, value: Any, field_url: str = "", name: str = "") -> SafeString:
    """A value as masked HTML. Give `name` for a single field, whose name alone may hide it."""
    return _markup(context, field_url).value(_fit_to_show(context, value, name))


@register.simple_tag(takes_context=True)
def show_changes(
    context: Context, changes: list[Change], field_url: str = "", name: str = ""
) -> SafeString:
    shown = _fit_to_show(context, list(map(abridged, changes)), name)
    return _markup(context, field_url).changes(shown)


@register.simple_tag(takes_context=True)
def show_text(context: Context, text: Any, length: int = 0) -> str:
    """Stored text, such as an error. It is cut after masking, as half a secret would not match."""
    shown = visible(_fit_to_show(context, str(text)))
    return Truncator(shown).chars(length) if length else shown


@register.filter
def business_keys(thread: Thread) -> list[tuple[str, Any]]:
    """The names and values that a thread is known by, but for masked ones."""
    keys = masks_for(thread.source).value(thread.keys)
    shown = [(name, value) for name, value in keys.items() if value != MASK and name != _AGENT_NAME]
    # A list shows only the first few, and a server gives every thread these two.
    return sorted(shown, key=lambda key: key[0] in ("assistant_id", "graph_id"))


@register.simple_tag
def copy_id(thread: Thread) -> SafeString:
    """A thread's ID, as a button that copies it. A list shows only the start of a UUID."""
    shown = visible(thread.thread_id)
    return format_html(
        '<button class="copy{}" type="button" value="{}" title="Copy the thread ID">'
        "<span>{}</span></button>",
        " uuid" if _UUID.fullmatch(shown) else "",
        thread.thread_id,
        truncatechars(shown, 80) or "(empty ID)",
    )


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
    """A mapping's items. In a template, `mapping.items` would find a key named "items" first."""
    return list(mapping.items())


@register.filter
def from_now(time: dt.datetime) -> str:
    seconds = (time - timezone.now()).total_seconds()
    return f"in {duration(seconds, rough=True)}" if seconds >= 10 else "any moment now"


@register.filter
def any_active(runs: list[Run]) -> bool:
    return any(run.active for run in runs)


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
    context: Context, graph: Graph | str | None = None, *, polls: bool = False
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


@register.inclusion_tag("timetravel/runs/_unfinished.html", takes_context=True)
def unfinished_work(context: Context, run: Run) -> dict[Any, Any]:
    """The tool calls and nodes that may have been running when the run was cut off."""
    left = Position(run.thread, recovering=run.review).work
    return context.flatten() | {"unfinished": [work for work in left if not work.waits]}


@register.inclusion_tag("timetravel/runs/_why_queued.html")
def why_queued(run: Run) -> dict[str, list[str]]:
    """What keeps any worker from taking the run. A hand-over waits for its application instead."""
    if run.status != Run.Status.QUEUED or run.kind == Run.Kind.HANDOVER:
        return {"problems": []}
    graphs = [run.graph] if run.graph and not run.thread.source.server_url else []
    return {"problems": list(worker_problems(processes(), graphs, queues=["runs"]))}


@register.simple_tag
def cancel_hint(run: Run) -> str:
    """What cancelling does to a node that is running. An application's own is never killed."""
    if run.status != Run.Status.RUNNING or not run.started_at or run.kind == Run.Kind.HANDOVER:
        return ""
    if run.on_server:
        return format_html(
            "<small>{}</small>",
            "Cancelling has the server stop the run at once. Somebody then has to find out whether "
            "its node had its effect.",
        )
    return format_html(
        "<small>A cancelled run has {} to finish its node. After that it is killed, and somebody "
        "has to find out whether the node had its effect.</small>",
        duration(conf.current().stop_grace),
    )
