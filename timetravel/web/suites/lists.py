"""The list of suites, one suite, and building one from a search."""

from typing import Any

from django.contrib import messages
from django.http import HttpResponse
from django.shortcuts import redirect
from django.utils.http import content_disposition_header

from timetravel.access.masking import masked_text, masks_for
from timetravel.access.permissions import Permission, may, visible
from timetravel.archive.catalog import Catalog
from timetravel.archive.queries import listed_sources
from timetravel.errors import Conflict, Invalid
from timetravel.experiments.checking import NO_GRAPHS
from timetravel.formats.wording import counted
from timetravel.insights.search import Search, search_threads
from timetravel.suites import queries
from timetravel.suites.building import MAX_THREADS, STARTS, build_suite
from timetravel.suites.definitions import PARTS, describe
from timetravel.suites.editing import delete_suite
from timetravel.suites.exporting import export_suite
from timetravel.suites.judging import masked_entry
from timetravel.suites.running import start_run
from timetravel.web.pages import Request, page, paged, show, status_of
from timetravel.web.threads import Filters

from .forms import number_in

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
