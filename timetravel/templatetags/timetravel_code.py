"""The notice that live runs use older code than the graphs' files hold."""

from typing import Any

from django import template

from timetravel.executor.graph_setup import may_set_up
from timetravel.executor.reloading import CodeStatus
from timetravel.models import Graph

register = template.Library()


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
