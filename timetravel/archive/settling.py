"""Bringing threads' status and reviews up to date with their archived rows."""

from collections.abc import Sequence

from django.db import transaction
from django.db.models import Q, QuerySet

from timetravel import conf
from timetravel.formats.channels import RUN_TAG
from timetravel.formats.cipher import has_key
from timetravel.formats.rows import Key
from timetravel.models import Review, Run, Source, Thread

from . import bulk, deriving, queue
from .catalog import Catalog
from .history import ArchivedHistory, NewHistory
from .indexing import index_again
from .routing import route

_COLUMNS = (
    *("deleted_at", "item_count", "generation", "derived_version", "standing", "head_id", "next"),
    *("keys", "shapes", "checkpoint_count", "unreadable_count", "encrypted"),
    *("started_at", "updated_at", "id"),
)
_PAGE = 100


def lock_threads(threads: QuerySet[Thread]) -> list[Thread]:
    """Every change to a thread's rows, reviews or runs takes this lock first."""
    locking = threads.select_for_update(of=["self"], no_key=True)
    return list(locking.select_related("source").order_by("pk"))


def lock_thread(key: int) -> Thread:
    for thread in lock_threads(Thread.objects.filter(pk=key)):
        return thread
    raise Thread.DoesNotExist


def save_threads(threads: Sequence[Thread]) -> None:
    bulk.update(Thread, [{name: getattr(thread, name) for name in _COLUMNS} for thread in threads])


def _set_here(history: ArchivedHistory) -> bool:
    """A rollback or an edit made the head, and nothing has run from it."""
    if not history.standing.heads:  # only a write has arrived so far
        return False
    thread, (head, *inner) = history.thread, history.standing.heads
    outline = history.outline(head)
    if inner or outline is None or outline.origin not in ("fork", "update") or history.writes(head):
        return False
    run = outline.metadata.get(RUN_TAG)
    return type(run) is int and 0 < run < 2**63 and thread.operations.filter(run=run).exists()


def settle(histories: Sequence[ArchivedHistory]) -> None:
    """Set each thread's standing, and open and close its reviews. Hold the threads' locks."""
    if not histories:
        return
    catalog, opened = Catalog(), []
    threads = [history.thread for history in histories]
    busy = Run.objects.filter(thread__in=threads, live=True, status__in=Run.LOCKING)
    locked = set(busy.values_list("thread_id", flat=True))
    for history in histories:
        thread, standing = history.thread, history.standing
        tasks = history.tasks(thread.head) if thread.head else []
        thread.next = sorted({task.name or "?" for task in tasks if task.scheduled})
        wanted = queue.pauses(history, catalog)
        waits = standing.status == Thread.Standing.PENDING and (wanted or _set_here(history))
        thread.standing = Thread.Standing.PAUSED if waits else standing.status
        thread.derived_version = deriving.VERSION
        # While a run holds the thread, what the store shows is a step in progress.
        # An experiment's questions are answered on its own page.
        if thread.pk not in locked and thread.source.kind != Source.Kind.EXPERIMENTS:
            known = _known_reviews(history)
            new = queue.reconcile(history, wanted, known)
            # A process without the queues' configuration must not undo the server's routing.
            waiting = [review for review in known if review.status in Review.WAITING]
            for review in new + (waiting if conf.current().queues else []):
                route(review, history, catalog)
            opened += new
    Review.objects.bulk_create(opened)
    save_threads(threads)


def _known_reviews(history: ArchivedHistory) -> list[Review]:
    if isinstance(history, NewHistory):
        return []
    places = [*history.standing.heads, *queue.edited_from(history)]
    relevant = Q(status__in=Review.WAITING) | Q(checkpoint_id__in=[key[1] for key in places])
    return list(history.thread.reviews.filter(relevant).order_by("-pk"))


def settle_again(threads: QuerySet[Thread]) -> None:
    """For when graphs or settings change what counts as a breakpoint."""
    keys = list(threads.filter(derived_version=deriving.VERSION).values_list("pk", flat=True))
    for start in range(0, len(keys), _PAGE):
        page = Thread.objects.filter(pk__in=keys[start : start + _PAGE])
        with transaction.atomic():
            whole = lock_threads(page.filter(derived_version=deriving.VERSION))
            settle([ArchivedHistory(thread) for thread in whole])


def unfinished_threads() -> QuerySet[Thread]:
    return Thread.objects.exclude(standing=Thread.Standing.DONE).filter(deleted_at=None)


def derive_outdated() -> int:
    """Read again the threads that an older release derived, or that lacked their key."""
    outdated = ~Q(derived_version__in=[0, deriving.VERSION])
    if has_key():
        outdated |= Q(encrypted=True, unreadable_count__gt=0)
    return derive_threads(Thread.objects.filter(outdated))


def derive_threads(threads: QuerySet[Thread]) -> int:
    keys = list(threads.values_list("pk", flat=True))
    for key in keys:
        with transaction.atomic():
            for thread in lock_threads(Thread.objects.filter(pk=key)):
                derive_whole(thread)
    return len(keys)


def derive_whole(thread: Thread) -> None:
    """Work everything out again from the stored bytes. Hold the thread's lock."""
    whole = bool(thread.derived_version)
    thread.generation += 1
    thread.shapes, thread.keys, thread.head_id = {}, {}, ""
    history = ArchivedHistory(thread)
    stored = thread.checkpoint_set.values_list("ns", "checkpoint_id")
    deriving.learn(history, filter(None, (history.outline(Key(*place)) for place in stored)))
    deriving.derive_again(history, Q())
    deriving.count_stored(thread)
    index_again(history)
    queue.retitle(thread)
    if whole:
        settle([history])
    else:
        save_threads([thread])
