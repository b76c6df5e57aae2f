"""Everything about one thread that its report and its bundle tell."""

from collections.abc import Iterator
from functools import cached_property
from itertools import islice
from typing import Any

from django.db import transaction
from django.db.models import Max, Q

from timetravel.access.masking import masks_for
from timetravel.access.permissions import Permission, require
from timetravel.archive.settling import lock_thread
from timetravel.audit.actors import Actor
from timetravel.audit.chain import with_experiments
from timetravel.audit.lines import Line
from timetravel.audit.signing import public_key
from timetravel.errors import Invalid
from timetravel.evidence.accounts import seal_entries
from timetravel.evidence.checking import check_thread
from timetravel.evidence.exporting import extract_lines, record_export, signed_lines
from timetravel.evidence.noticing import notice_outside
from timetravel.evidence.sealing import seal
from timetravel.evidence.trail import Reader
from timetravel.formats.masks import unsealed
from timetravel.logs.linking import Link, lines_of, link_lines
from timetravel.models import AuditEntry, Source, Thread
from timetravel.reviews.receipts import receipts_of

LOG_TEXTS = ("logger", "message", "traceback")
LOG_PLACES = ("checkpoint_id", "ns", "node", "task_id")
_PAGE = 500


class Evidence:
    """Making one seals what is new, checks the seals, and records an export."""

    def __init__(self, *, actor: Actor, thread: Thread, reveal: str | None, what: str) -> None:
        require(actor, Permission.AUDIT, thread.source)
        if unmasked := reveal is not None:
            require(actor, Permission.UNMASK, thread.source)
        if thread.source.kind == Source.Kind.EXPERIMENTS:
            raise Invalid("An experiment is not sealed, so it has no evidence. Use its origin.")
        self.key = public_key()
        itself = Thread.objects.filter(pk=thread.pk)
        notice_outside(itself)
        seal(itself)
        with transaction.atomic():
            # With the lock, an erasure either comes first or takes this entry's details too.
            self.thread = lock_thread(thread.pk)
            record_export(actor, self.thread, {"what": what}, reveal)
        self.actor, self.masks = actor, None if unmasked else masks_for(thread.source)
        self.check = check_thread(self.thread)
        self.last_seal = seal_entries(thread).aggregate(last=Max("seq"))["last"] or 0

    def shown(self, value: Any) -> Any:
        return self.masks.value(value) if self.masks else unsealed(value)

    @cached_property
    def about(self) -> dict[str, Any]:
        # An acknowledgement explains a change to this installation. A recipient still hears of it.
        thread, findings = self.thread, [*self.check.findings, *self.check.acknowledged]
        return {
            "thread_id": self.shown(thread.thread_id),
            "thread_key": thread.pk,
            "source": thread.source.name,
            "status": thread.status,
            "masked": self.masks is not None,
            "made_by": self.actor.name,
            "seal_check": self.check.summary,
            "unchecked": self.shown(self.check.unchecked),
            "findings": [found.as_json() for found in findings],
        }

    @cached_property
    def trail(self) -> list[Line]:
        seals = seal_entries(self.thread).filter(seq__lte=self.last_seal).values("seq")
        keys = with_experiments([self.thread.pk])
        entries = AuditEntry.objects.filter(Q(thread_key__in=keys) | Q(seq__in=seals))
        lines = extract_lines(entries, {"thread": str(self.thread.pk)})
        return list(signed_lines(lines, Reader(unmasked=self.masks is None)))

    @cached_property
    def receipts(self) -> list[Any]:
        return [receipt.as_json(mask=bool(self.masks)) for receipt in receipts_of(self.thread)]

    def links(self) -> Iterator[Link]:
        lines = lines_of(self.thread).iterator(chunk_size=_PAGE)
        while page := list(islice(lines, _PAGE)):
            yield from link_lines(self.thread, page)

    def log_lines(self) -> Iterator[Line]:
        for line in (link.line for link in self.links()):
            record = {"time": line.time.isoformat(), "level": line.level}
            record |= {name: self.shown(getattr(line, name)) for name in (*LOG_TEXTS, "fields")}
            yield record | {name: getattr(line, name) for name in LOG_PLACES}
