"""What pages show about a graph: links to its set-up, and a notice when its code is stale."""

from typing import Any
from urllib.parse import urlencode, urlsplit

from django import template
from django.template.context import Context
from django.urls import reverse

from timetravel.executor.graph_setup import GraphSetup, may_set_up
from timetravel.executor.reloads import CodeStatus
from timetravel.graphs.questions import SETUP
from timetravel.models import Graph, Run
from timetravel.reviews.checking import context_warning
from timetravel.web.pages import is_fragment

register = template.Library()
register.filter(context_warning)


@register.filter
def open_questions(graph: Graph) -> int:
    """How many nodes and context defaults nobody has answered for. A hook may cover the latter."""
    setup = GraphSetup(graph)
    fields = [] if setup.has_hook else setup.fields.values()
    unsure = [f for f in fields if not (f.required or f.preset or f.accepted)]
    return len(setup.unclassified) + len(unsure)


@register.inclusion_tag("timetravel/graphs/_link.html", takes_context=True)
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


@register.inclusion_tag("timetravel/graphs/_link.html", takes_context=True)
def setup_link_for(context: Context, run: Run | None) -> dict[str, str]:
    """The same button, if the run was refused for want of a set-up."""
    if run and run.result.get("field") == SETUP:
        return setup_link(context, run.graph)
    return {}


@register.inclusion_tag("timetravel/graphs/_code_notice.html", takes_context=True)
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
