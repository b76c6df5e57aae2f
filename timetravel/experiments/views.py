"""The pages of experiments: the list, one experiment, the fork form and the comparison."""

from collections import Counter
from collections.abc import Sequence
from typing import Any
from urllib.parse import urlencode

from django.contrib import messages
from django.forms import BaseForm
from django.http import Http404, HttpResponse
from django.shortcuts import redirect
from django.urls import reverse
from django.utils.safestring import mark_safe

from timetravel.accounts.permissions import Permission, visible
from timetravel.archive.erasure import family_of
from timetravel.archive.graph_match import Catalog
from timetravel.archive.queries import thread_for
from timetravel.errors import Conflict, Invalid
from timetravel.formats import channels
from timetravel.formats.diffs import diff_fields
from timetravel.formats.english import counted
from timetravel.formats.rows import Key
from timetravel.models import Experiment, Graph, Run
from timetravel.pages import Request, page, paged, show, step_url
from timetravel.runner.protocol.forks import Fork
from timetravel.runs.finish import cancel_run
from timetravel.threads.timeline import title_in

from . import queries
from .actions import continue_experiment, delete_experiment, request_preview, start_variants
from .comparison import ComparedBranch, Comparison, ThreadBranches, choose_branches
from .filters import ExperimentFilter
from .forms import CompareForm, ForkForm, GraphChoiceForm, WaitingForm
from .validation import StartingPoint, check_fork

# With more branches than this, one stands for all those that ended alike.
_MAX_COLUMNS = 3
_MAX_VISITS = 60
_MAX_MESSAGES = 20
_MAX_TIPS = 20
_EFFECTS = {
    "run": mark_safe("<strong>ran for real</strong>"),
    "recorded": "took its recorded result",
    "result": "was given a result",
}


@page()
def experiment_list(request: Request) -> HttpResponse:
    filters = ExperimentFilter(request.GET, queries.experiments_for(request.actor), request=request)
    wanted = _or_404(filters.form)
    return show(
        request,
        "experiments/list",
        of=None if wanted["thread"] is None else thread_for(request.actor, wanted["thread"]),
        experiments=paged(request, filters.qs),
        mine=bool(wanted["mine"]),
        graphs=Catalog().usable,
    )


@page()
def experiment_page(request: Request, key: int) -> HttpResponse:
    experiment = queries.experiments_for(request.actor).get(pk=key)
    if request.headers.get("Timetravel-Seen") == _stamp(experiment):
        return HttpResponse(status=204)
    return _show_experiment(request, experiment, WaitingForm(experiment, request.actor))


@page(Permission.EXPERIMENT, "POST")
def go_on(request: Request, key: int) -> HttpResponse:
    experiment = queries.experiments_for(request.actor).get(pk=key)
    form = WaitingForm(experiment, request.actor, request.POST)
    data = _or_404(form)
    current = data["run"] == experiment.run_id  # or the form is for another question
    try:
        continue_experiment(
            actor=request.actor,
            experiment=experiment,
            answers=form.answers() if current else {},
            choices=form.choices() if current else {},
            classes=form.classes() if current else {},
            step=data["do"] == "step",
            after_run=data["run"] or 0,
        )
    except Conflict as error:  # a double click or a stale page, whose form is of no more use
        messages.info(request, str(error))
    except Invalid as error:
        form.refuse(error)
        return _show_experiment(request, experiment, form)
    return redirect(experiment)


@page(Permission.EXPERIMENT, "POST")
def cancel(request: Request, key: int) -> HttpResponse:
    experiment = queries.experiments_for(request.actor).get(pk=key)
    if experiment.run and experiment.active:
        cancel_run(actor=request.actor, run=experiment.run)
    return redirect(experiment)


@page(Permission.EXPERIMENT, "POST")
def delete(request: Request, key: int) -> HttpResponse:
    experiment = queries.experiments_for(request.actor).get(pk=key)
    count = delete_experiment(actor=request.actor, experiment=experiment)
    messages.success(request, f"Deleted {counted(count, 'experiment')}.")
    return redirect(experiment.origin.get_absolute_url() + step_url(experiment.key))


@page(Permission.EXPERIMENT, "GET POST")
def fork_page(request: Request, key: int) -> HttpResponse:
    point = _starting_point(request, key)
    thread, form = point.thread, ForkForm(point, request.POST)
    action, aside = form.start["do"].data or "", form.start.aside
    with form.showing_refusals():
        if action in ("start", "add"):
            form.require_all_sent()
        if action == "start":
            started = start_variants(
                actor=request.actor,
                thread=thread,
                **point.key._asdict(),
                variants=form.variants(),
                **form.start.arguments(),
            )
            return redirect(_compare_url(started) if started[1:] else started[0])
        if action == "add":
            check_fork(point, (variant := form.variant()).fork)
            form = form.with_aside([*aside, variant], cleared=True)
        elif action.startswith("drop-"):
            kept = [variant for at, variant in enumerate(aside) if action != f"drop-{at}"]
            form = form.with_aside(kept, cleared=False)
    upcoming = [channels.node_path(point.key.ns, n) for n in form.stored.summary.get("next", [])]
    return show(
        request,
        "experiments/fork",
        thread=thread,
        parent=queries.experiment_of(thread),
        point=point,
        title=title_in(thread, form.stored),
        step_url=step_url(point.key),
        replay="replay" in request.GET,
        aside=[(variant, queries.summary_of(variant.fork.dump())) for variant in form.start.aside],
        reach=point.graph and queries.reach_of(point.graph, upcoming),
        idle_guards=queries.idle_guards(point.catalog.graphs),
        **form.for_page,
    )


@page(Permission.EXPERIMENT, "POST", once=False)
def preview(request: Request, key: int) -> HttpResponse:
    point = _starting_point(request, key)
    try:
        variant, place = ForkForm(point, request.POST).variant(), point.key._asdict()
        run = request_preview(actor=request.actor, thread=point.thread, variant=variant, **place)
    except Invalid as error:
        return show(request, "experiments/_preview", thread=point.thread, problem=str(error))
    return show(request, "experiments/_preview", thread=point.thread, run=run)


@page(Permission.EXPERIMENT)
def preview_result(request: Request, key: int) -> HttpResponse:
    previews = Run.objects.filter(kind=Run.Kind.FORK_PREVIEW).select_related("thread__source")
    run = visible(request.actor, previews, "thread__source", Permission.EXPERIMENT).get(pk=key)
    graph = _graph_named(run.graph)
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
        reach=graph and queries.reach_of(graph, run.result.get("next", [])),
    )


@page()
def compare_page(request: Request) -> HttpResponse:
    wanted, allowed = _or_404(CompareForm(request.GET)), queries.experiments_for(request.actor)
    if keys := wanted["e"]:
        if (first := allowed.filter(pk__in=keys[:100]).first()) is None:
            raise Http404
        thread = first.real_thread
    elif wanted["thread"] is not None:
        thread = queries.real_thread_of(thread_for(request.actor, wanted["thread"]))
    else:
        raise Invalid("Select the experiments to compare first.")
    # Before they are read, or one that ended in between would show as running for ever.
    stamp = queries.experiments_stamp(thread)
    if request.headers.get("Timetravel-Seen") == stamp:
        return HttpResponse(status=204)
    found = allowed.in_bulk(keys[:100])
    experiments = [found[key] for key in keys if key in found]
    if not keys and not wanted["picked"]:
        experiments = list(allowed.filter(root=thread)[:_MAX_COLUMNS])[::-1]
    branches = choose_branches(thread, wanted["b"], experiments, original=not wanted["picked"])
    own, ends = ThreadBranches(thread), [b.tip for b in branches if b.tip and not b.experiment]
    offered = dict.fromkeys([*ends, *own.tips[:_MAX_TIPS]])
    return show(
        request,
        "experiments/compare",
        thread=thread,
        stamp=stamp,
        active=any(experiment.active for experiment in experiments),
        deleted=len(keys) - len(found),
        own_branches=[(own.branch(key.checkpoint_id), key in ends) for key in offered],
        others=[(e, e in experiments) for e in allowed.filter(root=thread)[:100]],
        **_side_by_side(branches),
    )


def _or_404(form: BaseForm) -> dict[str, Any]:
    """The data of a form that can only be wrong in naming a row."""
    if not form.is_valid():
        raise Http404
    return form.cleaned_data


def _stamp(experiment: Experiment) -> str:
    return f"{experiment.run_id}-{experiment.status}-{experiment.thread.generation}"


def _graph_named(name: str) -> Graph | None:
    return next((graph for graph in Catalog.for_experiments().graphs if graph.name == name), None)


def _show_experiment(request: Request, experiment: Experiment, form: WaitingForm) -> HttpResponse:
    thread, origin = experiment.thread, experiment.origin
    start = origin.checkpoint_set.filter(**experiment.key._asdict()).defer("stored").first()
    branches = choose_branches(experiment.real_thread, [], [experiment], original=True)
    graph = _graph_named(experiment.graph)
    results = list(thread.runs.order_by("pk").values_list("result", flat=True))
    calls = (effect for result in results for effect in result.get("effects", ()))
    effects = Counter((call["kind"], call["name"], call["action"]) for call in calls)
    busy = branches[-1].history.standing.busy
    upcoming = [channels.node_path(key.ns, str(task.name)) for key, task in busy]
    batch = Experiment.objects.filter(root=experiment.root, batch=experiment.batch or "none")
    batch_mates = list(batch.only("pk").order_by("pk"))
    return show(
        request,
        "experiments/experiment",
        thread=thread,
        experiment=experiment,
        stamp=_stamp(experiment),
        fork=Fork(**experiment.fork),
        parent=queries.experiment_of(origin),
        start=start,
        start_title=start and title_in(origin, start),
        start_url=step_url(experiment.key),
        effects=[(name, _EFFECTS[action], n) for (_, name, action), n in effects.items()],
        notes=dict.fromkeys(note for result in results for note in result.get("notes", ())),
        reach=graph and queries.reach_of(graph, upcoming),
        outdated=graph and experiment.code and graph.info.get("code") != experiment.code,
        compare_url=_compare_url([experiment]),
        batch_url=batch_mates[1:] and _compare_url(batch_mates),
        batch_size=len(batch_mates),
        descendants=Experiment.objects.listed().filter(origin__in=family_of(thread)).count(),
        **_side_by_side(branches),
        **form.for_page,
    )


def _starting_point(request: Request, key: int) -> StartingPoint:
    thread, query = thread_for(request.actor, key, Permission.EXPERIMENT), request.GET
    checkpoint_id = query.get("checkpoint") or thread.head_id
    graph = GraphChoiceForm(request.POST).require_valid()["graph"] or query.get("graph", "")
    try:
        return StartingPoint.find(thread, checkpoint_id, query.get("ns"), graph)
    except Invalid:
        raise Http404 from None


def _compare_url(experiments: Sequence[Experiment]) -> str:
    return f"{reverse('timetravel:compare')}?{urlencode([('e', e.pk) for e in experiments])}"


def _url(branch: ComparedBranch, key: Key | None, tab: str = "") -> str:
    return branch.thread.get_absolute_url() + (step_url(key, tab) if key else "")


def _side_by_side(branches: Sequence[ComparedBranch]) -> dict[str, Any]:
    """The context of `_comparison.html`."""
    comparison = Comparison(branches)
    every, parting = comparison.columns, comparison.parting
    firsts = {column.outcome: at for at, column in reversed(list(enumerate(every)))}
    shown = sorted(firsts.values()) if len(every) > _MAX_COLUMNS else list(range(len(every)))
    sizes = Counter(column.outcome for column in every)
    columns = [
        {
            "column": (column := every[at]),
            "alike": sizes[column.outcome] - 1 if len(shown) < len(every) else 0,
            "visits": [(v, _url(column.branch, v.step.key)) for v in column.visits[:_MAX_VISITS]],
            "more_visits": len(column.visits[_MAX_VISITS:]),
            "conversation_url": _url(column.branch, column.branch.tip, "conversation"),
        }
        for at in shown
    ]
    conversations = []
    for talk in comparison.conversations:
        tails = zip((talk.tails[at] for at in shown), columns, strict=True)
        cells = [(t[-_MAX_MESSAGES:], len(t[:-_MAX_MESSAGES]), column) for t, column in tails]
        conversations.append((talk, cells))
    return {
        "comparison": comparison,
        "summary": [(column, _url(column.branch, column.branch.tip)) for column in every],
        "columns": columns,
        "parting_title": parting and title_in(every[0].branch.thread, parting),
        "parting_url": parting and _url(every[0].branch, parting.key),
        "fields": [(name, [row[at] for at in shown]) for name, row in comparison.fields.items()],
        "conversations": conversations,
    }
