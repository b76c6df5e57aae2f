"""The list of experiments, and the page of one."""

from collections import Counter
from typing import Any

from django.contrib import messages
from django.http import HttpResponse
from django.shortcuts import redirect

from timetravel.access.permissions import Permission
from timetravel.archive.catalog import Catalog
from timetravel.archive.erasing import family_of
from timetravel.archive.queries import thread_for
from timetravel.errors import Conflict, Invalid
from timetravel.executor.ending import cancel_run
from timetravel.experiments.comparing import choose_branches
from timetravel.experiments.continuing import continue_experiment
from timetravel.experiments.deleting import delete_experiment
from timetravel.experiments.describing import outlook_for
from timetravel.experiments.queries import experiment_of, experiments_for
from timetravel.formats import channels
from timetravel.formats.wording import counted
from timetravel.graphs.forks import Fork
from timetravel.models.experiments import Experiment
from timetravel.web.addresses import step_url
from timetravel.web.pages import Request, page, paged, show, status_of
from timetravel.web.timeline import title_in

from .comparing import compare_url, key_in, side_by_side
from .waiting import WaitingForm


@page()
def experiment_list(request: Request) -> HttpResponse:
    found, of = experiments_for(request.actor), None
    if "thread" in request.GET:
        of = thread_for(request.actor, key_in(request.GET["thread"]))
        found = found.filter(root=of)
    if mine := "mine" in request.GET:
        found = found.filter(actor=request.actor.key)
    return show(
        request,
        "lab/list",
        section="experiments",
        experiments=paged(request, found),
        of=of,
        mine=mine,
        graphs=Catalog().usable,
    )


def _stamp(experiment: Experiment) -> str:
    return f"{experiment.run_id}-{experiment.status}-{experiment.thread.generation}"


@page()
def experiment_page(request: Request, key: int) -> HttpResponse:
    experiment = experiments_for(request.actor).get(pk=key)
    if request.headers.get("Timetravel-Seen") == _stamp(experiment):
        return HttpResponse(status=204)
    return _show(request, experiment, WaitingForm(experiment, {}, request.actor))


def _show(
    request: Request, experiment: Experiment, form: WaitingForm, status: int = 200, **more: Any
) -> HttpResponse:
    thread, origin = experiment.thread, experiment.origin
    start = origin.checkpoint_set.filter(**experiment.key._asdict()).defer("stored").first()
    branches = choose_branches(experiment.real_thread, [], [experiment], original=True)
    graphs = Catalog.for_experiments().graphs
    graph = next((graph for graph in graphs if graph.name == experiment.graph), None)
    results = list(thread.runs.order_by("pk").values_list("result", flat=True))
    effects = (tuple(e.values()) for result in results for e in result.get("effects", ()))
    upcoming = [
        f"{channels.graph_path(key.ns)}|{task.name}".removeprefix("|")
        for key, task in branches[-1].history.standing.busy
    ]
    batch = Experiment.objects.filter(root=experiment.root, batch=experiment.batch or "none")
    batch_mates = list(batch.only("pk").order_by("pk"))
    return show(
        request,
        "lab/experiment",
        status,
        section="experiments",
        thread=thread,
        experiment=experiment,
        stamp=_stamp(experiment),
        fork=Fork(**experiment.fork),
        form=form,
        parent=experiment_of(origin),
        start=start,
        start_title=start and title_in(origin, start),
        start_url=step_url(experiment.key),
        effects=list(Counter(effects).items()),
        notes=dict.fromkeys(note for result in results for note in result.get("notes", ())),
        outlook=graph and outlook_for(graph, upcoming),
        outdated=graph and experiment.code and graph.info.get("code") != experiment.code,
        compare_url=compare_url([experiment]),
        batch_url=batch_mates[1:] and compare_url(batch_mates),
        batch_size=len(batch_mates),
        descendants=Experiment.objects.filter(origin__in=family_of(thread), deleted=False).count(),
        **side_by_side(branches),
        **more,
    )


@page(Permission.EXPERIMENT, "POST")
def go_on(request: Request, key: int) -> HttpResponse:
    experiment = experiments_for(request.actor).get(pk=key)
    form = WaitingForm(experiment, request.POST, request.actor)
    seen = key_in(request.POST.get("run", "0"))
    try:
        current = seen == experiment.run_id  # or the form is for another question
        continue_experiment(
            actor=request.actor,
            experiment=experiment,
            answers=form.answers() if current else {},
            verdicts=form.verdicts() if current else {},
            classes=form.classes() if current else {},
            step=request.POST.get("do") == "step",
            after_run=seen,
        )
    except Conflict as error:  # a double click or a stale page, whose form is of no more use
        messages.info(request, str(error))
    except Invalid as error:
        problem = {"error": str(error), "error_field": error.field}
        return _show(request, experiment, form, status_of(error), **problem)
    return redirect(experiment)


@page(Permission.EXPERIMENT, "POST")
def cancel(request: Request, key: int) -> HttpResponse:
    experiment = experiments_for(request.actor).get(pk=key)
    if experiment.run and experiment.active:
        cancel_run(actor=request.actor, run=experiment.run)
    return redirect(experiment)


@page(Permission.EXPERIMENT, "POST")
def delete(request: Request, key: int) -> HttpResponse:
    experiment = experiments_for(request.actor).get(pk=key)
    count = delete_experiment(actor=request.actor, experiment=experiment)
    messages.success(request, f"Deleted {counted(count, 'experiment')}.")
    return redirect(experiment.origin.get_absolute_url() + step_url(experiment.key))
