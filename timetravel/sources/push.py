"""Sources that send their rows here, because there is no store to attach."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from django.db import transaction
from django.utils import timezone

from timetravel.accounts.tokens import require_push
from timetravel.archive.changes import Offer, slot_of
from timetravel.archive.erasure import follow_deletions
from timetravel.archive.history import ArchivedHistory
from timetravel.archive.rollups import save_readings
from timetravel.archive.writer import write_offers, write_rows
from timetravel.audit.events import Actor
from timetravel.errors import Conflict
from timetravel.formats.cipher import is_encrypted
from timetravel.formats.measures import Readings
from timetravel.formats.rows import CheckpointRow, Encoded, WriteRow
from timetravel.formats.wire import COMPARE, KEEP
from timetravel.models import Source, Thread
from timetravel.models.kinds import Kind

from .actions import check_name, create_source, name_taken


@dataclass(frozen=True, slots=True)
class Received:
    """What a push added. `held` has, by position, ciphertext that the sender must compare."""

    checkpoints: int = 0
    writes: int = 0
    held: dict[int, Encoded] = field(default_factory=dict)


def source_named(*, actor: Actor, name: str, kind: Kind) -> Source:
    """The source of that name, made on first use. The caller has checked permission."""
    named = Source.objects.filter(name=check_name(name))
    if (source := named.first()) is None:
        with suppress(Conflict):  # another process was first
            create_source(actor=actor, name=check_name(name), kind=kind)
        source = named.get()
    if source.kind != kind:
        raise name_taken(source)
    return source


def receive(
    *,
    actor: Actor,
    source: str,
    checkpoints: Sequence[CheckpointRow],
    writes: Sequence[tuple[WriteRow, str]],
    whole: Collection[str],
    deleted: Collection[str],
    report: Mapping[str, float] | None,
) -> Received:
    """Archive all of one request or, where there is ciphertext to compare first, none of it."""
    require_push(actor, source)
    target = source_named(actor=actor, name=source, kind=Source.Kind.PUSH)
    if target.paused:
        raise Conflict(f"The source {target} is paused, so it takes no checkpoints.")
    if held := _to_compare(target, writes):
        return Received(held=held)
    offers: list[Offer] = [(row, False) for row in checkpoints]
    offers += [(row, if_held != KEEP) for row, if_held in writes]
    with transaction.atomic():
        written = write_offers(target, offers, whole=whole)
        news = {} if report is None else {"report": dict(report)}
        Source.objects.filter(pk=target.pk).update(synced_at=timezone.now(), **news)
        if deleted:
            write_rows(target, [], whole=deleted, present=dict.fromkeys(deleted, ()))
            follow_deletions(target, actor)
    return Received(written.checkpoints, written.writes)


def receive_readings(*, actor: Actor, source: str, readings: Readings) -> None:
    """Keep what a mirror measured of its saver. Only its first rows make a source."""
    require_push(actor, source)
    if target := Source.objects.filter(name=check_name(source), kind=Source.Kind.PUSH).first():
        save_readings(target.pk, readings)


def _to_compare(source: Source, writes: Sequence[tuple[WriteRow, str]]) -> dict[int, Encoded]:
    encrypted = {
        position: row
        for position, (row, if_held) in enumerate(writes)
        if if_held == COMPARE and is_encrypted(row.value)
    }
    digests = {Thread.digest_of(row.thread_id) for row in encrypted.values()}
    histories = {t.thread_id: ArchivedHistory(t) for t in source.threads.filter(digest__in=digests)}
    return {
        position: held.value
        for position, row in encrypted.items()
        if row.thread_id in histories
        for held in histories[row.thread_id].writes(row.key)
        if slot_of(held) == slot_of(row) and held.value != row.value
    }
