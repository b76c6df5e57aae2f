"""Taking a run from the queue, and proving at each step that it is still ours."""

import datetime as dt
import threading
import uuid
from collections.abc import Collection
from typing import Any

from django.db import IntegrityError, connection, transaction
from django.db.models import Expression, Q, QuerySet
from django.db.models.functions import Now
from django.utils import timezone

from timetravel import conf
from timetravel.archive.settling import lock_thread
from timetravel.audit.actors import SYSTEM
from timetravel.audit.chain import record
from timetravel.audit.events import Event
from timetravel.models import Run, Thread

# Only hurries the workers of this process. They also poll, since the row is the job.
work_arrived = threading.Event()


def wake_workers() -> None:
    transaction.on_commit(work_arrived.set)


def _until() -> Expression:
    """By the archive's clock, since those of two workers may differ."""
    return Now() + dt.timedelta(seconds=conf.current().lease)


def _any_queued() -> bool:
    """Every worker asks this several times a second, and the ORM would cost ten times as much."""
    with connection.cursor() as cursor:
        cursor.execute(f"SELECT 1 FROM {Run._meta.db_table} WHERE status = 'queued' LIMIT 1")
        return cursor.fetchone() is not None


def backed_up() -> bool:
    """Whether a run has been waiting for a free worker."""
    since = timezone.now() - dt.timedelta(seconds=0.5)
    waiting = Run.objects.filter(status=Run.Status.QUEUED, created_at__lt=since)
    return _any_queued() and waiting.exclude(kind__in=[*Run.LAB_KINDS, Run.Kind.HANDOVER]).exists()


def claim(graphs: Collection[str], *, lab: bool | None = None) -> Run | None:
    """The oldest run that can start now. A thread's live runs wait for each other, in order.

    `lab` takes only experiments, or only the rest. A fork's preview goes before experiments.
    """
    if not _any_queued():
        return None
    locked = Run.objects.filter(live=True, status__in=Run.LOCKING).values("thread_id")
    ready = Run.objects.filter(status=Run.Status.QUEUED, graph__in=graphs)
    ready = ready.exclude(Q(live=True) if conf.read_only() else Q(live=True, thread__in=locked))
    if lab is not None:
        ready = ready.filter(Q(kind__in=Run.LAB_KINDS) if lab else ~Q(kind__in=Run.LAB_KINDS))
    order = ["-kind", "pk"] if lab else ["pk"]
    for key, thread_key in ready.order_by(*order).values_list("pk", "thread_id")[:10]:
        lease = uuid.uuid4().hex
        try:
            with transaction.atomic():
                lock_thread(thread_key)
                queued = Run.objects.filter(pk=key, status=Run.Status.QUEUED)
                if queued.update(status=Run.Status.RUNNING, lease=lease, lease_until=_until()):
                    return Run.objects.select_related("thread__source", "decision").get(pk=key)
        except (IntegrityError, Thread.DoesNotExist):
            continue  # another run of its thread got the lock first, or the thread was erased
    return None


def held(run: Run) -> QuerySet[Run]:
    """The run, for as long as this lease on it stands."""
    return Run.objects.filter(pk=run.pk, status=Run.Status.RUNNING, lease=run.lease)


def requeue(runs: QuerySet[Run], **values: Any) -> bool:
    """Put a run back in the queue, with no lease. False if `runs` no longer selects it."""
    return bool(runs.update(status=Run.Status.QUEUED, lease="", lease_until=None, **values))


def renew(run: Run) -> bool:
    return bool(held(run).update(lease_until=_until()))


@transaction.atomic
def start(run: Run, code: dict[str, Any] | None = None) -> bool:
    """Once this commits, the run is never run again, whatever becomes of it."""
    now = timezone.now()
    unstarted = held(run).filter(started_at=None, cancel_requested=False)
    result = {"code": code} if code else {}
    if not unstarted.update(started_at=now, lease_until=_until(), result=result):
        return False
    run.started_at, run.result = now, result
    details = {"graph": run.graph} | result
    record(
        Event.RUN_STARTED,
        actor=SYSTEM,
        thread=run.thread,
        review=run.review,
        run=run,
        details=details,
    )
    return True
