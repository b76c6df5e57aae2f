"""Finding the threads and sources that an actor may see, and threads by a pasted ID."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import NamedTuple, TypeVar

from django.db.models import Count, Q, QuerySet, Sum

from timetravel.accounts.permissions import Permission, require, visible
from timetravel.audit.events import Actor
from timetravel.errors import Invalid
from timetravel.models import Checkpoint, Review, Source, Thread
from timetravel.models.fields import stored_text
from timetravel.models.kinds import experiment_kinds

T = TypeVar("T")
BATCH_THREADS, BATCH_CHECKPOINTS = 200, 5000


class Counts(NamedTuple):
    threads: int
    checkpoints: int
    unreadable: int
    deleted: int
    reviews: int


def thread_for(actor: Actor, key: int, needs: Permission | None = None) -> Thread:
    """One thread, if the actor has `needs` on its source. One they cannot see does not exist."""
    thread = visible(actor, Thread.objects.with_checkpoints(), "source").get(pk=key)
    if needs:
        require(actor, needs, thread.source)
    return thread


def listed_threads(actor: Actor | None = None) -> QuerySet[Thread]:
    threads = Thread.objects.listed()
    return visible(actor, threads, "source") if actor else threads


def thread_batches(threads: QuerySet[Thread]) -> Iterator[tuple[int, list[int]]]:
    """The threads' keys in bounded batches of one source each, after that source's key."""
    due = threads.order_by("source_id", "pk").values_list("source_id", "pk", "checkpoint_count")
    for source, group in groupby(list(due), key=lambda row: row[0]):
        sized = ((key, count) for _, key, count in group)
        yield from ((source, keys) for keys in batches(sized, BATCH_THREADS, BATCH_CHECKPOINTS))


def batches(sized: Iterable[tuple[T, int]], threads: int, checkpoints: int) -> Iterator[list[T]]:
    """Threads, given with their counts, in batches of at most so many threads and checkpoints."""
    batch: list[T] = []
    size = 0
    for thread, count in sized:
        if batch and (len(batch) >= threads or size + count > checkpoints):
            yield batch
            batch, size = [], 0
        batch.append(thread)
        size += count
    if batch:
        yield batch


def listed_sources(actor: Actor) -> QuerySet[Source]:
    """The sources that the actor may see. Those of experiments are never listed or changed."""
    return visible(actor, Source.objects.exclude(kind__in=experiment_kinds()), "pk")


def source_named(name: str) -> Source:
    names = {source.name: source for source in Source.objects.all()}
    if name not in names:
        raise Invalid(f"No source is named {name!r}. Known: {', '.join(names) or 'none yet'}.")
    return names[name]


def source_counts(source: Source) -> Counts:
    totals = source.threads.with_checkpoints().aggregate(
        threads=Count("pk"),
        checkpoints=Sum("checkpoint_count", default=0),
        unreadable=Sum("unreadable_count", default=0),
        deleted=Count("deleted_at"),
    )
    waiting = Review.objects.filter(thread__source=source, status__in=Review.WAITING)
    return Counts(**totals, reviews=waiting.count())


def with_part_of_id(pasted: str) -> Q:
    """Threads with this text anywhere in their ID. No index helps with that."""
    # Pattern look-ups bypass a field's own escaping.
    return Q(thread_id__icontains=stored_text(_unquoted(pasted) or pasted))


def with_whole_id(pasted: str) -> Q:
    return Q(digest__in={Thread.digest_of(text) for text in _spellings(pasted)})


def threads_with_id(pasted: str, actor: Actor | None = None) -> list[Thread]:
    """Up to two threads with this ID. It is tried as given first: quotes can be part of it."""
    for text in _spellings(pasted):
        if found := list(listed_threads(actor).filter(digest=Thread.digest_of(text))[:2]):
            return found
    return []


def checkpoints_with_id(pasted: str) -> QuerySet[Checkpoint]:
    text = _unquoted(pasted)
    return Checkpoint.objects.filter(checkpoint_id__in={text, text.lower()})


def _spellings(pasted: str) -> list[str]:
    return list(dict.fromkeys([pasted, pasted.strip(), _unquoted(pasted)]))


def _unquoted(pasted: str) -> str:
    return pasted.strip().strip("\"'`\u201c\u201d\u200b\ufeff").strip()
