"""Erasing threads because a person asks for it."""

import json
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from django.db import transaction
from django.db.models import Q

from timetravel.access.permissions import Permission, require, require_somewhere
from timetravel.archive import traces
from timetravel.archive.erasing import erase_rows, family_of, record_erasure
from timetravel.archive.settling import lock_threads
from timetravel.audit.actors import Actor
from timetravel.audit.chain import record
from timetravel.audit.events import Event
from timetravel.errors import Conflict, SourceError
from timetravel.formats.wording import counted
from timetravel.models import AuditEntry, LogLine, Thread
from timetravel.models.retention import RecentErasure, Tombstone

from .compacting import Compacted, compact_soon
from .holds import check_reason
from .redacting import REDACTED as REDACTED
from .redacting import redacted
from .targets import Preview, Target, amounts, has_store_copy, token_of
from .trimming import trimmer_for

if TYPE_CHECKING:
    from timetravel.graphs.trimming import Trimmer


@dataclass(slots=True)
class Erased:
    threads: list[int] = field(default_factory=list)  # their keys
    experiments: int = 0
    log_lines: int = 0
    audit_entries: int = 0
    # Of the erased threads, those that the application's own store still has.
    left_in_store: int = 0
    preview: str = ""  # the `Preview.token` that stands for this much
    refused: list[tuple[Thread, str]] = field(default_factory=list)
    compacted: Compacted | None = None

    @property
    def summary(self) -> list[str]:
        """It names nothing, so it may be kept in a session or a log."""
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
        threads=[thread.pk for thread in preview.erasable],
        experiments=sum(extent.experiments for extent in going),
        log_lines=len({key for extent in going for key in extent.lines}) + preview.other_lines,
        audit_entries=sum(extent.audit_entries for extent in going),
        left_in_store=sum(thread.still_at_source for thread in left),
        preview=preview.token,
        refused=[(extent.thread, extent.obstacle) for extent in preview.extents if extent.obstacle],
    )


def erase(*, actor: Actor, target: Target, reason: str = "", in_store: bool = False) -> Erased:
    """Each thread goes in a transaction of its own. One that cannot does not keep the others.

    With `in_store`, each is first deleted in its application's store, which ends the conversation.
    """
    require_somewhere(actor, Permission.ADMINISTER)
    for thread in target.threads:
        require(actor, Permission.ADMINISTER, thread.source)
    reason, erased = redacted(check_reason(reason), target), Erased()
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
                erased.refused.append((thread, str(error)))
    _erase_other_lines(actor, target, reason, erased)
    erased.preview = token_of(erased.threads, last_line)
    if erased.threads or erased.log_lines:
        erased.compacted = compact_soon()
    return erased


def _erase_one(
    actor: Actor,
    thread: Thread,
    reason: str,
    saver: "Trimmer | None",
    erased: Erased,
    last_line: int,
) -> None:
    strays = _stray_entries(thread)
    with transaction.atomic():
        if not lock_threads(Thread.objects.filter(pk=thread.pk)):
            return
        details = erase_rows(thread, Tombstone.Kind.ERASED, strays, last_line)
        RecentErasure.note(thread.thread_id)
        if saver:  # last, so that whatever refuses the erasure leaves the store alone too
            saver.remove(thread.thread_id, whole=True, confirm=lambda: None)
        record_erasure(actor, thread, reason, details | {"deleted_in_store": bool(saver)})
    erased.threads.append(thread.pk)
    erased.experiments += details["experiments"]
    erased.log_lines += details["log_lines"]
    erased.audit_entries += len(details["erased_entries"])
    erased.left_in_store += not saver and thread.still_at_source


def _stray_entries(thread: Thread) -> list[int]:
    """Entries that name it without its key: an export's, or from before its source was removed."""
    naming = json.dumps({"thread_id": thread.thread_id}, separators=(",", ":"))[1:-1]
    entries = AuditEntry.objects.filter(payload__text__contains=naming[:200])
    entries = entries.filter(Q(thread_key=None) | ~Q(thread_key__in=Thread.objects.values("pk")))
    # SQLite limits a pattern's length, and matches it in any letter case.
    return [seq for seq, text in entries.values_list("seq", "payload__text") if naming in text]


@transaction.atomic
def _erase_other_lines(actor: Actor, target: Target, reason: str, erased: Erased) -> None:
    if not target.lines:
        return
    spared = {key for thread, _ in erased.refused for key in traces.lines_about(thread)}
    left = LogLine.objects.filter(pk__in=target.lines - spared - traces.held_lines(Q()))
    if count := traces.erase_lines(list(left.values_list("pk", flat=True))):
        erased.log_lines += count
        details = {"reason": reason, "erased_log_lines": count}
        record(Event.RETENTION_APPLIED, actor=actor, details=details)
