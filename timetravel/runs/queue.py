"""The runs table as a queue: taking a run, keeping its lease, and committing its start."""

import datetime as dt
import threading
import time
import uuid
from collections.abc import Callable, Collection
from typing import Any, Self, TypeVar

from django import db
from django.db import connection, transaction
from django.db.models import Expression, Model, Q, QuerySet
from django.db.models.functions import Now
from django.utils import timezone

from timetravel import conf
from timetravel.accounts.tokens import digest_of
from timetravel.archive.status import lock_thread
from timetravel.archive.store_claims import claim_token
from timetravel.audit.events import SYSTEM, Actor, Event
from timetravel.audit.log import record
from timetravel.models import Run, Thread
from timetravel.runner.protocol.jobs import Outcome

T = TypeVar("T")
M = TypeVar("M", bound=Model)
SetFence = Callable[[float | None], None]
# The part of a lease that is relied on. The rest is for a child to be gone before its run is.
_SURE = 0.9
_FOR_SERVER = ~Q(thread__source__server_url="") & ~Q(
    kind__in=[*Run.EXPERIMENT_KINDS, Run.Kind.HANDOVER]
)

# Only hurries the workers of this process. They also poll, since the row is the job.
work_arrived = threading.Event()


def wake_workers() -> None:
    transaction.on_commit(work_arrived.set)


class IdempotencyKey:
    """An actor's key for one request, so that sending it again queues nothing more.

    Store `digest` in the `idempotency_key` of what the request makes. It is empty with no key.
    """

    def __init__(self, actor: Actor, text: str) -> None:
        self._actor = actor.key
        self.digest = digest_of(text) if text else ""

    def used_in(self, rows: QuerySet[M]) -> QuerySet[M]:
        """The rows that an earlier request with this key made."""
        if not self.digest:
            return rows.none()
        return rows.filter(actor=self._actor, idempotency_key=self.digest)


def lease_end(seconds: float | None = None) -> Expression:
    """When a lease from now ends. It is by the archive's clock, since workers' own may differ."""
    return Now() + dt.timedelta(seconds=seconds or conf.current().lease)


def _any_queued() -> bool:
    """Whether any run is queued. Workers ask so often that the ORM's tenfold cost would show."""
    with connection.cursor() as cursor:
        cursor.execute(f"SELECT 1 FROM {Run._meta.db_table} WHERE status = 'queued' LIMIT 1")
        return cursor.fetchone() is not None


def backed_up() -> bool:
    """Whether a run has been waiting for a free worker."""
    since = timezone.now() - dt.timedelta(seconds=0.5)
    waiting = Run.objects.filter(status=Run.Status.QUEUED, created_at__lt=since)
    waiting = waiting.exclude(kind__in=[*Run.EXPERIMENT_KINDS, Run.Kind.HANDOVER])
    waiting = waiting.exclude(_FOR_SERVER)
    return _any_queued() and waiting.exists()


def take_next_run(graphs: Collection[str], *, experiments: bool | None = None) -> Run | None:
    """Lease the oldest run that can start now, of those that take a runner with one of `graphs`.

    `experiments` takes only those, or only the rest. A fork's preview goes before experiments.
    """
    if not _any_queued():
        return None
    wanted = Run.objects.filter(graph__in=graphs).exclude(_FOR_SERVER)
    if experiments is not None:
        is_experiment = Q(kind__in=Run.EXPERIMENT_KINDS)
        wanted = wanted.filter(is_experiment if experiments else ~is_experiment)
    return _take_first(wanted.order_by(*(["-kind", "pk"] if experiments else ["pk"])))


def take_server_run() -> Run | None:
    """Lease the oldest run that can start now, of those that their thread's server carries out."""
    return _take_first(Run.objects.filter(_FOR_SERVER).order_by("pk")) if _any_queued() else None


def take_over_server_run() -> Run | None:
    """Lease a run that its server was asked to carry out, and whose worker is gone."""
    left = Run.objects.filter(status=Run.Status.RUNNING, lease_until__lt=Now())
    for run in left.filter(started_at__isnull=False).select_related("thread__source", "decision"):
        same, lease = left.filter(pk=run.pk, lease=run.lease), uuid.uuid4().hex
        if run.on_server and same.update(lease=lease, lease_until=lease_end()):
            run.refresh_from_db(fields=["lease", "request"])
            return run
    return None


def _take_first(wanted: QuerySet[Run]) -> Run | None:
    """A thread's live runs wait for each other, in order."""
    locked = Run.objects.filter(live=True, status__in=Run.LOCKING).values("thread_id")
    ready = wanted.filter(status=Run.Status.QUEUED)
    ready = ready.exclude(Q(live=True) if conf.read_only() else Q(live=True, thread__in=locked))
    for key, thread_key in ready.values_list("pk", "thread_id")[:10]:
        lease = uuid.uuid4().hex
        try:
            with transaction.atomic():
                lock_thread(thread_key)
                queued = Run.objects.filter(pk=key, status=Run.Status.QUEUED)
                if queued.update(status=Run.Status.RUNNING, lease=lease, lease_until=lease_end()):
                    return Run.objects.select_related("thread__source", "decision").get(pk=key)
        except (db.IntegrityError, Thread.DoesNotExist):
            continue  # another run of its thread got the lock first, or the thread was erased
    return None


def leased_run(run: Run) -> QuerySet[Run]:
    """The run, for as long as this lease on it stands."""
    return Run.objects.filter(pk=run.pk, status=Run.Status.RUNNING, lease=run.lease)


def requeue(runs: QuerySet[Run], **values: Any) -> bool:
    """Put a run back in the queue, with no lease. False if `runs` no longer selects it."""
    return bool(runs.update(status=Run.Status.QUEUED, lease="", lease_until=None, **values))


def renew(run: Run) -> bool:
    return bool(leased_run(run).update(lease_until=lease_end()))


@transaction.atomic
def start(run: Run, code: dict[str, Any] | None = None) -> bool:
    """Mark a live run as started. Once this commits, it is never run again, come what may."""
    now = timezone.now()
    unstarted = leased_run(run).filter(started_at=None, cancel_requested=False)
    result = {"code": code} if code else {}
    if not unstarted.update(started_at=now, lease_until=lease_end(), result=result):
        return False
    run.started_at, run.result = now, result
    record_run(Event.RUN_STARTED, run, {"graph": run.graph} | result)
    return True


@transaction.atomic
def suspend(run: Run, outcome: Outcome) -> None:
    """Queue a started run again, with the checkpoint at which it stopped for a restart."""
    request = run.request | {"claim": claim_token(run), "suspended_at": outcome.stopped_at}
    warnings = [*run.result.get("warnings", ()), *outcome.warnings]
    result = run.result | ({"warnings": warnings} if warnings else {})
    if requeue(leased_run(run), request=request, result=result):
        record_run(Event.RUN_SUSPENDED, run, {"checkpoint_id": outcome.stopped_at})


@transaction.atomic
def go_on(run: Run, code: dict[str, Any]) -> bool:
    """As `start`, for a suspended run: once this commits, its next step is never started again."""
    request = {name: value for name, value in run.request.items() if name != "suspended_at"}
    if not leased_run(run).filter(cancel_requested=False).update(request=request):
        return False
    renew(run)
    record_run(Event.RUN_CONTINUED, run, {"graph": run.graph, "code": code})
    run.request = request
    return True


def record_run(event: Event, run: Run, details: dict[str, Any], actor: Actor = SYSTEM) -> None:
    record(event, actor=actor, thread=run.thread, review=run.review, run=run, details=details)


class Heartbeat:
    """Renews the lease of the run that `leased` selects, and knows how long it is sure to stand.

    It has a thread of its own, because reading a slow store must not cost the lease. If `fenced`,
    it also tells the run's process when to kill itself.
    """

    def __init__(
        self, leased: QuerySet[Any], *, fenced: bool = False, seconds: float | None = None
    ) -> None:
        self._leased, self._fenced = leased, fenced
        self._period = seconds or conf.current().lease
        self._sure_until = time.monotonic() + self._period * _SURE
        self._fence: SetFence | None = None
        self._over, self._moving = threading.Event(), threading.Lock()
        self._thread = threading.Thread(target=self._beat, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._over.set()
        self._thread.join()
        if self._fence:
            self._fence(None)

    def _beat(self) -> None:
        while not self._over.wait(self._period / 4):
            try:
                self._renew()
            except db.Error:
                connection.close()
        connection.close()

    def _renew(self, fence: SetFence | None = None) -> bool:
        until = time.monotonic() + self._period * _SURE
        if not self._leased.update(lease_until=lease_end(self._period)):
            return False
        with self._moving:
            self._sure_until = max(self._sure_until, until)
            if fence and time.monotonic() < self._sure_until:
                self._fence = fence
            if self._fence:
                self._fence(self._sure_until)
        return True

    def permit(self, fence: SetFence) -> bool:
        """Whether the lease stands now. A renewal that was long in returning is made again."""
        while self.insist(lambda: self._renew(fence if self._fenced else None)):
            if time.monotonic() < self._sure_until and (self._fence or not self._fenced):
                return True
        return False

    def insist(self, ask: Callable[[], T]) -> T:
        """Retry a query while the lease lasts: a restarting archive must not kill a payment."""
        while True:
            try:
                return ask()
            except (db.OperationalError, db.InterfaceError):
                if time.monotonic() > self._sure_until:
                    raise
                connection.close()
                time.sleep(0.1)
