"""The list of experiments, and the page of one."""

import uuid
from collections import Counter
from collections.abc import Sequence
from typing import Any
from urllib.parse import urlencode

from django.contrib import messages
from django.http import Http404, HttpResponse
from django.shortcuts import redirect
from django.urls import reverse

from timetravel.accounts.permissions import Permission, require, visible
from timetravel.archive.erasure import family_of
from timetravel.archive.graph_match import Catalog
from timetravel.archive.queries import thread_for
from timetravel.errors import Conflict, Invalid
from timetravel.formats import channels
from timetravel.formats.diffs import diff_fields
from timetravel.formats.english import counted
from timetravel.formats.rows import Key
from timetravel.models import Run
from timetravel.models.experiments import Experiment
from timetravel.pages import Request, page, paged, show, status_of, step_url
from timetravel.reviews.forms.widgets import to_json
from timetravel.runner.protocol.forks import Fork
from timetravel.runs.finish import cancel_run
from timetravel.threads.timeline import title_in

from .actions import (
    MAX_TOGETHER,
    continue_experiment,
    delete_experiment,
    request_preview,
    start_variants,
)
from .comparison import ComparedBranch, Comparison, ThreadBranches, choose_branches
from .forms import ForkForm, WaitingForm
from .queries import (
    experiment_of,
    experiments_for,
    experiments_stamp,
    idle_guards,
    reach_of,
    summary_of,
)
from .validation import StartingPoint, check_fork

# MERGED: The page that sets branches side by side.

# With more branches than this, one stands for all those that ended alike.
MAX_COLUMNS = 3
MAX_VISITS = 60
MAX_MESSAGES = 20
MAX_TIPS = 20


def compare_url(experiments: Sequence[Experiment]) -> str:
    return f"{reverse('timetravel:compare')}?{urlencode([('e', e.pk) for e in experiments])}"


def key_in(text: str) -> int:
    if not (text.isascii() and text.isdecimal() and len(text) < 19):
        raise Http404
    return int(text)


@page()
def compare_page(request: Request) -> HttpResponse:
    query, allowed = request.GET, experiments_for(request.actor)
    keys = list(dict.fromkeys(map(key_in, query.getlist("e"))))
    if keys:
        if (first := allowed.filter(pk__in=keys[:100]).first()) is None:
            raise Http404
        thread = first.real_thread
    elif "thread" in query:
        thread = thread_for(request.actor, key_in(query["thread"]))
        thread = own.real_thread if (own := experiment_of(thread)) else thread
    else:
        raise Invalid("Select the experiments to compare first.")
    # Before they are read, or one that ended in between would show as running for ever.
    stamp = experiments_stamp(thread)
    if request.headers.get("Timetravel-Seen") == stamp:
        return HttpResponse(status=204)
    found = allowed.in_bulk(keys[:100])
    experiments = [found[key] for key in keys if key in found]
    if not keys and "picked" not in query:
        experiments = list(allowed.filter(root=thread)[:MAX_COLUMNS])[::-1]
    branches = choose_branches(thread, query.getlist("b"), experiments, "picked" not in query)
    family, ends = ThreadBranches(thread), [b.tip for b in branches if b.tip and not b.experiment]
    offered = dict.fromkeys([*ends, *family.tips[:MAX_TIPS]])
    return show(
        request,
        "experiments/compare",
        section="experiments",
        thread=thread,
        stamp=stamp,
        active=any(experiment.active for experiment in experiments),
        deleted=len(keys) - len(found),
        own_branches=[(family.branch(key.checkpoint_id), key in ends) for key in offered],
        others=[(e, e in experiments) for e in allowed.filter(root=thread)[:100]],
        **side_by_side(branches),
    )


def _url(branch: ComparedBranch, key: Key | None, tab: str = "") -> str:
    return branch.thread.get_absolute_url() + (step_url(key, tab) if key else "")


def side_by_side(branches: Sequence[ComparedBranch]) -> dict[str, Any]:
    """What `lab/_comparison.html` needs."""
    comparison = Comparison(branches)
    every, parting = comparison.columns, comparison.parting
    firsts = {column.outcome: at for at, column in reversed(list(enumerate(every)))}
    shown = sorted(firsts.values()) if len(every) > MAX_COLUMNS else list(range(len(every)))
    columns = [
        {
            "column": (column := every[at]),
            "alike": (len(shown) < len(every))
            * (sum(c.outcome == column.outcome for c in every) - 1),
            "visits": [(v, _url(column.branch, v.step.key)) for v in column.visits[:MAX_VISITS]],
            "more_visits": len(column.visits[MAX_VISITS:]),
            "talk_url": _url(column.branch, column.branch.tip, "conversation"),
        }
        for at in shown
    ]
    return {
        "comparison": comparison,
        "summary": [(column, _url(column.branch, column.branch.tip)) for column in every],
        "columns": columns,
        "parting_title": parting and title_in(every[0].branch.thread, parting),
        "parting_url": parting and _url(every[0].branch, parting.key),
        "fields": [
            (name, [cells[at] for at in shown]) for name, cells in comparison.fields.items()
        ],
        "talks": [
            (
                talk,
                [
                    (talk.tails[at][-MAX_MESSAGES:], len(talk.tails[at][:-MAX_MESSAGES]), column)
                    for at, column in zip(shown, columns, strict=True)
                ],
            )
            for talk in comparison.conversations
        ],
    }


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
        "experiments/list",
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
        "experiments/experiment",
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
        outlook=graph and reach_of(graph, upcoming),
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
            choices=form.verdicts() if current else {},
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


# MERGED: The page on which a replay or a fork is set up, and its preview.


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
        "experiments/fork",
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
        outlook=point.graph and reach_of(point.graph, [prefix + node for node in upcoming]),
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
        return show(request, "experiments/_preview", thread=point.thread, problem=str(error))
    return show(request, "experiments/_preview", thread=point.thread, run=run)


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
        "experiments/_preview",
        thread=run.thread,
        run=run,
        problem=run.error,
        changes=diff_fields(before, after),
        edited=list(changed),
        outlook=graph and reach_of(graph, run.result.get("next", [])),
    )
