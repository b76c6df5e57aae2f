"""Finding threads. These read indexed columns only."""

import datetime as dt
from typing import NamedTuple

from django.db.models import Count, Q, QuerySet, Sum

from timetravel.accounts.permissions import visible
from timetravel.audit.events import Actor
from timetravel.errors import Invalid
from timetravel.models import Checkpoint, Review, Source, Thread


def all_threads() -> QuerySet[Thread]:
    """A thread of which only a write has arrived so far has nothing to show yet."""
    return Thread.objects.filter(checkpoint_count__gt=0).select_related("source")


def thread_for(actor: Actor, key: int) -> Thread:
    """A thread of a source that the actor cannot see does not exist."""
    return visible(actor, all_threads(), "source").get(pk=key)


def listed_threads(actor: Actor | None = None) -> QuerySet[Thread]:
    """What lists, search and counts cover. Experiments have a list of their own."""
    threads = all_threads().exclude(source__in=Source.objects.filter(kind=Source.Kind.EXPERIMENTS))
    return visible(actor, threads, "source") if actor else threads


def listed_sources(actor: Actor) -> QuerySet[Source]:
    return visible(actor, Source.objects.exclude(kind=Source.Kind.EXPERIMENTS), "pk")


def source_named(name: str) -> Source:
    names = {source.name: source for source in Source.objects.all()}
    if name not in names:
        raise Invalid(f"No source is named {name!r}. Known: {', '.join(names) or 'none yet'}.")
    return names[name]


def find_threads(
    *,
    actor: Actor | None = None,
    thread_id: str | None = None,
    source: str = "",
    status: str = "",
    since: dt.datetime | None = None,
    until: dt.datetime | None = None,
) -> QuerySet[Thread]:
    """Newest first."""
    threads = listed_threads(actor)
    if thread_id is not None:
        threads = threads.filter(digest=Thread.digest_of(thread_id))
    if source:
        threads = threads.filter(source__in=[s for s in Source.objects.all() if s.name == source])
    if status:
        threads = threads.filter(_with_status(status))
    if since:
        threads = threads.filter(updated_at__gte=since)
    if until:
        threads = threads.filter(updated_at__lt=until)
    return threads.order_by("-updated_at", "-pk")


def with_id(pasted: str) -> Q:
    """Threads that have this checkpoint ID, or this text anywhere in their own ID."""
    return Q(pk__in=checkpoints_with_id(pasted).values("thread_id")) | with_part_of_id(pasted)


def with_part_of_id(pasted: str) -> Q:
    """No index helps with this."""
    return Q(thread_id__icontains=_storable(_unquoted(pasted) or pasted))


def with_whole_id(pasted: str) -> Q:
    return Q(digest__in={Thread.digest_of(text) for text in _spellings(pasted)})


def threads_with_id(pasted: str, actor: Actor | None = None) -> list[Thread]:
    """An ID is tried as given first, since spaces and quotes can be part of it."""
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


def _storable(text: str) -> str:
    """Pattern look-ups bypass a field's own escaping."""
    return str(Thread._meta.get_field("thread_id").get_prep_value(text))


def _with_status(status: str) -> Q:
    if status not in Thread.STATUSES:
        raise Invalid(f"{status!r} is not a status. Choose from {', '.join(Thread.STATUSES)}.")
    pending, quiet = Q(standing=Thread.Standing.PENDING), Q(updated_at__lt=Thread.quiet_since())
    if status == "running":
        return pending & ~quiet
    return Q(standing=status) | (pending & quiet) if status == "paused" else Q(standing=status)


class Counts(NamedTuple):
    threads: int
    checkpoints: int
    unreadable: int
    deleted: int
    reviews: int


def source_counts(source: Source) -> Counts:
    totals = (
        all_threads()
        .filter(source=source)
        .aggregate(
            threads=Count("pk"),
            checkpoints=Sum("checkpoint_count", default=0),
            unreadable=Sum("unreadable_count", default=0),
            deleted=Count("deleted_at"),
        )
    )
    waiting = Review.objects.filter(thread__source=source, status__in=Review.WAITING)
    return Counts(**totals, reviews=waiting.count())
