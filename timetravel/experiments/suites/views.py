"""The list of suites, one suite, and building one from a search."""

from collections.abc import Callable
from difflib import SequenceMatcher
from typing import Any

from django.contrib import messages
from django.http import HttpResponse
from django.shortcuts import redirect
from django.utils.http import content_disposition_header

from timetravel.accounts.masking import masked_text, masks_for
from timetravel.accounts.permissions import Permission, may, require, visible
from timetravel.archive.graph_match import Catalog
from timetravel.archive.queries import listed_sources, thread_for
from timetravel.errors import Conflict, Invalid
from timetravel.experiments.validation import NO_GRAPHS, StartingPoint
from timetravel.formats.english import counted
from timetravel.models.suites import Case, CaseResult
from timetravel.pages import Request, page, paged, show, status_of, step_url
from timetravel.runner.cases.results import Report, check_text, masked_entry
from timetravel.runner.cases.trace import ENDINGS, Trace
from timetravel.runner.protocol.cases import PARTS, describe
from timetravel.threads.search import Search, search_threads
from timetravel.threads.views.list import Filters

from . import actions, queries
from .actions import (
    MAX_THREADS,
    STARTS,
    accept_result,
    build_suite,
    delete_suite,
    open_as_experiment,
    why_not_accept,
)
from .files import export_suite
from .forms import CaseForm, number_in
from .reports import junit
from .runs import cancel_run, start_run
from .storage import decode, recorded_trace
from .validation import defaults

NEEDS = Permission.EXPERIMENT


def show_page(request: Request, template: str, status: int = 200, **context: Any) -> HttpResponse:
    return show(request, f"suites/{template}", status, section="experiments", **context)


def download(data: bytes, kind: str, name: str) -> HttpResponse:
    disposition = str(content_disposition_header(True, name))
    return HttpResponse(data, kind, headers={"Content-Disposition": disposition})


@page(NEEDS)
def suite_list(request: Request) -> HttpResponse:
    return show_page(request, "list", suites=paged(request, queries.suites_for(request.actor)))


@page(NEEDS)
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
    return show_page(
        request,
        "suite",
        suite=suite,
        masks=masks,
        cases=cases,
        rows=rows,
        runs=runs,
        active=next((found for found in runs if found.active), None),
        obstacle=obstacle if rows else "Save a case first.",
        may_unmask=may(request.actor, Permission.UNMASK, suite.source),
    )


@page(NEEDS, methods="POST")
def run(request: Request, key: int) -> HttpResponse:
    suite = queries.suites_for(request.actor).get(pk=key)
    return redirect(start_run(actor=request.actor, suite=suite))


@page(NEEDS, methods="POST")
def export(request: Request, key: int) -> HttpResponse:
    suite = queries.suites_for(request.actor).get(pk=key)
    unmasked, reason = "unmasked" in request.POST, request.POST.get("reason", "")
    data = export_suite(actor=request.actor, suite=suite, unmasked=unmasked, reason=reason)
    return download(data, "application/json", f"{suite.name}.json")


@page(NEEDS, methods="POST")
def delete(request: Request, key: int) -> HttpResponse:
    suite = queries.suites_for(request.actor).get(pk=key)
    delete_suite(actor=request.actor, suite=suite)
    messages.success(request, f"The suite {suite} was deleted.")
    return redirect("timetravel:suites")


@page(NEEDS, methods="GET POST")
def from_search(request: Request) -> HttpResponse:
    actor, data, q = request.actor, request.POST, request.GET.get("q", "")
    filters = Filters(request.GET, listed_sources(actor))
    if not filters.is_valid():
        raise Invalid("The search's filters are not valid. Go back, and correct them.")
    found = search_threads(
        Search(q, actor) if q.strip() else None, actor=actor, **filters.criteria()
    )
    found = visible(actor, found, "source", NEEDS)
    sources = list(listed_sources(actor).filter(pk__in=found.order_by().values("source")))
    error: Invalid | Conflict | None = None
    if request.method == "POST" and sources:
        source = next((s for s in sources if s.name == data.get("source")), sources[0])
        start, expected = data.get("start", "last_turn"), [{"kind": "no_error"}]
        try:
            built = build_suite(
                actor=actor,
                suite=data.get("suite", ""),
                source=source,
                threads=found,
                start=start,
                node=data.get("node", "").strip() if start == "node" else "",
                limit=int(number_in(data, "limit", "The number of threads", 20, whole=True)),
                definition={"expectations": expected} if data.get("judge") == "no_error" else {},
            )
        except (Invalid, Conflict) as problem:
            error = problem
        else:
            messages.success(request, f"Saved {counted(len(built.cases), 'case')}.")
            for thread, why in built.skipped[:5]:
                note = f"Left out {thread.thread_id[:60]}. {why}"
                messages.warning(request, masked_text(note, source))
            if len(built.skipped) > 5:
                messages.warning(request, f"Left out {len(built.skipped) - 5} more.")
            return redirect(built.cases[0].suite or "timetravel:suites")
    return show_page(
        request,
        "from_search",
        status_of(error) if error else 200,
        q=q,
        count=found.count(),
        sample=found[:8],
        sources=sources,
        starts=STARTS,
        most=MAX_THREADS,
        names=queries.suites_for(actor).filter(source__in=sources).values_list("name", flat=True),
        data=data,
        error=error,
    )


# MERGED: Saving a checkpoint as a case, and changing one.


def _form_page(
    request: Request, form: CaseForm, save: Callable[[], Case], baseline: Trace, **context: Any
) -> HttpResponse:
    point, error = form.point, None
    if request.method == "POST" and "add" not in request.POST:
        try:
            case = save()
        except (Invalid, Conflict) as problem:
            error = problem
        else:
            messages.success(request, "The case was saved.")
            return redirect(case.suite or case)
    return show_page(
        request,
        "case",
        status_of(error) if error else 200,
        thread=point.thread,
        step=point.history.stored(point.key),
        step_url=point.thread.get_absolute_url() + step_url(point.key),
        point=point,
        form=form,
        baseline=baseline,
        ending=ENDINGS[baseline.ending],
        error=error,
        error_field=getattr(error, "field", "").replace("edits.", "wrong.", 1),
        **context,
    )


@page(NEEDS, methods="GET POST")
def new_case(request: Request, key: int) -> HttpResponse:
    thread, query, data = thread_for(request.actor, key), request.GET, request.POST
    require(request.actor, NEEDS, thread.source)
    graph = data.get("graph", "")
    point = StartingPoint.find(thread, query.get("checkpoint", ""), query.get("ns"), graph)
    form, source = CaseForm(point, defaults(), data), thread.source.origin or thread.source
    names = list(source.suites.order_by("-pk").values_list("name", flat=True))
    after = ", ".join(dict.fromkeys(point.history.next_nodes(point.key)))
    suggested = f"{thread.thread_id[:100]} before {after[:80]}".replace(
        "before __start__", "from its input"
    )

    def save() -> Case:
        return actions.save_case(
            actor=request.actor,
            suite=data.get("suite", ""),
            thread=thread,
            **point.key._asdict(),
            name=data.get("name", ""),
            graph=graph,
            definition=form.definition(),
        )

    return _form_page(
        request,
        form,
        save,
        recorded_trace(point.history, point.key, point.catalog),
        names=names,
        suite_name=data.get("suite", names[0] if names else "regressions"),
        name=data.get("name", suggested),
        graphs=point.catalog.usable if graph or not point.graph else [],
    )


@page(NEEDS, methods="GET POST")
def case_page(request: Request, key: int) -> HttpResponse:
    case, data = queries.cases_for(request.actor).get(pk=key), request.POST
    form = CaseForm(StartingPoint(case.thread, case.key, case.graph), case.definition, data)

    def save() -> Case:
        return actions.change_case(
            actor=request.actor,
            case=case,
            name=data.get("name", ""),
            definition=form.definition(),
            revision=int(number_in(data, "revision", "The revision", case.revision, whole=True)),
        )

    return _form_page(
        request,
        form,
        save,
        Trace(**decode(case.baseline)),
        case=case,
        name=data.get("name", case.name),
        revision=data.get("revision", case.revision),
    )


@page(NEEDS, methods="POST")
def cases_delete(request: Request, key: int) -> HttpResponse:
    case = queries.cases_for(request.actor).get(pk=key)
    actions.delete_case(actor=request.actor, case=case)
    messages.success(request, "The case was deleted.")
    return redirect(case.suite or "timetravel:suites")


@page(NEEDS, methods="POST")
def restore(request: Request, key: int) -> HttpResponse:
    case = queries.cases_for(request.actor).get(pk=key)
    revision = number_in(request.POST, "revision", "The revision", case.revision, whole=True)
    actions.restore_baseline(actor=request.actor, case=case, revision=int(revision))
    messages.success(request, "The case is compared with what the thread recorded again.")
    return redirect(case)


@page(NEEDS, methods="POST")
def experiment(request: Request, key: int) -> HttpResponse:
    case = queries.cases_for(request.actor).get(pk=key)
    return redirect(open_as_experiment(actor=request.actor, case=case))


# MERGED: The drift report: a run's cases, and one case in full.

_WORST_FIRST = ["failed", "drifted", "error", "passed", "waiting"]


@page(NEEDS)
def run_page(request: Request, key: int) -> HttpResponse:
    run = queries.runs_for(request.actor).get(pk=key)
    masks, results = masks_for(run.suite.source), list(run.results.with_cases().defer("report"))
    if not run.active:  # rows must not move while it runs
        results.sort(key=lambda result: _WORST_FIRST.index(result.status))
    return show_page(
        request,
        "run",
        run=run,
        suite=run.suite,
        masks=masks,
        rows=[(result, queries.headline_of(result, masks)) for result in results],
        done=sum(result.status != CaseResult.Status.WAITING for result in results),
        tally=queries.tally(result.status for result in results),
        versions=queries.versions_in(run),
    )


@page(NEEDS, methods="POST")
def cancel(request: Request, key: int) -> HttpResponse:
    run = queries.runs_for(request.actor).get(pk=key)
    cancel_run(actor=request.actor, run=run)
    return redirect(run)


@page(NEEDS)
def junit_file(request: Request, key: int) -> HttpResponse:
    run = queries.runs_for(request.actor).get(pk=key)
    data = junit(run.suite.name, queries.reports_of(run), masks_for(run.suite.source))
    return download(data, "application/xml", f"{run.suite.name}.xml")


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


@page(NEEDS)
def result_page(request: Request, key: int) -> HttpResponse:
    result = queries.results_for(request.actor).get(pk=key)
    case, report = result.case, queries.report_of(result)
    masks, (was, now) = masks_for(case.thread.source), _paths(report)
    return show_page(
        request,
        "result",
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
        version=queries.version_of(result.code) if result.code else "",
        obstacle=why_not_accept(result),
    )


@page(NEEDS, methods="POST")
def accept(request: Request, key: int) -> HttpResponse:
    result = queries.results_for(request.actor).get(pk=key)
    accept_result(actor=request.actor, result=result)
    messages.success(request, "Later runs of this case are compared with the new result.")
    return redirect(result.run)
