"""Removing threads from the archive for good, with their log lines.

Threads that left their store are erased here too, if the source follows deletions. Where a restored
backup may be the cause, they wait for an admin: the archive then has their only copy.
"""

import datetime as dt
import logging
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any

from django.db import transaction
from django.db.models import Exists, F, Max, Min, OuterRef, Q, QuerySet
from django.utils import timezone

from timetravel.audit.events import SYSTEM, Actor, Event
from timetravel.audit.log import EXPERIMENT_THREADS, erase_details, record, with_experiments
from timetravel.errors import Conflict
from timetravel.formats.english import counted
from timetravel.formats.rows import Key
from timetravel.models import (
    AuditEntry,
    Case,
    Checkpoint,
    Deletion,
    Experiment,
    Hold,
    LogKey,
    LogLine,
    Passage,
    Run,
    Source,
    Submission,
    SuiteRun,
    Tag,
    Thread,
    Tombstone,
    Trim,
)
from timetravel.models.kinds import experiment_kinds

from . import fulltext, tombstones
from .recipes import items_of
from .search_index import MASKED_KEY, forget
from .status import lock_thread, lock_threads

log = logging.getLogger(__name__)

KEY_KINDS = (Tag.Kind.KEY, MASKED_KEY)
# How long before a thread's first checkpoint, or after its last, a business key still links.
MARGIN = dt.timedelta(minutes=5)
# A key that more threads than this have describes the deployment, not one piece of business.
MAX_THREADS_PER_KEY = 20
_PAGE = 500
# This many deletions within a minute are a mass, if they are also this share of the source.
MASS, MASS_SHARE = 10, 0.05
# This many are a mass in a source of any size.
LARGE_MASS = 100
# A mass is sudden if it is this many times the last hour's rate.
SUDDEN = 5
_MINUTE, _HOUR = dt.timedelta(minutes=1), dt.timedelta(hours=1)


def holds_on(thread: Thread) -> QuerySet[Hold]:
    """The thread's legal holds, and those of the threads from which it is an experiment."""
    keys = [thread.pk]
    while origin := Experiment.objects.filter(thread=keys[-1]).values_list("origin").first():
        keys += origin
    return Hold.objects.filter(thread__in=keys)


def require_removable(thread: Thread) -> None:
    if thread.runs.filter(live=True, status__in=Run.UNSETTLED).exists():
        raise Conflict(f"Thread {thread.thread_id!r} has a run that is not finished or settled.")
    if holds_on(thread).exists():
        raise Conflict(f"Thread {thread.thread_id!r} is under a legal hold.")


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
    """Delete a locked thread, with its reviews, runs and experiments. Logs and audit stay."""
    family = family_of(thread, lock=True)
    require_erasable(family)
    _delete(family)


def _delete(family: list[Thread]) -> None:
    # The usual lock lets others add rows that refer to the thread, which the cascade would miss.
    list(Thread.objects.select_for_update().filter(pk__in=[t.pk for t in family]).values("pk"))
    had_cases = Case.objects.filter(thread__in=family).exists()
    for member in reversed(family):
        forget(member)
        items_of(member).delete()
        Thread.objects.filter(pk=member.pk).delete()
    # A page that is kept as a form's reply may show the thread, and cannot be searched for it.
    Submission.objects.filter(has_page=True).update(reply="", has_page=False)
    if had_cases:
        SuiteRun.cancel_emptied()


def erase_rows(
    thread: Thread,
    tombstone: Tombstone.Kind | None,
    entries: Sequence[int] = (),
    last_line: int | None = None,
) -> dict[str, Any]:
    """Erase a locked thread's rows. Pass the result to `record_erasure` in the same transaction.

    `entries` are further audit entries whose values are to go. `last_line` is as for
    `lines_to_erase`.
    """
    family = family_of(thread, lock=True)
    require_erasable(family)
    keys = with_experiments(member.pk for member in family)
    lines = sum(erase_lines(lines_to_erase(m, keys, last_line)) for m in family)
    if tombstone:
        places: list[Key] = []
        for rows in (thread.checkpoint_set, thread.write_set):
            places += map(Key._make, rows.values_list(*Key._fields).distinct())
        tombstones.bury(tombstones.digests_of(thread, places), tombstone)
    _delete(family)
    about = Q(thread_key__in=keys) | Q(pk__in=entries)
    return {
        "experiments": len(family) - 1,
        EXPERIMENT_THREADS: sorted(keys - {thread.pk}),
        "log_lines": lines,
        "erased_entries": erase_details(AuditEntry.objects.filter(about)),
    }


def record_erasure(actor: Actor, thread: Thread, reason: str, erased: dict[str, Any]) -> None:
    details = {"reason": reason, **erased}
    record(Event.THREAD_ERASED, actor=actor, thread=thread, name_thread=False, details=details)


@transaction.atomic
def erase_thread(
    *, actor: Actor, thread: Thread, reason: str, tombstone: Tombstone.Kind = Tombstone.Kind.ERASED
) -> None:
    """Erase a thread, with its experiments, its log lines and the values in its audit entries."""
    record_erasure(actor, thread, reason, erase_rows(lock_thread(thread.pk), tombstone))


def lines_about(thread: Thread) -> set[int]:
    """The keys of the lines that its pages may show, and of all that only it can own."""
    found = _named(thread), _placed(thread), _keyed(thread)
    return {key for lines in found for key in lines.values_list("pk", flat=True)}


def lines_to_erase(
    thread: Thread, going: Collection[int], last_line: int | None = None
) -> set[int]:
    """The thread's log lines, but for those shared with a thread that stays or is under a hold.

    `going` are the keys of the threads that are erased with it. A line after `last_line` goes only
    if it names the thread or one of its checkpoints.
    """
    lines = set(_named(thread).values_list("pk", flat=True))
    # An experiment, or a copy under another ID, shares its earlier checkpoints with its origin.
    shared = Checkpoint.objects.filter(checkpoint_id=OuterRef("checkpoint_id"))
    shared = shared.exclude(thread__in=going).exclude(thread__digest=thread.digest)
    lines.update(_placed(thread).filter(~Exists(shared)).values_list("pk", flat=True))
    if not thread.source.capabilities.for_experiments:  # its keys are its origin's
        keyed = _own_keyed(thread, going)
        lines.update(key for key in keyed if last_line is None or key <= last_line)
    if not lines:
        return lines
    keys = thread.tags.filter(kind__in=KEY_KINDS).values("digest")
    return lines - held_lines(Q(digest=thread.digest) | Q(tags__digest__in=keys))


def _of_source(thread: Thread) -> QuerySet[LogLine]:
    return LogLine.objects.filter(source_name__in=["", thread.source.name])


def _named(thread: Thread) -> QuerySet[LogLine]:
    others = Thread.objects.filter(digest=thread.digest).exclude(pk=thread.pk)
    if not others.exists():
        # A line that names another source is that source's, even if its thread has not arrived.
        strangers = Source.objects.exclude(pk=thread.source_id).values_list("name", flat=True)
        named = LogLine.objects.filter(thread_digest=thread.digest)
        return named.exclude(source_name__in=list(strangers))
    ours = thread.checkpoint_set.values("checkpoint_id")
    theirs = Checkpoint.objects.filter(thread__in=others).values("checkpoint_id")
    named = _of_source(thread).filter(thread_digest=thread.digest)
    return named.filter(Q(checkpoint_id__in=ours) | ~Q(checkpoint_id__in=theirs))


def _placed(thread: Thread) -> QuerySet[LogLine]:
    ids = thread.checkpoint_set.values("checkpoint_id")
    return _of_source(thread).filter(thread_id="", checkpoint_id__in=ids)


def _keyed(thread: Thread) -> QuerySet[LogLine]:
    keys = _keys_of(thread)
    telling = [k for k in keys if not Tag.objects.filter(digest=k)[MAX_THREADS_PER_KEY:].exists()]
    return _of_source(thread).filter(
        ~Exists(Checkpoint.objects.filter(checkpoint_id=OuterRef("checkpoint_id"))),
        pk__in=LogKey.objects.filter(digest__in=telling).values("line"),
        time__range=(thread.started_at - MARGIN, thread.updated_at + MARGIN),
    )


def _keys_of(thread: Thread) -> dict[int, str]:
    """The name of each of its business keys, by the key's digest."""
    tags = thread.tags.filter(kind__in=KEY_KINDS).values_list("digest", "name")
    return dict([*tags, *thread.former_keys.values_list("digest", "name")])


def _own_keyed(thread: Thread, going: Collection[int]) -> set[int]:
    """The lines that a business key links to it, and to no thread that stays."""
    if not (lines := _fitting(thread)):
        return lines
    digests = LogKey.objects.filter(line__in=_keyed(thread)).values("digest")
    tags = Tag.objects.filter(digest__in=digests, kind__in=KEY_KINDS)
    tags = tags.filter(~Exists(Tag.objects.filter(digest=OuterRef("digest"))[MAX_THREADS_PER_KEY:]))
    neighbours = Thread.objects.filter(
        pk__in=tags.values("thread"),
        started_at__lte=thread.updated_at + 2 * MARGIN,
        updated_at__gte=thread.started_at - 2 * MARGIN,
    )
    neighbours = neighbours.exclude(pk__in=going).exclude(source__kind__in=experiment_kinds())
    for neighbour in neighbours.exclude(digest=thread.digest).select_related("source"):
        lines -= _fitting(neighbour)
    return lines


def _fitting(thread: Thread) -> set[int]:
    """Of the lines that share a key with it, those that name no other thread, person or order."""
    keys = _keys_of(thread)
    lines = _keyed(thread).filter(thread_id="").only("fields").prefetch_related("keys")
    return {line.pk for line in lines.iterator(_PAGE) if not _contradicts(line, keys)}


def _contradicts(line: LogLine, keys: dict[int, str]) -> bool:
    """Whether the line has one of these keys' names, and only with other values."""
    own = {key.digest for key in line.keys.all()}
    for name in set(keys.values()):
        named = own & {Tag.key_digest(name, value) for value in line.fields.values()}
        if named and named.isdisjoint(keys):
            return True
    return False


def held_lines(which: Q) -> set[int]:
    held = Thread.objects.filter(which, pk__in=Hold.objects.values("thread")).distinct()
    return {key for thread in held.select_related("source") for key in lines_about(thread)}


def erase_lines(keys: Collection[int]) -> int:
    """Erase log lines, so that importing their file again does not bring them back."""
    ordered = sorted(keys)
    for start in range(0, len(ordered), _PAGE):
        lines: QuerySet[LogLine] = LogLine.objects.filter(pk__in=ordered[start : start + _PAGE])
        tombstones.bury(lines.values_list("digest", flat=True), Tombstone.Kind.ERASED)
        fulltext.remove(Passage.objects.filter(line__in=lines))
        lines.delete()
    return len(ordered)


def follow_deletions(source: Source, actor: Actor = SYSTEM, *, replaced: bool = False) -> None:
    """Erase what the application deleted, unless it must wait for an admin.

    Call it once all that left the store is marked. `replaced` is as for `sort_deletions`, and is
    remembered also where deletions are not followed, since they may be later.
    """
    if source.follow_deletions or replaced:
        sort_deletions(source, replaced=replaced)
        erase_due_deletions(source, actor)


def erase_due_deletions(source: Source, actor: Actor = SYSTEM) -> None:
    """Erase the threads whose deletion is due. What a hold or a run keeps stays due."""
    due = deletions().filter(thread__source=source, thread__holds=None, state=Deletion.State.DUE)
    for key in list(due.order_by("pk").values_list("pk", flat=True)):
        with suppress(Conflict, Thread.DoesNotExist), transaction.atomic():
            thread = lock_thread(key)
            if due.filter(pk=key).exists():
                reason, kind = "deleted at the source", Tombstone.Kind.DELETED
                erase_thread(actor=actor, thread=thread, reason=reason, tombstone=kind)


def deletions() -> QuerySet[Deletion]:
    """The deletions of threads that have not come back, in the sources that follow deletions."""
    following = Deletion.objects.filter(thread__source__follow_deletions=True)
    return following.filter(deleted_at=F("thread__deleted_at"))


def sort_deletions(source: Source, *, replaced: bool, until: dt.datetime | None = None) -> None:
    """Decide about each thread that was found deleted since the last time, or up to `until`.

    `replaced` says that another file or other tables have taken the store's place.
    """
    trimmed = Q(trim__action=Trim.Action.DELETE, trim__head_id=F("head_id"))
    trimmed &= ~Q(trim__state=Trim.State.FAILED)
    deleted = source.threads.filter(deleted_at__lte=until or timezone.now())
    decided = deleted.filter(trimmed | Q(deletion__deleted_at=F("deleted_at")))
    new = deleted.exclude(pk__in=decided.values("pk"))
    if not (times := dict(new.values_list("pk", "deleted_at"))):
        return
    state = Deletion.State.DUE
    if replaced or _are_the_newest(source, new):
        state = Deletion.State.RESTORED
    elif _is_sudden_mass(source, len(times)):
        state = Deletion.State.MASS
    Deletion.objects.bulk_create(
        [Deletion(thread_id=key, deleted_at=at, state=state) for key, at in times.items() if at],
        update_conflicts=True,
        unique_fields=["thread"],
        update_fields=["deleted_at", "state"],
        batch_size=1000,
    )
    if state in Deletion.WAITING:
        log.warning(
            "%s left the store of %s. %s Nothing is erased until an admin decides, on Retention.",
            counted(len(times), "thread"),
            source,
            state.label,
        )


def _are_the_newest(source: Source, lost: QuerySet[Thread]) -> bool:
    """Whether the store lost every thread since some moment, as when a backup is copied over it."""
    if not source.capabilities.synced or lost.count() < 2:
        return False
    started = lost.aggregate(first=Min("started_at"), last=Max("started_at"))
    synced_at = Source.objects.values_list("synced_at", flat=True).get(pk=source.pk)
    known_until = max(started["last"], synced_at or started["last"])
    others = source.threads.filter(deleted_at=None, started_at__lte=known_until)
    return others.exists() and not others.filter(started_at__gte=started["first"]).exists()


def _is_sudden_mass(source: Source, count: int) -> bool:
    now = timezone.now()
    erasures = AuditEntry.objects.filter(
        event=Event.THREAD_ERASED, source_key=source.pk, at__gt=now - _HOUR
    )
    erased_now = erasures.filter(at__gt=now - _MINUTE).count()
    waiting = deletions().filter(thread__source=source, state__in=Deletion.WAITING)
    count += erased_now + waiting.filter(deleted_at__gt=now - _MINUTE).count()
    if count < MASS or count < SUDDEN * (erasures.count() - erased_now) * (_MINUTE / _HOUR):
        return False
    return count >= LARGE_MASS or count >= MASS_SHARE * (source.threads.count() + erased_now)
