"""Saving a checkpoint as a case, and changing one."""

from collections.abc import Callable
from typing import Any

from django.contrib import messages
from django.http import HttpResponse
from django.shortcuts import redirect

from timetravel.access.permissions import require
from timetravel.archive.queries import thread_for
from timetravel.errors import Conflict, Invalid
from timetravel.experiments.checking import StartingPoint
from timetravel.models.suites import Case
from timetravel.suites import editing, queries
from timetravel.suites.checking import defaults
from timetravel.suites.keeping import recall
from timetravel.suites.opening import open_as_experiment
from timetravel.suites.packing import recorded_trace
from timetravel.suites.tracing import ENDINGS, Trace
from timetravel.web.addresses import step_url
from timetravel.web.pages import Request, page, status_of

from .forms import CaseForm, number_in
from .lists import NEEDS, show_page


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
        return editing.save_case(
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
    case, data = queries.case_for(request.actor, key), request.POST
    form = CaseForm(StartingPoint(case.thread, case.key, case.graph), case.definition, data)

    def save() -> Case:
        return editing.change_case(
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
        Trace(**recall(case.baseline)),
        case=case,
        name=data.get("name", case.name),
        revision=data.get("revision", case.revision),
    )


@page(NEEDS, methods="POST")
def delete(request: Request, key: int) -> HttpResponse:
    case = queries.case_for(request.actor, key)
    editing.delete_case(actor=request.actor, case=case)
    messages.success(request, "The case was deleted.")
    return redirect(case.suite or "timetravel:suites")


@page(NEEDS, methods="POST")
def restore(request: Request, key: int) -> HttpResponse:
    case = queries.case_for(request.actor, key)
    revision = number_in(request.POST, "revision", "The revision", case.revision, whole=True)
    editing.restore_baseline(actor=request.actor, case=case, revision=int(revision))
    messages.success(request, "The case is compared with what the thread recorded again.")
    return redirect(case)


@page(NEEDS, methods="POST")
def experiment(request: Request, key: int) -> HttpResponse:
    case = queries.case_for(request.actor, key)
    return redirect(open_as_experiment(actor=request.actor, case=case))
