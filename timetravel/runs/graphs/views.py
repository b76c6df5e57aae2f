"""A graph's set-up page, and reloading the graphs."""

from typing import Any

from django.contrib import messages
from django.http import HttpResponse
from django.shortcuts import redirect

from timetravel.accounts.permissions import Permission, may_somewhere
from timetravel.errors import Conflict, Forbidden, Invalid
from timetravel.formats.english import counted
from timetravel.models import Graph
from timetravel.pages import Request, is_local, page, show, status_of

from .forms import SetupForm
from .reloads import reload_graphs
from .setup import WHO_MAY, GraphSetup, NodeSetup, may_set_up, set_up_graph


@page(methods="GET POST")
def setup_page(request: Request, name: str) -> HttpResponse:
    if request.method != "POST":
        return _show(request, SetupForm(GraphSetup(Graph.objects.get(name=name))))
    if not may_set_up(request.actor):
        raise Forbidden(WHO_MAY)
    form = SetupForm(GraphSetup(Graph.objects.get(name=name)), request.POST)
    try:
        saved = set_up_graph(actor=request.actor, graph=name, answers=form.answers())
    except (Conflict, Invalid) as error:
        again = SetupForm(GraphSetup.named(name), request.POST)
        return _show(request, again, status_of(error), error=str(error))
    if saved:
        messages.success(request, f"Saved {counted(saved, 'answer')} about {name}.")
    else:
        messages.info(request, f"The answers about {name} are up to date.")
    return redirect(_way_back(request) or request.path)


def _way_back(request: Request) -> str:
    """The page at which the person was stopped."""
    back = request.GET.get("back", "")
    return back if is_local(back) else ""


def _show(request: Request, form: SetupForm, status: int = 200, **more: Any) -> HttpResponse:
    setup, nodes = form.setup, form.node_questions()
    asked = {question.about.path for question in nodes if isinstance(question.about, NodeSetup)}
    return show(
        request,
        "runs/graphs/setup",
        status,
        section="sources",
        graph=setup.graph,
        setup=setup,
        nodes=nodes,
        fields=form.field_questions(),
        builtin=[name for name in setup.nodes if name not in asked],
        editable=may_set_up(request.actor),
        shows_code=may_somewhere(request.actor, Permission.EXPERIMENT),
        who_may=WHO_MAY,
        back=_way_back(request),
        **more,
    )


@page(methods="POST")
def reload(request: Request) -> HttpResponse:
    reload_graphs(actor=request.actor)
    return redirect(_way_back(request) or "timetravel:sources")
