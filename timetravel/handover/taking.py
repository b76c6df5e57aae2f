"""An application's hold on a decision. Of all its replicas, one ever gets to act on it."""

from dataclasses import dataclass
from typing import Any, Literal

from django.db import transaction
from django.db.models import QuerySet
from django.utils import timezone

from timetravel import conf
from timetravel.access.permissions import Permission, require, visible
from timetravel.archive.settling import lock_thread
from timetravel.audit.actors import Actor
from timetravel.audit.chain import record
from timetravel.audit.events import Event
from timetravel.errors import Conflict
from timetravel.executor.ending import catch_up, end
from timetravel.executor.preparing import job_for_run
from timetravel.graphs.jobs import DecideJob
from timetravel.models import Run
from timetravel.models.delivery import Handover

from .confirming import confirm

Status = Run.Status


@dataclass(frozen=True, slots=True)
class Offer:
    """`later` passes by itself; `gone` and `refused` are for good."""

    state: Literal["ready", "yours", "later", "gone", "refused"]
    detail: str = ""
    job: DecideJob | None = None


def handed_over(actor: Actor) -> QuerySet[Run]:
    runs = Run.objects.filter(kind=Run.Kind.HANDOVER).select_related("thread__source", "decision")
    return visible(actor, runs, "thread__source", Permission.FEED)


def _untaken(run: Run) -> QuerySet[Run]:
    return Run.objects.filter(pk=run.pk, status=Status.QUEUED)


def _offer(run: Run) -> Offer:
    """Hold the thread's lock."""
    if run.status != Status.QUEUED:
        what = "was taken already" if run.started_at else f"was {run.get_status_display().lower()}"
        return Offer("gone", f"This decision {what}.")
    if conf.read_only():
        return Offer("later", "The dashboard is read-only.")
    others = run.thread.runs.filter(live=True)
    if (
        others.filter(status__in=Run.LOCKING).exists()
        or others.filter(kind=run.kind, status=Status.QUEUED, pk__lt=run.pk).exists()
        or not run.thread.derived_version
    ):
        return Offer("later", "An earlier run of this thread has to end first.")
    try:
        if run.thread.source.read_only:
            raise Conflict(f"The source {run.thread.source} is read-only.")
        return Offer("ready", job=job_for_run(run))
    except Conflict as error:
        end(run, Status.REFUSED, only=_untaken(run), error=str(error))
        return Offer("refused", str(error))


def offer(*, actor: Actor, run: Run) -> Offer:
    """The rows as they were reviewed, for the application to rehearse on. It claims nothing."""
    require(actor, Permission.FEED, run.thread.source)
    if run.status == Status.QUEUED:
        catch_up(run)
    with transaction.atomic():
        lock_thread(run.thread_id)
        return _offer(handed_over(actor).get(pk=run.pk))


@transaction.atomic
def take(*, actor: Actor, run: Run, claim: str) -> Offer:
    """Once this commits, nobody else is given the decision, whatever becomes of the taker.

    The same claim may be sent again, in case the reply was lost.
    """
    require(actor, Permission.FEED, run.thread.source)
    thread = lock_thread(run.thread_id)
    run = handed_over(actor).get(pk=run.pk)
    if run.status == Status.RUNNING and run.lease == claim:
        return Offer("yours")
    if (found := _offer(run)).state != "ready":
        return found
    # With no `lease_until`, the executor's sweep leaves it to `confirming`.
    taken = {"status": Status.RUNNING, "lease": claim, "started_at": timezone.now()}
    if not _untaken(run).update(**taken, result={}):  # drops the warning that nobody took it
        return Offer("gone", "This decision was taken already.")
    Handover.objects.create(run=run)
    details = {"handed_over": True}
    record(
        Event.RUN_STARTED, actor=actor, thread=thread, review=run.review, run=run, details=details
    )
    return Offer("yours")


def refuse(*, actor: Actor, run: Run, error: str, field: str) -> Offer:
    """The application's checks failed before it took the decision, so the review opens again."""
    require(actor, Permission.FEED, run.thread.source)
    catch_up(run)
    result = {"field": field} if field else {}
    if end(run, Status.REFUSED, only=_untaken(run), actor=actor, error=error, result=result):
        return Offer("refused", error)
    return Offer("gone", "This decision was taken already, or withdrawn.")


def hear(*, actor: Actor, run: Run, claim: str, report: dict[str, Any]) -> Run:
    """Note that the taker is alive or, with a report, how it ended. The first report stands."""
    require(actor, Permission.FEED, run.thread.source)
    if not run.started_at or run.lease != claim:
        raise Conflict("This decision was not taken with that claim.")
    Handover.objects.filter(run=run, report={}).update(heard_at=timezone.now(), report=report)
    if report:
        confirm(run)
    return handed_over(actor).get(pk=run.pk)
