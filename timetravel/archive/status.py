"""Bringing threads' status and reviews up to date with their archived rows."""

from collections.abc import Sequence
from functools import cached_property

from django.db import transaction
from django.db.models import Q, QuerySet

from timetravel.accounts.safeguards import in_force
from timetravel.formats.cipher import has_key
from timetravel.formats.rows import Key
from timetravel.models import Graph, Review, Run, Thread
from timetravel.models.fields import stored_text

from . import derived, open_reviews, sql, stories
from .graph_match import Catalog
from .history import ArchivedHistory
from .search_index import index_again
from .store_claims import author_of
from .write_cache import Tail

_COLUMNS = (
    *("deleted_at", "item_count", "generation", "derived_version", "standing", "head_id", "next"),
    *("keys", "shapes", "checkpoint_count", "unreadable_count", "encrypted"),
    *("started_at", "updated_at", "story", "turns", "tool_errors", "id"),
)
_PAGE = 100
_WAITING = [status.value for status in Review.IN_QUEUE]
_GRAPHS, _REVIEWS = sql.Table(Graph, defer=["traceback"]), sql.Table(Review)


def lock_threads(threads: QuerySet[Thread]) -> list[Thread]:
    """Lock threads, as every change to their rows, reviews or runs does first."""
    locking = threads.select_for_update(of=["self"], no_key=True)
    return list(locking.select_related("source").order_by("pk"))


def lock_thread(key: int) -> Thread:
    if not (found := lock_threads(Thread.objects.filter(pk=key))):
        raise Thread.DoesNotExist
    return found[0]


def save_threads(threads: Sequence[Thread]) -> None:
    sql.update(Thread, [{name: getattr(thread, name) for name in _COLUMNS} for thread in threads])


def _set_here(history: ArchivedHistory) -> bool:
    """Whether a rollback or an edit made the head, and nothing has run from it."""
    if not history.standing.heads:  # only a write has arrived so far
        return False
    thread, (head, *inner) = history.thread, history.standing.heads
    outline = history.outline(head)
    if inner or outline is None or outline.origin not in ("fork", "update"):
        return False
    if any(task.writes for task in history.tasks(head)):
        return False
    run = author_of(outline)
    return run is not None and thread.operations.filter(run=run).exists()


class _Surroundings:
    """What a status may need besides the threads' own rows. Most saves need none of it."""

    def __init__(self, threads: list[Thread]) -> None:
        self._threads = threads

    @cached_property
    def catalog(self) -> Catalog:
        return Catalog(_GRAPHS.select("ORDER BY name"))

    @cached_property
    def locked_by_runs(self) -> set[int]:
        runs = Run.objects.filter(thread__in=self._threads, live=True, status__in=Run.LOCKING)
        return set(runs.values_list("thread_id", flat=True))


def refresh_status(histories: Sequence[ArchivedHistory]) -> None:
    """Set each thread's standing, and open and close its reviews. Hold the threads' locks."""
    if not histories:
        return
    threads, opened = [history.thread for history in histories], []
    around = _Surroundings(threads)
    for history in histories:
        thread, standing = history.thread, history.standing
        tasks = history.tasks(thread.head) if thread.head else []
        thread.next = sorted({task.name or "?" for task in tasks if task.scheduled})
        may_wait = standing.waiting or standing.stops
        wanted = open_reviews.pauses(history, around.catalog) if may_wait else []
        waits = standing.status == Thread.Standing.PENDING and (wanted or _set_here(history))
        thread.standing = Thread.Standing.PAUSED if waits else standing.status
        thread.derived_version = derived.VERSION
        stories.note_standing(history)
        # An experiment's questions are answered on its own page.
        if thread.source.capabilities.for_experiments:
            continue
        known = _known_reviews(history, asking=bool(wanted))
        # While a run holds the thread, what the store shows is a step in progress.
        if (wanted or known) and thread.pk not in around.locked_by_runs:
            new = open_reviews.reconcile(history, wanted, known)
            waiting = [review for review in known if review.status in Review.WAITING]
            for review in new + waiting:
                open_reviews.describe(review, history)
            for review in new + (waiting if in_force().queues else []):
                open_reviews.route(review, history, around.catalog)
            opened += new
            stuck = any(review.status == Review.Status.STUCK for review in known)
            if stuck and thread.standing == Thread.Standing.PENDING:
                thread.standing = Thread.Standing.PAUSED
    if opened:
        Review.objects.bulk_create(opened)
    save_threads(threads)


def _known_reviews(history: ArchivedHistory, *, asking: bool) -> list[Review]:
    thread, edited = history.thread, open_reviews.edited_from(history)
    if isinstance(history, Tail) and not (history.may_have_reviews or asking or edited):
        return []  # there is none to close, to open again or to move
    if isinstance(history, Tail) and history.floor is None and thread.generation == 1:
        return []  # its first rows were just stored
    ids = [stored_text(key[1]) for key in (*history.standing.heads, *edited)]
    here = f" OR checkpoint_id IN {sql.marks(ids)}" if ids else ""
    where = f"WHERE thread_id = %s AND (status IN {sql.marks(_WAITING)}{here})"
    values = [thread.pk, *_WAITING, *ids]
    if not sql.query(f"SELECT 1 FROM {_REVIEWS.name} {where} LIMIT 1", values):
        return []
    known = _REVIEWS.select(f"{where} ORDER BY id DESC", values)
    for review in known:
        review.thread = thread
    return known


def refresh_all_statuses(threads: QuerySet[Thread]) -> None:
    """Work statuses out again, after graphs or settings change what counts as a breakpoint."""
    keys = list(threads.filter(derived_version=derived.VERSION).values_list("pk", flat=True))
    for start in range(0, len(keys), _PAGE):
        page = Thread.objects.filter(pk__in=keys[start : start + _PAGE])
        with transaction.atomic():
            whole = lock_threads(page.filter(derived_version=derived.VERSION))
            refresh_status([ArchivedHistory(thread) for thread in whole])


def unfinished_threads() -> QuerySet[Thread]:
    return Thread.objects.exclude(standing=Thread.Standing.DONE).filter(deleted_at=None)


def derive_outdated() -> int:
    """Read again the threads that an older release derived, or that lacked their key."""
    outdated = ~Q(derived_version__in=[0, derived.VERSION])
    outdated |= Q(story__isnull=True, checkpoint_count__gt=0)  # and then this release added to it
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
    stories.begin(thread)
    history = ArchivedHistory(thread)
    stored = thread.checkpoint_set.values_list("ns", "checkpoint_id")
    derived.learn(history, filter(None, (history.outline(Key(*place)) for place in stored)))
    derived.derive_again(history, Q())
    derived.count_stored(thread)
    index_again(history)
    open_reviews.retitle(history)
    if whole:
        refresh_status([history])
    else:
        save_threads([thread])
