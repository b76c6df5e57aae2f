"""Retrying every thread that has failed with one error. Each gets a run, and checks, of its own."""

from collections.abc import Mapping
from dataclasses import dataclass

from django.db import IntegrityError, transaction
from django.db.models import QuerySet

from timetravel.access.permissions import Permission, require_somewhere, visible
from timetravel.access.tokens import digest_of
from timetravel.archive.catalog import Catalog
from timetravel.audit.actors import Actor
from timetravel.errors import Conflict, Invalid, TimetravelError
from timetravel.executor.position import Position
from timetravel.models import Run, Source, Tag, Thread
from timetravel.models.operations import BulkResult, BulkRetry, Operation

from .acting import operate, require_reason
from .adopting import really_ran
from .errors import errors_at_head
from .outlook import Intent, Outlook

MAX_THREADS = 200
RETRY = Intent(Operation.Action.RETRY)
_NEEDS_CARE = "It has a warning or a confirmation of its own. Retry it from its page."
_OTHER_ERROR = "It is not stopped by this error now."


@dataclass(frozen=True, slots=True)
class Candidate:
    thread: Thread
    seen: str
    nodes: list[str]
    obstacle: str


def failed_with(actor: Actor, error: int) -> QuerySet[Thread]:
    """The failed threads that have had this error, oldest first."""
    tagged = Tag.objects.filter(kind=Tag.Kind.ERROR, digest=error).values("thread_id")
    threads = Thread.objects.filter(pk__in=tagged, standing=Thread.Standing.FAILED, deleted_at=None)
    threads = threads.exclude(source__kind=Source.Kind.EXPERIMENTS).select_related("source")
    return visible(actor, threads, "source", Permission.OPERATE).order_by("pk")


def error_text(actor: Actor, error: int) -> str:
    tags = visible(actor, Tag.objects.filter(kind=Tag.Kind.ERROR, digest=error), "thread__source")
    return tags.values_list("value", flat=True).first() or ""


def candidates(actor: Actor, error: int, after: int = 0) -> list[Candidate]:
    """Up to `MAX_THREADS` of them, from the first whose key is above `after`."""
    threads, catalog = failed_with(actor, error).filter(pk__gt=after), Catalog()
    return [_candidate(thread, error, catalog) for thread in threads[:MAX_THREADS]]


def _candidate(thread: Thread, error: int, catalog: Catalog) -> Candidate:
    outlook = Outlook(thread, RETRY, catalog)
    obstacle = _other_error(outlook.position, error) or outlook.obstacle
    if not obstacle and (outlook.confirmations or really_ran(thread)):
        obstacle = _NEEDS_CARE
    return Candidate(thread, outlook.position.seen, outlook.next, obstacle)


def _other_error(position: Position, error: int) -> str:
    return "" if error in errors_at_head(position) else _OTHER_ERROR


def retry_all(
    *,
    actor: Actor,
    error: int,
    seen: Mapping[int, str],
    reason: str,
    idempotency_key: str = "",
) -> BulkRetry:
    """`seen` maps the key of each thread that was previewed to its `Candidate.seen`.

    No other thread is touched, and one that is refused does not hold the rest back.
    """
    require_somewhere(actor, Permission.OPERATE)
    if not 0 < len(seen) <= MAX_THREADS:
        raise Invalid(f"Choose from 1 to {MAX_THREADS} threads.", field="threads")
    require_reason(reason)
    threads = Thread.objects.filter(pk__in=seen).select_related("source").order_by("pk")
    chosen = list(visible(actor, threads, "source"))
    if missing := seen.keys() - {thread.pk for thread in chosen}:
        raise Invalid(f"No thread has the key {min(missing)}.", field="threads")
    key = digest_of(idempotency_key) if idempotency_key else ""
    try:
        with transaction.atomic():
            bulk = BulkRetry.objects.create(
                error=error, actor=actor.key, actor_name=actor.name, idempotency_key=key
            )
    except IntegrityError:
        return BulkRetry.objects.get(actor=actor.key, idempotency_key=key)
    # A transaction each, since the audit head is locked after a thread, never before the next.
    for thread in chosen:
        with transaction.atomic():
            run, refusal = _retry(actor, thread, error, seen[thread.pk], reason)
            BulkResult.objects.create(bulk=bulk, thread=thread, run=run, refusal=refusal)
    return bulk


def _retry(
    actor: Actor, thread: Thread, error: int, seen: str, reason: str
) -> tuple[Run | None, str]:
    try:
        if refusal := _other_error(Position(thread), error):
            raise Conflict(refusal)
        return operate(actor=actor, thread=thread, intent=RETRY, reason=reason, seen=seen), ""
    except TimetravelError as refused:
        return None, str(refused)


def results_of(actor: Actor, bulk: BulkRetry) -> list[BulkResult]:
    results = bulk.results.select_related("thread__source", "run").order_by("pk")
    found = list(visible(actor, results, "thread__source"))
    if not found and bulk.actor != actor.key:
        raise BulkRetry.DoesNotExist
    return found
