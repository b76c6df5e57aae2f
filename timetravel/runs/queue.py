"""Taking a run from the queue, and proving at each step that it is still ours."""

import datetime as dt
import threading
import time
import uuid
from collections.abc import Callable, Collection
from typing import Any, Self, TypeVar

from django.db import (
    Error,
    IntegrityError,
    InterfaceError,
    OperationalError,
    connection,
    transaction,
)
from django.db.models import Expression, Q, QuerySet
from django.db.models.functions import Now
from django.utils import timezone

from timetravel import conf
from timetravel.archive.status import lock_thread
from timetravel.audit.events import SYSTEM, Event
from timetravel.audit.log import record
from timetravel.models import Run, Thread

from .process import Child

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


def take_next_run(graphs: Collection[str], *, lab: bool | None = None) -> Run | None:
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


def leased_run(run: Run) -> QuerySet[Run]:
    """The run, for as long as this lease on it stands."""
    return Run.objects.filter(pk=run.pk, status=Run.Status.RUNNING, lease=run.lease)


def requeue(runs: QuerySet[Run], **values: Any) -> bool:
    """Put a run back in the queue, with no lease. False if `runs` no longer selects it."""
    return bool(runs.update(status=Run.Status.QUEUED, lease="", lease_until=None, **values))


def renew(run: Run) -> bool:
    return bool(leased_run(run).update(lease_until=_until()))


@transaction.atomic
def start(run: Run, code: dict[str, Any] | None = None) -> bool:
    """Once this commits, the run is never run again, whatever becomes of it."""
    now = timezone.now()
    unstarted = leased_run(run).filter(started_at=None, cancel_requested=False)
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


# MERGED: Keeping a run's lease, and knowing how long it is sure to hold.

T = TypeVar("T")
# The part of a lease that is relied on. The rest is for a child to be gone before its run is.
_SURE = 0.9


class Heartbeat:
    """In a thread of its own, because reading a slow store must not cost the lease."""

    def __init__(self, run: Run, *, fenced: bool) -> None:
        self._run, self._fenced, self._period = run, fenced, conf.current().lease
        self._sure_until = time.monotonic() + self._period * _SURE
        self._child: Child | None = None
        self._over, self._moving = threading.Event(), threading.Lock()
        self._thread = threading.Thread(target=self._beat, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._over.set()
        self._thread.join()
        if self._child:
            self._child.fence(None)

    def _beat(self) -> None:
        while not self._over.wait(self._period / 4):
            try:
                self._renew()
            except Error:
                connection.close()
        connection.close()

    def _renew(self, child: Child | None = None) -> bool:
        until = time.monotonic() + self._period * _SURE
        if not renew(self._run):
            return False
        with self._moving:
            self._sure_until = max(self._sure_until, until)
            if child and time.monotonic() < self._sure_until:
                self._child = child
            if self._child:
                self._child.fence(self._sure_until)
        return True

    def permit(self, child: Child) -> bool:
        """Whether the lease holds now. A renewal that was long in returning is made again."""
        while self.insist(lambda: self._renew(child if self._fenced else None)):
            if time.monotonic() < self._sure_until and (self._child or not self._fenced):
                return True
        return False

    def insist(self, ask: Callable[[], T]) -> T:
        """While the lease lasts, an archive that restarts is no reason to kill a payment."""
        while True:
            try:
                return ask()
            except (OperationalError, InterfaceError):
                if time.monotonic() > self._sure_until:
                    raise
                connection.close()
                time.sleep(0.1)
