"""Suspending a live run between two steps when its worker stops, and going on after the restart.

The run goes back to the queue with the checkpoint at which it stopped. Nothing is run again: it
goes on only from that checkpoint, and only if nobody has touched it.
"""

from dataclasses import replace

from django.db import transaction

from timetravel.archive.claims import claim_token
from timetravel.archive.history import ArchivedHistory
from timetravel.audit.actors import SYSTEM
from timetravel.audit.chain import record
from timetravel.audit.events import Event
from timetravel.errors import Conflict
from timetravel.formats.claims import stored_claim
from timetravel.formats.rows import Key
from timetravel.graphs.jobs import Outcome
from timetravel.graphs.operation_jobs import OperateJob
from timetravel.models import Run, Thread

from . import leases
from .operating import job_at


@transaction.atomic
def suspend(run: Run, outcome: Outcome) -> None:
    request = run.request | {"claim": claim_token(run), "suspended_at": outcome.stopped_at}
    warnings = [*run.result.get("warnings", ()), *outcome.warnings]
    result = run.result | ({"warnings": warnings} if warnings else {})
    if leases.requeue(leases.held(run), request=request, result=result):
        _record(Event.RUN_SUSPENDED, run, {"checkpoint_id": outcome.stopped_at})


def continuation_of(run: Run) -> OperateJob:
    history = ArchivedHistory(Thread.objects.get(pk=run.thread_id))
    head, standing = Key("", run.request["suspended_at"]), history.standing
    untouched = standing.heads == [head] and standing.stops
    if not untouched or stored_claim(history, head).number:
        raise Conflict("Something else has moved the thread since.")
    return OperateJob(replace(job_at(run, history, [head], head), action="resume"))


@transaction.atomic
def go_on(run: Run, code: dict[str, object]) -> bool:
    """As `leases.start`: once this commits, the next step is never started again."""
    request = {name: value for name, value in run.request.items() if name != "suspended_at"}
    if not leases.held(run).filter(cancel_requested=False).update(request=request):
        return False
    leases.renew(run)
    _record(Event.RUN_CONTINUED, run, {"graph": run.graph, "code": code})
    run.request = request
    return True


def _record(event: Event, run: Run, details: dict[str, object]) -> None:
    record(event, actor=SYSTEM, thread=run.thread, review=run.review, run=run, details=details)
