"""The page on which a replay or a fork is set up, and its preview."""

import uuid
from typing import Any

from django.http import Http404, HttpResponse
from django.shortcuts import redirect

from timetravel.access.permissions import Permission, require, visible
from timetravel.archive.catalog import Catalog
from timetravel.archive.queries import thread_for
from timetravel.errors import Conflict, Invalid
from timetravel.experiments.checking import StartingPoint, check_fork
from timetravel.experiments.describing import idle_guards, outlook_for, summary_of
from timetravel.experiments.queries import experiment_of
from timetravel.experiments.starting import MAX_TOGETHER, request_preview, start_variants
from timetravel.formats import channels
from timetravel.formats.diffing import diff_fields
from timetravel.models import Run
from timetravel.web.addresses import step_url
from timetravel.web.inputs import to_json
from timetravel.web.pages import Request, page, show, status_of
from timetravel.web.timeline import title_in

from .comparing import compare_url
from .fork_form import ForkForm


def _point(request: Request, key: int) -> StartingPoint:
    thread, query = thread_for(request.actor, key), request.GET
    require(request.actor, Permission.EXPERIMENT, thread.source)
    checkpoint_id = query.get("checkpoint") or thread.head_id
    graph = request.POST.get("graph") or query.get("graph", "")
    try:
        return StartingPoint.find(thread, checkpoint_id, query.get("ns"), graph)
    except Invalid:
        raise Http404 from None


@page(Permission.EXPERIMENT, "GET POST")
def fork_page(request: Request, key: int) -> HttpResponse:
    point = _point(request, key)
    form = ForkForm(point, request.POST)
    action = request.POST.get("do", "")
    try:
        if action in ("start", "add"):
            form.require_all_sent()
        if action == "start":
            started = start_variants(
                actor=request.actor,
                thread=point.thread,
                checkpoint_id=point.key.checkpoint_id,
                ns=point.key.ns,
                variants=form.variants(),
                **form.options(),
            )
            return redirect(compare_url(started) if started[1:] else started[0])
        if action == "add":
            check_fork(point, (variant := form.variant()).fork)
            form = form.with_aside([*form.aside, variant], cleared=True)
        elif action.startswith("drop-"):
            kept = [variant for at, variant in enumerate(form.aside) if action != f"drop-{at}"]
            form = form.with_aside(kept, cleared=False)
    except (Invalid, Conflict) as error:
        problem = {"error": str(error), "error_field": getattr(error, "field", "")}
        return _show_form(request, form, status_of(error), **problem)
    return _show_form(request, form)


def _show_form(request: Request, form: ForkForm, status: int = 200, **more: Any) -> HttpResponse:
    point = form.point
    thread, stored = point.thread, point.history.stored(point.key)
    assert stored is not None
    prefix = f"{channels.graph_path(point.key.ns)}|" * bool(point.key.ns)
    upcoming = stored.summary.get("next", [])
    talk = next((name for name, field in point.fields.items() if field.messages), "")
    example = {talk: [{"role": "user", "content": "…"}]} if talk else {"field": "value"}
    return show(
        request,
        "lab/fork",
        status,
        section="experiments",
        thread=thread,
        parent=experiment_of(thread),
        form=form,
        point=point,
        stored=stored,
        title=title_in(thread, stored),
        step_url=step_url(point.key),
        replay="replay" in request.GET,
        aside=[(variant, summary_of(variant.fork.dump())) for variant in form.aside],
        nodes=[node for node in point.level.get("nodes", ()) if not node.startswith("__")],
        last_node=next(iter(stored.summary.get("nodes", ())), ""),
        at_input=channels.START in upcoming,
        input_example=to_json(example),
        outlook=point.graph and outlook_for(point.graph, [prefix + node for node in upcoming]),
        idle_guards=idle_guards(point.catalog.graphs),
        most=MAX_TOGETHER,
        submission=uuid.uuid4().hex,
        **more,
    )


@page(Permission.EXPERIMENT, "POST")
def preview(request: Request, key: int) -> HttpResponse:
    point = _point(request, key)
    try:
        run = request_preview(
            actor=request.actor,
            thread=point.thread,
            checkpoint_id=point.key.checkpoint_id,
            ns=point.key.ns,
            variant=ForkForm(point, request.POST).variant(),
        )
    except Invalid as error:
        return show(request, "lab/_preview", thread=point.thread, problem=str(error))
    return show(request, "lab/_preview", thread=point.thread, run=run)


@page(Permission.EXPERIMENT)
def preview_result(request: Request, key: int) -> HttpResponse:
    previews = Run.objects.filter(kind=Run.Kind.FORK_PREVIEW).select_related("thread__source")
    run = visible(request.actor, previews, "thread__source", Permission.EXPERIMENT).get(pk=key)
    graph = next(
        (graph for graph in Catalog.for_experiments().graphs if graph.name == run.graph), None
    )
    changed = run.result.get("changes", {})
    before, after = (
        {name: change[side] for name, change in changed.items() if side in change}
        for side in ("before", "after")
    )
    return show(
        request,
        "lab/_preview",
        thread=run.thread,
        run=run,
        problem=run.error,
        changes=diff_fields(before, after),
        edited=list(changed),
        outlook=graph and outlook_for(graph, run.result.get("next", [])),
    )
