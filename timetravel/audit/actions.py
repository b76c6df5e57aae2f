"""Putting on the trail that somebody has looked into a finding, so that the next one stands out."""

from collections import defaultdict
from collections.abc import Collection, Iterable

from django.db import transaction

from timetravel.accounts.permissions import Permission, require
from timetravel.archive.status import lock_threads
from timetravel.audit.seals.history import seal_entries, seal_records_in
from timetravel.audit.seals.verification import SealProblem, SealReport, check_threads
from timetravel.errors import Conflict, Invalid
from timetravel.models import AuditEntry, Source, Thread

from .events import Actor, Event
from .log import record

MAX_REASON = 2000


def check_reason(reason: str) -> str:
    if not (reason := reason.strip()):
        raise Invalid("Say what explains the change, such as an incident's number.", field="reason")
    if len(reason) > MAX_REASON:
        raise Invalid(f"A reason is limited to {MAX_REASON:,} characters.", field="reason")
    return reason


def find(ids: Collection[str]) -> list[SealProblem]:
    """An ID starts with its thread's key, so only those threads are checked."""
    starts = {text.partition("-")[0] for text in ids}
    keys = sorted(int(start) for start in starts if start.isdecimal() and len(start) < 19)
    return chosen(check_threads(keys, seal_records_in(seal_entries()), stores=True), ids)


def chosen(report: SealReport, ids: Collection[str]) -> list[SealProblem]:
    """Only what the person was shown: a row that changed again since has another ID."""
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
    """One entry for each thread, so that its erasure takes the details. Returns their numbers."""
    reason, by_thread = check_reason(reason), defaultdict(list)
    for found in findings:
        by_thread[found.thread_key].append(found)
    return [_record(actor, key, found, reason) for key, found in by_thread.items()]


@transaction.atomic
def _record(actor: Actor, key: int, findings: list[SealProblem], reason: str) -> int:
    thread = next(iter(lock_threads(Thread.objects.filter(pk=key))), None)
    sealing = AuditEntry.objects.filter(seq=findings[0].seq).values("source_key")
    source = thread.source if thread else Source.objects.filter(pk__in=sealing).first()
    require(actor, Permission.AUDIT, source)
    texts = [f"{found.id}: {found.text}" for found in findings]
    details = {"reason": reason, "findings": texts, "marks": [found.mark for found in findings]}
    return record(
        Event.ACKNOWLEDGED, actor=actor, source=source, thread=thread, details=details
    ).seq
