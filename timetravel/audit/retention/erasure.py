"""Erasing threads on request, and deciding on deletions in a store that wait for an admin."""

import json
import re
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import NamedTuple

from django.db import transaction
from django.db.models import Q, QuerySet

from timetravel import models
from timetravel.accounts.permissions import Permission, require, require_somewhere, visible
from timetravel.archive import erasure
from timetravel.archive.erasure import deletions, erase_rows, family_of, record_erasure
from timetravel.archive.search_index import MAX_KEY_CHARS
from timetravel.archive.status import lock_threads
from timetravel.audit.events import Actor, Event
from timetravel.audit.log import check_reason, record
from timetravel.errors import Conflict, SourceError
from timetravel.formats.english import counted
from timetravel.models import Deletion, Source, Tag, Thread
from timetravel.runs.store_jobs import Trimmer

from .compaction import Compacted, compact_soon
from .targets import Preview, Target, amounts, has_store_copy, token_of
from .trimming import trimmer_for

_REDACTED = "[erased]"
_STARTS = re.compile(r"(?<![^\W_])(?=\S)")
_ENDS = re.compile(r"(?<=\S)(?![^\W_])")


class RefusedErasure(NamedTuple):
    thread: Thread
    reason: str


@dataclass(slots=True)
class Erased:
    """What an erasure took or, in a dry run, would take."""

    dry_run: bool = False
    threads: list[int] = field(default_factory=list)  # their keys
    experiments: int = 0
    log_lines: int = 0
    audit_entries: int = 0
    # Of the erased threads, those that the application's own store still has.
    left_in_store: int = 0
    preview: str = ""  # the `Preview.token` that stands for this much
    refused: list[RefusedErasure] = field(default_factory=list)
    compacted: Compacted | None = None

    @property
    def summary(self) -> list[str]:
        """The outcome in sentences. They name nothing, so a session or a log may keep them."""
        counts = {"thread": len(self.threads), "experiment": self.experiments}
        said = [f"Erased {amounts(counts | {'log line': self.log_lines}, self.audit_entries)}."]
        if self.left_in_store:
            said.append(
                f"The application's own store still has {counted(self.left_in_store, 'thread')}. "
                "A conversation that it continues comes back here with its whole state."
            )
        return [*said, self.compacted.value] if self.compacted else said


def foreseen(target: Target, *, in_store: bool = False) -> Erased:
    """What `erase` would report now."""
    preview = Preview(target, in_store=in_store)
    going = [extent for extent in preview.extents if not extent.obstacle]
    left = [t for t in preview.erasable if not (in_store and has_store_copy(t))]
    return Erased(
        dry_run=True,
        threads=[thread.pk for thread in preview.erasable],
        experiments=sum(extent.experiments for extent in going),
        log_lines=len({key for extent in going for key in extent.lines}) + preview.other_lines,
        audit_entries=sum(extent.audit_entries for extent in going),
        left_in_store=sum(1 for thread in left if thread.still_at_source),
        preview=preview.token,
        refused=[RefusedErasure(e.thread, e.obstacle) for e in preview.extents if e.obstacle],
    )


def erase(*, actor: Actor, target: Target, reason: str = "", in_store: bool = False) -> Erased:
    """Erase a target's threads, each in its own transaction. One that cannot go keeps no other.

    With `in_store`, each is also deleted in its application's store, which ends the conversation.
    """
    require_somewhere(actor, Permission.ADMINISTER)
    for thread in target.threads:
        require(actor, Permission.ADMINISTER, thread.source)
    reason, erased = _redacted(check_reason(reason), target), Erased()
    savers: dict[int, Trimmer] = {}
    last_line = target.newest_line()
    with ExitStack() as stack:
        for thread in target.threads:
            try:
                if obstacle := target.obstacle_to(family_of(thread), in_store=in_store):
                    raise Conflict(obstacle)
                saver = None
                if in_store and has_store_copy(thread):
                    if thread.source_id not in savers:
                        savers[thread.source_id] = stack.enter_context(trimmer_for(thread.source))
                    saver, details = savers[thread.source_id], {"action": "delete"}
                    record(Event.STORE_TRIM_PLANNED, actor=actor, thread=thread, details=details)
                _erase_one(actor, thread, reason, saver, erased, last_line)
            except (Conflict, SourceError) as error:
                erased.refused.append(RefusedErasure(thread, str(error)))
    _erase_other_lines(actor, target, reason, erased)
    erased.preview = token_of(erased.threads, last_line)
    if erased.threads or erased.log_lines:
        erased.compacted = compact_soon()
    return erased


def _erase_one(
    actor: Actor, thread: Thread, reason: str, saver: Trimmer | None, erased: Erased, last_line: int
) -> None:
    strays = _stray_entries(thread)
    with transaction.atomic():
        if not lock_threads(Thread.objects.filter(pk=thread.pk)):
            return
        details = erase_rows(thread, models.Tombstone.Kind.ERASED, strays, last_line)
        models.RecentErasure.note(thread.thread_id)
        if saver:  # last, so that whatever refuses the erasure leaves the store alone too
            saver.remove(thread.thread_id, whole=True, confirm=lambda: None)
        record_erasure(actor, thread, reason, details | {"deleted_in_store": bool(saver)})
    erased.threads.append(thread.pk)
    erased.experiments += details["experiments"]
    erased.log_lines += details["log_lines"]
    erased.audit_entries += len(details["erased_entries"])
    if not saver and thread.still_at_source:
        erased.left_in_store += 1


def _stray_entries(thread: Thread) -> list[int]:
    """The entries that name the thread without its key, as an export's or a removed source's do."""
    naming = json.dumps({"thread_id": thread.thread_id}, separators=(",", ":"))[1:-1]
    entries = models.AuditEntry.objects.filter(payload__text__contains=naming[:200])
    entries = entries.filter(Q(thread_key=None) | ~Q(thread_key__in=Thread.objects.values("pk")))
    # SQLite limits a pattern's length, and matches it in any letter case.
    return [seq for seq, text in entries.values_list("seq", "payload__text") if naming in text]


@transaction.atomic
def _erase_other_lines(actor: Actor, target: Target, reason: str, erased: Erased) -> None:
    if not target.lines:
        return
    spared = {key for thread, _ in erased.refused for key in erasure.lines_about(thread)}
    left = models.LogLine.objects.filter(pk__in=target.lines - spared - erasure.held_lines(Q()))
    if count := erasure.erase_lines(list(left.values_list("pk", flat=True))):
        erased.log_lines += count
        details = {"reason": reason, "erased_log_lines": count}
        record(Event.RETENTION_APPLIED, actor=actor, details=details)


@dataclass(frozen=True, slots=True)
class WaitingDeletions:
    """The threads of one source that wait, by key, and why they do."""

    source: Source
    threads: list[int]
    reason: str


def _waiting(source: Source | None = None) -> QuerySet[Deletion]:
    found = deletions().filter(state__in=Deletion.WAITING).order_by("pk")
    return found.filter(thread__source=source) if source else found


def waiting_deletions(actor: Actor) -> list[WaitingDeletions]:
    sources = Source.objects.filter(pk__in=_waiting().values("thread__source"))
    found = []
    for source in visible(actor, sources, "pk", Permission.ADMINISTER):
        states = dict(_waiting(source).values_list("pk", "state"))
        reasons = sorted(str(Deletion.State(state).label) for state in set(states.values()))
        found.append(WaitingDeletions(source, list(states), " ".join(reasons)))
    return found


def waiting_target(actor: Actor, source: Source) -> Target:
    """The threads that wait, as a target. As with any deletion, their copies elsewhere stay."""
    require(actor, Permission.ADMINISTER, source)
    threads = Thread.objects.filter(pk__in=_waiting(source).values("pk")).order_by("pk")
    if not threads:
        raise Conflict(f"No deletion in {source} waits for an admin.")
    return Target(list(threads.select_related("source")), None, set())


@transaction.atomic
def keep_deleted(*, actor: Actor, source: Source) -> int:
    """Keep the threads that wait, and return their number. Each can still be erased by itself."""
    require(actor, Permission.ADMINISTER, source)
    waiting = Deletion.objects.filter(pk__in=_waiting(source).values("pk"))
    if not (count := waiting.update(state=Deletion.State.KEPT)):
        raise Conflict(f"No deletion in {source} waits for an admin.")
    record(Event.DELETIONS_DECLINED, actor=actor, source=source, details={"threads": count})
    return count


def _redacted(reason: str, target: Target) -> str:
    """The reason without the threads' IDs and business keys, since it stays in the trail."""
    tags = Tag.objects.filter(thread__in=target.threads, kind__in=erasure.KEY_KINDS)
    former = models.FormerKey.objects.filter(thread__in=target.threads)
    keys = {key for rows in (tags, former) for key in rows.values_list("name", "value", "digest")}
    names = {thread.thread_id for thread in target.threads} | {value for _, value, _ in keys}
    names |= {target.key.value} if target.key else set()
    names.update(target.erased_ids)
    names.update(_masked_in(reason, {digest: name for name, value, digest in keys if not value}))
    present = [name for name in names if name and name.casefold() in reason.casefold()]
    choices = "|".join(map(re.escape, sorted(present, key=len, reverse=True)))
    whole_words = rf"(?i)(?<![^\W_])(?:{choices})(?![^\W_])"
    return re.sub(whole_words, _REDACTED, reason) if present else reason


def _masked_in(reason: str, masked: dict[int, str]) -> Iterator[str]:
    """The words that are a masked key's value. Only its digest is kept, so each run is tried."""
    names = set(masked.values())
    ends = [end.start() for end in _ENDS.finditer(reason)]
    for start in (found.start() for found in _STARTS.finditer(reason) if names):
        for words in (reason[start:end] for end in ends if 0 < end - start <= MAX_KEY_CHARS):
            if any(Tag.key_digest(name, words) in masked for name in names):
                yield words
