"""The drift report: a run's cases, and one case in full."""

from difflib import SequenceMatcher

from django.contrib import messages
from django.http import HttpResponse
from django.shortcuts import redirect

from timetravel.access.masking import masks_for
from timetravel.models.suites import CaseResult
from timetravel.suites import queries
from timetravel.suites.definitions import describe
from timetravel.suites.editing import accept_result, why_not_accept
from timetravel.suites.judging import Report, check_text, masked_entry
from timetravel.suites.running import cancel_run
from timetravel.suites.wording import junit
from timetravel.web.addresses import step_url
from timetravel.web.pages import Request, page

from .lists import NEEDS, download, show_page

_WORST_FIRST = ["failed", "drifted", "error", "passed", "waiting"]


@page(NEEDS)
def run_page(request: Request, key: int) -> HttpResponse:
    run = queries.run_for(request.actor, key)
    masks, results = masks_for(run.suite.source), list(queries.results_of(run).defer("report"))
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
    run = queries.run_for(request.actor, key)
    cancel_run(actor=request.actor, run=run)
    return redirect(run)


@page(NEEDS)
def junit_file(request: Request, key: int) -> HttpResponse:
    run = queries.run_for(request.actor, key)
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
    result = queries.result_for(request.actor, key)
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
    result = queries.result_for(request.actor, key)
    accept_result(actor=request.actor, result=result)
    messages.success(request, "Later runs of this case are compared with the new result.")
    return redirect(result.run)
