"""Removing threads from the archive for good."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from django.db import transaction
from django.db.models import Q, QuerySet

from timetravel.audit.actors import SYSTEM, Actor
from timetravel.audit.chain import EXPERIMENT_THREADS, record, with_experiments
from timetravel.audit.erasing import erase_details
from timetravel.audit.events import Event
from timetravel.errors import Conflict
from timetravel.formats.rows import Key
from timetravel.models import AuditEntry, Experiment, Run, Source, Thread
from timetravel.models.retention import Deletion, Hold, Tombstone
from timetravel.models.suites import Case, SuiteRun

from . import tombstones, traces
from .deletions import deletions, sort_deletions
from .indexing import forget
from .recipes import items_of
from .settling import lock_thread, lock_threads


def require_settled(thread: Thread) -> None:
    if thread.runs.filter(live=True, status__in=Run.UNSETTLED).exists():
        raise Conflict(f"Thread {thread.thread_id!r} has a run that is not finished or settled.")


def holds_on(thread: Thread) -> QuerySet[Hold]:
    """Its own, and those of the threads from which it is an experiment."""
    keys = [thread.pk]
    while origin := Experiment.objects.filter(thread=keys[-1]).values_list("origin").first():
        keys += origin
    return Hold.objects.filter(thread__in=keys)


def require_removable(thread: Thread) -> None:
    require_settled(thread)
    if holds_on(thread).exists():
        raise Conflict(f"Thread {thread.thread_id!r} is under a legal hold.")


def require_no_hold(source: Source) -> None:
    if Hold.objects.filter(Q(thread__source=source) | Q(thread__source__origin=source)).exists():
        raise Conflict(f"{source} has a thread under a legal hold. Lift the hold first.")


def family_of(thread: Thread, *, lock: bool = False) -> list[Thread]:
    """The thread, its experiments, and theirs."""
    family, level = [], [thread]
    while level:
        family += level
        children = Thread.objects.filter(experiment__origin__in=level)
        level = lock_threads(children) if lock else list(children.select_related("source"))
    return family


def require_erasable(family: Sequence[Thread]) -> None:
    require_removable(thread := family[0])
    if Hold.objects.filter(thread__in=family[1:]).exists():
        raise Conflict(f"An experiment of thread {thread.thread_id!r} is under a legal hold.")


def delete_rows(thread: Thread) -> None:
    """Hold the thread's lock. Its reviews, runs and experiments go too; logs and audit stay."""
    family = family_of(thread, lock=True)
    require_erasable(family)
    _delete(family)


def _delete(family: list[Thread]) -> None:
    # The usual lock lets others add rows that refer to the thread, which the cascade would miss.
    list(Thread.objects.select_for_update().filter(pk__in=[t.pk for t in family]).values("pk"))
    traces.forget_drafts(family)
    had_cases = Case.objects.filter(thread__in=family).exists()
    for member in reversed(family):
        forget(member)
        items_of(member).delete()
        Thread.objects.filter(pk=member.pk).delete()
    if had_cases:
        SuiteRun.cancel_emptied()


def erase_rows(
    thread: Thread,
    tombstone: Tombstone.Kind | None,
    entries: Sequence[int] = (),
    last_line: int | None = None,
) -> dict[str, Any]:
    """Hold the thread's lock, and pass the result to `record_erasure` in the same transaction.

    `entries` are further audit entries whose values are to go. `last_line` is as for
    `traces.lines_to_erase`.
    """
    family = family_of(thread, lock=True)
    require_erasable(family)
    keys = with_experiments(member.pk for member in family)
    lines = sum(traces.erase_lines(traces.lines_to_erase(m, keys, last_line)) for m in family)
    if tombstone:
        tombstones.bury(tombstones.digests_of(thread, _places(thread)), tombstone)
    _delete(family)
    about = Q(thread_key__in=keys) | Q(pk__in=entries)
    return {
        "experiments": len(family) - 1,
        EXPERIMENT_THREADS: sorted(keys - {thread.pk}),
        "log_lines": lines,
        "erased_entries": erase_details(AuditEntry.objects.filter(about)),
    }


def _places(thread: Thread) -> Iterator[Key]:
    for rows in (thread.checkpoint_set, thread.write_set):
        yield from map(Key._make, rows.values_list(*Key._fields).distinct())


def record_erasure(actor: Actor, thread: Thread, reason: str, erased: dict[str, Any]) -> None:
    details = {"reason": reason, **erased}
    record(Event.THREAD_ERASED, actor=actor, thread=thread, name_thread=False, details=details)


@transaction.atomic
def erase_thread(
    *, actor: Actor, thread: Thread, reason: str, tombstone: Tombstone.Kind = Tombstone.Kind.ERASED
) -> None:
    """With its experiments, its log lines and the values in its audit entries."""
    record_erasure(actor, thread, reason, erase_rows(lock_thread(thread.pk), tombstone))


def follow_deletions(source: Source, actor: Actor = SYSTEM, *, replaced: bool = False) -> None:
    """Erase what the application deleted, unless it must wait for an admin.

    Call it once all that left the store is marked. `replaced` is as for `sort_deletions`, and is
    remembered also where deletions are not followed, since they may be later.
    """
    if source.follow_deletions or replaced:
        sort_deletions(source, replaced=replaced)
        erase_due_deletions(source, actor)


def erase_due_deletions(source: Source, actor: Actor = SYSTEM) -> None:
    """What a hold or a run keeps stays due."""
    due = deletions().filter(thread__source=source, thread__holds=None, state=Deletion.State.DUE)
    for key in list(due.order_by("pk").values_list("pk", flat=True)):
        with suppress(Conflict, Thread.DoesNotExist), transaction.atomic():
            thread = lock_thread(key)
            if due.filter(pk=key).exists():
                reason, kind = "deleted at the source", Tombstone.Kind.DELETED
                erase_thread(actor=actor, thread=thread, reason=reason, tombstone=kind)
