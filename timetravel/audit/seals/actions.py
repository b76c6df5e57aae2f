"""Sealing archived rows, and acknowledging a change to sealed ones.

Sealing is done in batches, apart from ingest. It follows each thread's generation, which commits
with its rows. So unlike a cursor on row keys, it misses no transaction that commits late.
"""

import secrets
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from django.db import transaction
from django.db.models import F, QuerySet
from django.db.models.functions import Coalesce

from timetravel.accounts.permissions import Permission, require
from timetravel.archive.queries import thread_batches
from timetravel.archive.status import lock_threads
from timetravel.audit.events import SYSTEM, Actor, Event
from timetravel.audit.log import check_reason, record
from timetravel.errors import Conflict, Invalid
from timetravel.models import AuditEntry, Seal, Source, Thread, Watermark
from timetravel.models.kinds import experiment_kinds

from . import digests
from .digests import RowDigest
from .verification import SealProblem, SealReport, check_threads


@dataclass(slots=True)
class Sealed:
    checkpoints: int = 0
    writes: int = 0
    entries: int = 0


def behind(threads: QuerySet[Thread], mark: str) -> QuerySet[Thread]:
    """The threads that changed since one of their watermarks. Experiments are left out."""
    marked = threads.alias(mark=Coalesce(f"watermark__{mark}", 0))
    return marked.exclude(mark=F("generation")).exclude(source__kind__in=experiment_kinds())


def move_marks(threads: list[Thread], mark: str) -> None:
    """Move a watermark of locked threads to the generation that was read before their rows."""
    Watermark.objects.bulk_create(
        (Watermark(thread=thread, **{mark: thread.generation}) for thread in threads),
        update_conflicts=True,
        unique_fields=["thread"],
        update_fields=[mark],
    )


def seal(threads: QuerySet[Thread] | None = None) -> Sealed:
    """Seal every row that no seal covers yet. Several processes may do so at once."""
    total = Sealed()
    due = behind(Thread.objects.all() if threads is None else threads, "sealed")
    for _, keys in thread_batches(due):  # of one source each, whose auditors then see the entry
        while keys:
            keys = _seal_batch(keys, total)
    return total


def _seal_batch(keys: list[int], total: Sealed) -> list[int]:
    """Seal threads, reading with no lock. Returns those that another sealer got to first."""
    wanted = Thread.objects.filter(pk__in=keys)
    threads = list(behind(wanted, "sealed").only("thread_id", "generation", "source"))
    new, seen = digests.leaves_of(threads), set()
    seals = Seal.objects.filter(thread__in=threads)
    for pk, key, packed in seals.values_list("pk", "thread_id", "leaves"):
        new[key].difference_update(digests.unpack(packed))
        seen.add(pk)
    with transaction.atomic():
        sources = {thread.pk: thread.source for thread in lock_threads(wanted)}
        raced = {key for pk, key in seals.values_list("pk", "thread_id") if pk not in seen}
        threads = [thread for thread in threads if thread.pk in sources.keys() - raced]
        move_marks(threads, "sealed")
        if changed := {thread: new[thread.pk] for thread in threads if new[thread.pk]}:
            _record_seals(sources[threads[0].pk], changed, total)
    return sorted(raced)


def _record_seals(source: Source, changed: dict[Thread, set[RowDigest]], total: Sealed) -> None:
    seals = [
        Seal(thread=thread, salt=secrets.token_hex(16), leaves=digests.pack(leaves))
        for thread, leaves in changed.items()
    ]
    kinds = [leaf.kind for leaves in changed.values() for leaf in leaves]
    checkpoints = kinds.count(digests.CHECKPOINT)
    roots = {str(s.thread.pk): digests.root_of(s.thread.thread_id, s.salt, s.leaves) for s in seals}
    details = {"checkpoints": checkpoints, "writes": len(kinds) - checkpoints, "threads": roots}
    entry = record(Event.SEALED, actor=SYSTEM, source=source, details=details)
    for made in seals:
        made.seq = entry.seq
    Seal.objects.bulk_create(seals)
    total.checkpoints += checkpoints
    total.writes += len(kinds) - checkpoints
    total.entries += 1


def check_explanation(reason: str) -> str:
    if not (reason := check_reason(reason)):
        raise Invalid("Say what explains the change, such as an incident's number.", field="reason")
    return reason


def find_problems(ids: Collection[str]) -> list[SealProblem]:
    """The findings with these IDs. An ID starts with its thread's key, so few are checked."""
    starts = {text.partition("-")[0] for text in ids}
    keys = sorted(int(start) for start in starts if start.isdecimal() and len(start) < 19)
    records = digests.seal_records_in(digests.seal_entries())
    return chosen_problems(check_threads(keys, records, stores=True), ids)


def chosen_problems(report: SealReport, ids: Collection[str]) -> list[SealProblem]:
    """The report's findings with these IDs. A row that changed again has another ID."""
    if not ids:
        raise Invalid("Name at least one finding.", field="findings")
    known = {found.id: found for found in (*report.findings, *report.left_store)}
    if unknown := set(ids) - known.keys():
        raise Conflict(
            f"{min(unknown)[:40]!r} is not an open finding. It was acknowledged already, or the "
            "row has changed again: verify once more."
        )
    return [known[text] for text in dict.fromkeys(ids)]


def acknowledge(*, actor: Actor, findings: Iterable[SealProblem], reason: str) -> list[int]:
    """Record what explains the findings, and return the numbers of the entries.

    Each thread gets its own entry, so that its erasure takes the details.
    """
    reason, by_thread = check_explanation(reason), defaultdict(list)
    for found in findings:
        by_thread[found.thread_key].append(found)
    return [_record_acknowledgement(actor, key, found, reason) for key, found in by_thread.items()]


@transaction.atomic
def _record_acknowledgement(
    actor: Actor, key: int, findings: list[SealProblem], reason: str
) -> int:
    thread = next(iter(lock_threads(Thread.objects.filter(pk=key))), None)
    sealing = AuditEntry.objects.filter(seq=findings[0].seq).values("source_key")
    source = thread.source if thread else Source.objects.filter(pk__in=sealing).first()
    require(actor, Permission.AUDIT, source)
    texts = [f"{found.id}: {found.text}" for found in findings]
    details = {"reason": reason, "findings": texts, "marks": [found.mark for found in findings]}
    entry = record(Event.ACKNOWLEDGED, actor=actor, source=source, thread=thread, details=details)
    return entry.seq
