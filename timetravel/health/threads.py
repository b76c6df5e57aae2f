"""Counting the threads that changed, so that no page or scrape has to read them."""

import datetime as dt
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress

from django.db import IntegrityError
from django.db.models import BigIntegerField, F, Func, Max, OuterRef, Q, QuerySet, Subquery, Sum
from django.db.models.functions import Cast, Coalesce, Length
from django.utils import timezone

from timetravel.archive.buckets import Entries
from timetravel.archive.catalog import Catalog
from timetravel.archive.history import ArchivedHistory
from timetravel.formats import channels
from timetravel.models import Checkpoint, Graph, Item, Revision, Source, Thread, Write
from timetravel.models.health import ThreadCount

from .names import NODE_ERROR
from .steps import COLUMNS, count_steps, node_label
from .turns import Turn

RECENT = dt.timedelta(minutes=10)
SWEEP = 20_000
_BATCH_THREADS, _BATCH_CHECKPOINTS = 200, 5000
_GRAPHS_DUE = time.monotonic() + 120


def count_threads(turn: Turn, sources: Sequence[Source]) -> None:
    """Those written lately, then the next stretch of all: late arrivals and thinning show there."""
    catalog = Catalog()
    unknown = any(g.state == Graph.State.LOADING and not g.info for g in catalog.graphs)
    if unknown and time.monotonic() < _GRAPHS_DUE:  # a wait at a breakpoint would pass for work
        turn.behind = True
        return
    quiet = {source.pk: source for source in sources if not source.progress}
    threads = Thread.objects.filter(source__in=quiet).exclude(derived_version=0)
    stale = threads.alias(seen=Coalesce("counted__generation", 0)).exclude(seen=F("generation"))
    start = turn.cursors.get("thread", 0)
    stretch = Q(pk__gt=start, pk__lte=start + SWEEP)
    for which in (Q(updated_at__gte=timezone.now() - RECENT), stretch):
        keys = list(stale.filter(which).values_list("source", "pk", "checkpoint_count"))
        for number, (source, batch) in enumerate(_batches(keys)):
            if number and turn.spent:
                turn.behind = True
                break
            with suppress(IntegrityError):  # one was erased meanwhile; the rest are still stale
                _count(turn, quiet[source], threads.filter(pk__in=batch), catalog)
        else:
            if which is stretch:
                last = Thread.objects.aggregate(last=Max("pk"))["last"] or 0
                with turn.committing(thread=start + SWEEP if start + SWEEP < last else 0):
                    pass


def _batches(keys: list[tuple[int, int, int]]) -> list[tuple[int, list[int]]]:
    batches: list[tuple[int, list[int]]] = []
    load = 0
    for source, key, checkpoints in sorted(keys):
        load += checkpoints
        same = batches and batches[-1][0] == source and len(batches[-1][1]) < _BATCH_THREADS
        if not same or load > _BATCH_CHECKPOINTS:
            batches.append((source, []))
            load = checkpoints
        batches[-1][1].append(key)
    return batches


def _count(turn: Turn, source: Source, wanted: QuerySet[Thread], catalog: Catalog) -> None:
    """A thread's rows get their keys under its lock, so a cursor for each thread misses none."""
    base = Cast(OuterRef("pk"), BigIntegerField()) * Item.key_of(1, 0)
    items = Item.objects.filter(pk__gte=base, pk__lt=base + Item.key_of(1, 0))
    total = items.values(size=Func(Length("data"), function="SUM"))
    threads = list(wanted.annotate(item_bytes=Coalesce(Subquery(total), 0)))
    keys = [thread.pk for thread in threads]
    before = ThreadCount.objects.in_bulk(keys)
    sizes = {thread.pk: thread.item_bytes for thread in threads}
    for model in (Checkpoint, Write, Revision):
        rows = model.objects.filter(thread__in=keys).values_list("thread")
        for key, size in rows.annotate(size=Sum(Length("stored"))):
            sizes[key] += size
    steps, errors = defaultdict(list), defaultdict(list)
    for step in Checkpoint.objects.filter(thread__in=keys).only(*COLUMNS).order_by("pk"):
        steps[step.thread_id].append(step)
    for write in Write.objects.filter(thread__in=keys, channel=channels.ERROR).defer("stored"):
        errors[write.thread_id].append(write)

    entries, counts = Entries(source.pk), []
    for thread in threads:
        thread.source, key = source, thread.pk
        count = before.get(key) or ThreadCount(
            pk=key, source=source, last_checkpoint=0, last_write=0
        )
        count_steps(entries, thread, steps[key], count.last_checkpoint, catalog)
        if new := [write for write in errors[key] if write.pk > count.last_write]:
            _count_errors(entries, thread, new, steps[key])
        count.last_checkpoint = max([count.last_checkpoint, *(step.pk for step in steps[key])])
        count.last_write = max([count.last_write, *(write.pk for write in new)])
        count.size, count.generation = sizes[key], thread.generation
        counts.append(count)
    with turn.committing():
        entries.save()
        ThreadCount.objects.bulk_create(
            counts,
            update_conflicts=True,
            unique_fields=["thread"],
            update_fields=["size", "generation", "last_checkpoint", "last_write"],
        )


def _count_errors(
    entries: Entries, thread: Thread, writes: list[Write], steps: list[Checkpoint]
) -> None:
    """A write has no time, so it takes its step's. One that replaced another is a later try."""
    history, times = ArchivedHistory(thread), {step.key: step.time for step in steps}
    for write in writes:
        began = None if write.revision else times.get(write.key)
        task = next((t for t in history.tasks(write.key) if t.id == write.task_id), None)
        if task and (task.error or "").startswith("CancelledError("):  # its sibling failed
            continue
        label = node_label(write.ns, (task and task.name) or "(unknown)")
        entries.at((began or timezone.now()).timestamp(), NODE_ERROR, label).count += 1
