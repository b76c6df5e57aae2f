"""The page on which a second person approves a live action, or anybody who could turns it down."""

import uuid
from typing import Any

from django import forms
from django.contrib import messages
from django.db import transaction
from django.http import HttpResponse
from django.shortcuts import redirect

from timetravel.access.permissions import Permission, require
from timetravel.access.tokens import person_behind
from timetravel.archive.queries import thread_for
from timetravel.errors import Conflict, Forbidden, Invalid
from timetravel.models import Run, Thread
from timetravel.models.operations import Operation
from timetravel.models.teamwork import OperationApproval
from timetravel.operations.acting import operate, turn_down
from timetravel.operations.approvals import first_approval
from timetravel.operations.outlook import Intent, Outlook
from timetravel.operations.recovery import recover

from .addresses import step_url
from .pages import Request, page, show, status_of

Action = Operation.Action
_GONE = "That approval no longer waits. Look at the thread again."


class SecondApprovalForm(forms.Form):
    approval = forms.IntegerField(min_value=0, max_value=2**63 - 1)
    verdict = forms.ChoiceField(choices=[("approve", "Approve"), ("decline", "Turn down")])
    reason = forms.CharField(required=False)
    submission = forms.CharField(required=False)


@page(Permission.OPERATE, methods="GET POST")
def approval_page(request: Request, key: int) -> HttpResponse:
    thread = thread_for(request.actor, key)
    require(request.actor, Permission.OPERATE, thread.source)
    if request.method != "POST":
        return _show(request, thread)
    form = SecondApprovalForm(request.POST)
    try:
        if not form.is_valid():
            raise Invalid("The form could not be read. Reload the page.")
        given = form.cleaned_data
        if (first := thread.operation_approvals.filter(pk=given["approval"]).first()) is None:
            raise Conflict(_GONE)
        if given["verdict"] == "approve":
            return redirect(_approve(request, first, given).get_absolute_url())
        turn_down(actor=request.actor, approval=first)
    except (Conflict, Forbidden, Invalid) as error:
        return _show(request, thread, status_of(error), error=str(error))
    messages.success(request, "The action was turned down, and nothing was written.")
    return redirect(thread)


def _intent(first: OperationApproval) -> Intent:
    first.require_readable()
    if first.action == Action.ADOPT and first.adopted is None:
        raise Conflict(_GONE)
    if first.action == Action.RESULT:
        return Intent(first.action, recovers=True, results=first.results)
    if first.adopted:
        return Intent(first.action, experiment=first.adopted.experiment)
    return Intent(first.action, first.checkpoint_id, first.ns, first.edits)


@transaction.atomic
def _approve(request: Request, first: OperationApproval, given: dict[str, Any]) -> Run:
    """Undone if it turns out to be a first approval, which nobody on this page means to give."""
    intent = _intent(first)
    shared = {
        "actor": request.actor,
        "thread": first.thread,
        "reason": given["reason"].replace("\r\n", "\n"),
        "idempotency_key": given["submission"],
        **dict.fromkeys(first.confirmed, True),
    }
    if first.action == Action.RESULT:
        run = recover(action=first.action, results=first.results, **shared)
    else:
        run = operate(intent=intent, seen=first.seen, **shared)
    first.refresh_from_db(fields=["voided"])
    if run is None or first.voided:
        raise Conflict(_GONE)
    return run


def _show(request: Request, thread: Thread, status: int = 200, **more: Any) -> HttpResponse:
    if first := first_approval(thread):
        outlook = Outlook(thread, _intent(first))
        more |= {
            "outlook": outlook,
            "changes": outlook.changes(first.edits),
            "own": first.person == person_behind(request.actor),
            "step_url": thread.get_absolute_url() + step_url(outlook.key),
            "reason": request.POST.get("reason", ""),
            "submission": uuid.uuid4().hex,
        }
    return show(
        request,
        "operations/approval",
        status,
        section="threads",
        thread=thread,
        first=first,
        **more,
    )
