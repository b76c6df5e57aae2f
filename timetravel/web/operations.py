"""The page that previews a live action and asks for its reason, and the routes of them all."""

import uuid
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from django.http import HttpResponse
from django.shortcuts import redirect
from django.urls import path

from timetravel.access.permissions import Permission, require, visible
from timetravel.archive.queries import thread_for
from timetravel.errors import Conflict, Invalid
from timetravel.models.experiments import Experiment
from timetravel.models.operations import Operation
from timetravel.operations.acting import operate, preview_operation
from timetravel.operations.approvals import guarding_queues
from timetravel.operations.outlook import Intent, Outlook

from . import operation_approvals, operation_runs, retries
from .addresses import step_url
from .desk.fields import inputs_for
from .inputs import UNTOUCHED, Input
from .pages import Request, page, show, status_of
from .timeline import title_in

Action = Operation.Action


def _outlook(request: Request, key: int) -> Outlook:
    thread, query = thread_for(request.actor, key), request.GET
    require(request.actor, Permission.OPERATE, thread.source)
    experiment = None
    if (named := query.get("experiment", "")).isdecimal():
        known = visible(request.actor, Experiment.objects.filter(deleted=False), "thread__source")
        experiment = known.get(thread=int(named[:18]))
    place = query.get("checkpoint"), query.get("ns")
    return Outlook(thread, Intent(query.get("action", ""), *place, experiment=experiment))


def _inputs(outlook: Outlook, data: Mapping[str, Any]) -> list[Input]:
    if outlook.action not in (Action.EDIT, Action.ROLLBACK):
        return []
    return inputs_for("edits", outlook.situation.fields.values(), data, outlook.thread.source)


def _intent(outlook: Outlook, inputs: list[Input]) -> Intent:
    values = {found.label: found.value() for found in inputs}
    edits = {name: value for name, value in values.items() if value is not UNTOUCHED}
    return replace(outlook.intent, edits=edits)


@page(Permission.OPERATE, methods="GET POST")
def operate_page(request: Request, key: int) -> HttpResponse:
    outlook, data = _outlook(request, key), request.POST
    inputs = _inputs(outlook, data)
    if request.method != "POST":
        return _show_form(request, outlook, inputs)
    try:
        run = operate(
            actor=request.actor,
            thread=outlook.thread,
            intent=_intent(outlook, inputs),
            reason=data.get("reason", "").replace("\r\n", "\n"),
            seen=data.get("seen", ""),
            confirm_stalled="confirm_stalled" in data,
            confirm_repeat="confirm_repeat" in data,
            idempotency_key=data.get("submission", ""),
        )
    except (Invalid, Conflict) as error:
        problem = {"error": str(error), "error_field": getattr(error, "field", "")}
        return _show_form(request, outlook, inputs, status_of(error), **problem)
    if run is None:
        return redirect("timetravel:operation-approval", outlook.thread.pk)
    return redirect("timetravel:operation", run.pk)


def _show_form(
    request: Request, outlook: Outlook, inputs: list[Input], status: int = 200, **context: Any
) -> HttpResponse:
    thread, adopts = outlook.thread, outlook.action == Action.ADOPT
    step = None if adopts else outlook.history.stored(outlook.key)
    return show(
        request,
        "operations/operate",
        status,
        section="threads",
        thread=thread,
        outlook=outlook,
        position=outlook.position,
        action=outlook.action,
        label=Action(outlook.action).label,
        experiment=outlook.intent.experiment,
        step=step,
        step_title=step and title_in(thread, step),
        step_url=thread.get_absolute_url() + (step_url(step.key) if step else ""),
        failures=[task for _, task in outlook.position.standing.failures],
        inputs=inputs,
        touched=any(found.touched for found in inputs),
        reason=request.POST.get("reason", ""),
        submission=uuid.uuid4().hex,
        **context,
    )


@page(Permission.OPERATE, methods="POST")
def preview(request: Request, key: int) -> HttpResponse:
    outlook = _outlook(request, key)
    try:
        intent = _intent(outlook, _inputs(outlook, request.POST))
        run, _ = preview_operation(
            actor=request.actor, thread=outlook.thread, intent=intent, seen=request.POST.get("seen")
        )
    except (Invalid, Conflict) as error:
        return show(request, "operations/_preview", thread=outlook.thread, problem=str(error))
    return show(request, "operations/_preview", thread=outlook.thread, run=run)


@page(Permission.OPERATE)
def preview_result(request: Request, key: int) -> HttpResponse:
    previews = Operation.objects.filter(run__live=False).select_related("run", "thread__source")
    operation = visible(request.actor, previews, "thread__source", Permission.OPERATE).get(run=key)
    run, thread = operation.run, operation.thread
    if run.active or run.error:
        return show(request, "operations/_preview", thread=thread, run=run, problem=run.error)
    if operation.action == Action.ADOPT:
        intent = Intent(Action.ADOPT, experiment=Experiment.objects.get(thread=operation.adopted))
    elif operation.action in Operation.RUNS_NODES:
        intent = Intent(operation.action)
    else:
        intent = Intent(operation.action, operation.checkpoint_id, operation.ns)
    outlook = Outlook(thread, intent)
    return show(
        request,
        "operations/_preview",
        thread=thread,
        run=run,
        outlook=outlook,
        changes=outlook.changes(operation.edits),
        takes_two=bool(guarding_queues(outlook, operation.edits)),
        notes=run.result.get("rehearsal", {}).get("notes"),
    )


urlpatterns = [
    path("threads/<int:key>/operate/", operate_page, name="operate"),
    path("threads/<int:key>/operate/preview/", preview, name="operate-preview"),
    path(
        "threads/<int:key>/operate/approval/",
        operation_approvals.approval_page,
        name="operation-approval",
    ),
    path("operations/previews/<int:key>/", preview_result, name="operation-preview"),
    path("operations/<int:key>/", operation_runs.operation_page, name="operation"),
    path("operations/<int:key>/cancel/", operation_runs.cancel, name="operation-cancel"),
    path("operations/<int:key>/settle/", operation_runs.settle, name="operation-settle"),
    path("retries/", retries.choose, name="bulk-retries"),
    path("retries/<int:key>/", retries.results, name="bulk-retry"),
]
