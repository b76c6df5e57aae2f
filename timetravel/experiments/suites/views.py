"""The pages of suites, their cases, their runs and each case's result."""

from collections.abc import Callable
from difflib import SequenceMatcher
from typing import Any

from django.contrib import messages
from django.http import HttpResponse
from django.shortcuts import redirect

from timetravel.accounts.masking import masked_text, masks_for
from timetravel.accounts.permissions import Permission, may, visible
from timetravel.archive.graph_match import Catalog
from timetravel.archive.queries import listed_sources, thread_for
from timetravel.errors import Invalid
from timetravel.experiments.forms import GraphChoiceForm
from timetravel.experiments.validation import NO_GRAPHS, StartingPoint
from timetravel.formats.english import counted
from timetravel.formats.trace import ENDINGS, Trace
from timetravel.models import Case, CaseResult
from timetravel.pages import Request, attachment, page, paged, posted, show, step_url
from timetravel.runner.protocol.cases import PARTS, describe
from timetravel.threads.filters import ThreadPageFilter

from . import actions, queries
from .actions import defaults
from .files import export_suite
from .forms import BuildSuiteForm, CaseForm, RevisionForm, SuiteExportForm
from .reports import junit, versions_of
from .results import Report, check_text, masked_entry
from .runs import cancel_run, start_run
from .storage import decode, recorded_trace

_NEEDS = Permission.EXPERIMENT
_WORST_FIRST = ["failed", "drifted", "error", "passed", "waiting"]


@page(_NEEDS)
def suite_list(request: Request) -> HttpResponse:
    return show(
        request, "experiments/suites/list", suites=paged(request, queries.suites_for(request.actor))
    )


@page(_NEEDS)
def suite_page(request: Request, key: int) -> HttpResponse:
    suite = queries.suites_for(request.actor).get(pk=key)
    masks, runs = masks_for(suite.source), list(suite.runs.order_by("-pk"))
    cases = paged(request, queries.cases_of(suite).defer("baseline"))
    latest = {r.case_id: r for r in runs[0].results.defer("report")} if runs else {}
    rows = [
        {"case": case, "result": latest.get(case.pk)}
        | {
            part: [describe(masked_entry(entry, masks)) for entry in case.definition.get(part, ())]
            for part in PARTS
        }
        for case in cases
    ]
    obstacle = "" if Catalog().usable else NO_GRAPHS
    return show(
        request,
        "experiments/suites/suite",
        suite=suite,
        masks=masks,
        cases=cases,
        rows=rows,
        runs=runs,
        active=next((found for found in runs if found.active), None),
        obstacle=obstacle if rows else "Save a case first.",
        form=SuiteExportForm(),
        may_unmask=may(request.actor, Permission.UNMASK, suite.source),
    )


@page(_NEEDS, methods="POST")
def run(request: Request, key: int) -> HttpResponse:
    suite = queries.suites_for(request.actor).get(pk=key)
    return redirect(start_run(actor=request.actor, suite=suite))


@page(_NEEDS, methods="POST", once=False)
def export(request: Request, key: int) -> HttpResponse:
    suite = queries.suites_for(request.actor).get(pk=key)
    wanted = SuiteExportForm(request.POST).require_valid()
    data = export_suite(actor=request.actor, suite=suite, **wanted)
    return HttpResponse(data, "application/json", headers=attachment(f"{suite.name}.json"))


@page(_NEEDS, methods="POST")
def delete(request: Request, key: int) -> HttpResponse:
    suite = queries.suites_for(request.actor).get(pk=key)
    actions.delete_suite(actor=request.actor, suite=suite)
    messages.success(request, f"The suite {suite} was deleted.")
    return redirect("timetravel:suites")


@page(_NEEDS, methods="GET POST")
def from_search(request: Request) -> HttpResponse:
    actor, filters = request.actor, ThreadPageFilter(request.GET, request.actor)
    if not filters.is_valid():
        raise Invalid("The search's filters are not valid. Go back, and correct them.")
    found = visible(actor, filters.qs, "source", _NEEDS)
    sources = list(listed_sources(actor).filter(pk__in=found.order_by().values("source")))
    form = BuildSuiteForm(sources, filters.form.cleaned_data["node"], posted(request))
    if form.is_bound and sources:
        with form.showing_refusals():
            built = actions.build_suite(actor=actor, threads=found, **form.arguments())
            messages.success(request, f"Saved {counted(len(built.cases), 'case')}.")
            for thread, why in built.skipped[:5]:
                note = f"Left out {thread.thread_id[:60]}. {why}"
                messages.warning(request, masked_text(note, thread.source))
            if len(built.skipped) > 5:
                messages.warning(request, f"Left out {len(built.skipped) - 5} more.")
            return redirect(built.suite or "timetravel:suites")
    return show(
        request,
        "experiments/suites/from_search",
        q=request.GET.get("q", ""),
        count=found.count(),
        sample=found[:8],
        names=queries.suites_for(actor).filter(source__in=sources).values_list("name", flat=True),
        **form.for_page,
    )


@page(_NEEDS, methods="GET POST")
def new_case(request: Request, key: int) -> HttpResponse:
    thread, query = thread_for(request.actor, key, _NEEDS), request.GET
    graph = GraphChoiceForm(request.POST).require_valid()["graph"]
    point = StartingPoint.find(thread, query.get("checkpoint", ""), query.get("ns"), graph)
    source = thread.source.origin or thread.source
    names = list(source.suites.order_by("-pk").values_list("name", flat=True))
    after = ", ".join(dict.fromkeys(point.history.next_nodes(point.key)))
    where = f"before {after[:80]}".replace("before __start__", "from its input")
    name, suite = f"{thread.thread_id[:100]} {where}", next(iter(names), "regressions")
    form = CaseForm(point, defaults(), posted(request), name=name, suite=suite)

    def save(data: dict[str, Any]) -> Case:
        return actions.save_case(
            actor=request.actor,
            suite=data["suite"],
            thread=thread,
            **point.key._asdict(),
            name=data["name"],
            graph=graph,
            definition=form.definition(),
        )

    baseline = recorded_trace(point)
    graphs = point.catalog.usable if graph or not point.graph else []
    return _save_or_show(request, form, save, baseline, names=names, graphs=graphs)


@page(_NEEDS, methods="GET POST")
def case_page(request: Request, key: int) -> HttpResponse:
    case = queries.cases_for(request.actor).get(pk=key)
    point = StartingPoint(case.thread, case.key, case.graph)
    initial = {"name": case.name, "revision": case.revision}
    form = CaseForm(point, case.definition, posted(request), **initial)

    def save(data: dict[str, Any]) -> Case:
        return actions.change_case(
            actor=request.actor,
            case=case,
            name=data["name"],
            definition=form.definition(),
            revision=case.revision if data["revision"] is None else data["revision"],
        )

    return _save_or_show(request, form, save, Trace(**decode(case.baseline)), case=case)


@page(_NEEDS, methods="POST")
def delete_case(request: Request, key: int) -> HttpResponse:
    case = queries.cases_for(request.actor).get(pk=key)
    actions.delete_case(actor=request.actor, case=case)
    messages.success(request, "The case was deleted.")
    return redirect(case.suite or "timetravel:suites")


@page(_NEEDS, methods="POST")
def restore(request: Request, key: int) -> HttpResponse:
    case = queries.cases_for(request.actor).get(pk=key)
    revision = RevisionForm(request.POST).require_valid()["revision"]
    actions.restore_baseline(actor=request.actor, case=case, revision=revision)
    messages.success(request, "The case is compared with what the thread recorded again.")
    return redirect(case)


@page(_NEEDS, methods="POST")
def experiment(request: Request, key: int) -> HttpResponse:
    case = queries.cases_for(request.actor).get(pk=key)
    return redirect(actions.open_as_experiment(actor=request.actor, case=case))


@page(_NEEDS)
def run_page(request: Request, key: int) -> HttpResponse:
    run = queries.runs_for(request.actor).get(pk=key)
    masks, results = masks_for(run.suite.source), list(run.results.with_cases().defer("report"))
    if not run.active:  # rows must not move while it runs
        results.sort(key=lambda result: _WORST_FIRST.index(result.status))
    return show(
        request,
        "experiments/suites/run",
        run=run,
        suite=run.suite,
        masks=masks,
        rows=[(result, queries.headline_of(result, masks)) for result in results],
        done=sum(1 for result in results if result.status != CaseResult.Status.WAITING),
        tally=queries.tally(result.status for result in results),
        versions=versions_of(result.code for result in results),
    )


@page(_NEEDS, methods="POST")
def cancel(request: Request, key: int) -> HttpResponse:
    run = queries.runs_for(request.actor).get(pk=key)
    cancel_run(actor=request.actor, run=run)
    return redirect(run)


@page(_NEEDS)
def junit_file(request: Request, key: int) -> HttpResponse:
    run = queries.runs_for(request.actor).get(pk=key)
    data = junit(run.suite.name, queries.reports_of(run), masks_for(run.suite.source))
    return HttpResponse(data, "application/xml", headers=attachment(f"{run.suite.name}.xml"))


@page(_NEEDS)
def result_page(request: Request, key: int) -> HttpResponse:
    result = queries.results_for(request.actor).get(pk=key)
    case, report = result.case, queries.report_of(result)
    masks, (was, now) = masks_for(case.thread.source), _paths(report)
    return show(
        request,
        "experiments/suites/result",
        thread=case.thread,
        step_url=case.thread.get_absolute_url() + step_url(case.key),
        result=result,
        case=case,
        report=report,
        drift=report.drift,
        faults=[describe(masked_entry(fault, masks)) for fault in report.faults],
        checks=[(check["met"], check_text(check, masks)) for check in report.checks],
        was=was,
        now=now,
        version="".join(versions_of([result.code])),
        obstacle=actions.why_not_accept(result),
    )


@page(_NEEDS, methods="POST")
def accept(request: Request, key: int) -> HttpResponse:
    result = queries.results_for(request.actor).get(pk=key)
    actions.accept_result(actor=request.actor, result=result)
    messages.success(request, "Later runs of this case are compared with the new result.")
    return redirect(result.run)


def _save_or_show(
    request: Request,
    form: CaseForm,
    save: Callable[[dict[str, Any]], Case],
    baseline: Trace,
    **context: Any,
) -> HttpResponse:
    point = form.point
    if form.submitted:
        with form.showing_refusals():
            case = save(form.require_valid())
            messages.success(request, "The case was saved.")
            return redirect(case.suite or case)
    inside = ", inside a subgraph" if point.key.ns else ""
    runs = f", and runs the graph {point.graph}" if point.graph else ""
    context |= form.for_page
    context["error_field"] = context["error_field"].replace("edits.", "wrong.", 1)
    return show(
        request,
        "experiments/suites/case",
        thread=point.thread,
        step=point.history.stored(point.key),
        step_url=point.thread.get_absolute_url() + step_url(point.key),
        about_start=inside + runs,
        point=point,
        baseline=baseline,
        ending=ENDINGS[baseline.ending],
        **context,
    )


def _paths(report: Report) -> list[list[tuple[str, bool]]]:
    """The baseline's nodes and the run's, each with whether the other lacks it there."""
    old, new = ((side and side.path) or [] for side in (report.baseline, report.trace))
    blocks = SequenceMatcher(None, old, new, autojunk=len(old) > 1000).get_matching_blocks()
    shared = [{at for b in blocks for at in range(b[side], b[side] + b.size)} for side in (0, 1)]
    differs = bool(report.drift and report.drift.path)
    return [
        [(node, differs and at not in kept) for at, node in enumerate(nodes)]
        for nodes, kept in zip((old, new), shared, strict=True)
    ]
