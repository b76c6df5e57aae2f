"""Retrying all the threads that have failed with one error."""

import re
import uuid
from collections import Counter
from typing import Any

from django.http import HttpResponse
from django.shortcuts import redirect

from timetravel.access.permissions import Permission
from timetravel.errors import Invalid
from timetravel.models import Run
from timetravel.models.operations import BulkRetry
from timetravel.operations import bulk

from .pages import Request, page, show


def _number(text: str) -> int:
    if not re.fullmatch(r"-?[0-9]{1,19}", text) or not -(2**63) <= int(text) < 2**63:
        raise Invalid("Open a failed thread, and choose to retry all that have its error.")
    return int(text)


@page(Permission.OPERATE, methods="GET POST")
def choose(request: Request) -> HttpResponse:
    error, data = _number(request.GET.get("error", "")), request.POST
    if request.method != "POST":
        return _show_candidates(request, error)
    ticked = (value.partition(":") for value in data.getlist("thread"))
    seen = {_number(key): stamp for key, _, stamp in ticked}
    reason = data.get("reason", "").replace("\r\n", "\n")
    try:
        retry = bulk.retry_all(
            actor=request.actor,
            error=error,
            seen=seen,
            reason=reason,
            idempotency_key=data.get("submission", ""),
        )
    except Invalid as problem:
        return _show_candidates(request, error, 400, problem=problem, reason=reason, ticked=seen)
    return redirect(retry)


def _show_candidates(request: Request, error: int, status: int = 200, **more: Any) -> HttpResponse:
    found = bulk.candidates(request.actor, error, _number(request.GET.get("after", "0")))
    threads = bulk.failed_with(request.actor, error)
    return show(
        request,
        "operations/retries",
        status,
        section="threads",
        error=error,
        error_text=bulk.error_text(request.actor, error),
        count=threads.count(),
        candidates=found,
        ready=[candidate for candidate in found if not candidate.obstacle],
        later=threads.filter(pk__gt=found[-1].thread.pk).count() if found else 0,
        submission=uuid.uuid4().hex,
        **more,
    )


@page()
def results(request: Request, key: int) -> HttpResponse:
    retry = BulkRetry.objects.get(pk=key)
    found = bulk.results_of(request.actor, retry)
    counts = Counter(result.status for result in found)
    active = sum(counts[status] for status in Run.ACTIVE)
    return show(
        request,
        "operations/retry_results",
        section="threads",
        retry=retry,
        error_text=bulk.error_text(request.actor, retry.error),
        results=found,
        counts=[(status, status.replace("_", " "), n) for status, n in sorted(counts.items())],
        active=active,
        ended=len(found) - active,
    )
