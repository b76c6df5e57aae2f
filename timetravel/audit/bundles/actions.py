"""Importing a bundle as a source of its own, which never runs live."""

from collections.abc import Collection
from pathlib import Path
from typing import IO

from django.db import transaction
from django.utils import timezone

from timetravel.accounts.permissions import Permission, require
from timetravel.archive.writer import Slot, slot_of, write_rows
from timetravel.audit.events import Actor, Event
from timetravel.audit.log import record
from timetravel.audit.seals.actions import seal
from timetravel.errors import Invalid
from timetravel.formats.english import counted
from timetravel.formats.rows import CheckpointRow, Row
from timetravel.models import ImportedBundle, Source, Thread
from timetravel.sources.actions import check_name, create_source, name_taken, remove_source
from timetravel.sources.sync import BATCH_BYTES, BATCH_ROWS
from timetravel.threads.logs.storage import store_lines

from . import RECEIPTS
from .reader import Bundle, open_bundle, verify_bundle


def import_bundle(
    *,
    actor: Actor,
    file: Path | IO[bytes],
    filename: str,
    name: str = "",
    keys: Collection[str] = (),
) -> tuple[Thread, list[str]]:
    """Verify and import a bundle. Returns its thread, and what verifying showed."""
    require(actor, Permission.ADMINISTER)
    with open_bundle(file, filename) as bundle:
        sentences, manifest = verify_bundle(bundle, keys=keys), bundle.manifest
        # A source's name and address are not erased with a thread, so neither may hold its ID.
        name = check_name(name or f"{manifest['source'][:70]} evidence {manifest['thread_key']}")
        if other := Source.objects.filter(name=name).first():
            raise name_taken(other)
        source = create_source(
            actor=actor,
            name=name,
            kind=Source.Kind.UPLOAD,
            address="an evidence bundle",
            synced_at=timezone.now(),
        )
        try:
            thread, refused = _archive(bundle, source)
            _keep(actor, bundle, thread, key_checked=bool(keys))
        except BaseException:
            remove_source(actor=actor, source=source, keep_logs=True)
            raise
        store_lines(actor=actor, entries=bundle.log_entries(), source_name=source.name)
    seal(source.threads.all())
    if refused:
        left = counted(refused, "checkpoint")
        sentences.append(f"Left out: {left} that this installation had thinned or erased.")
    return thread, sentences


def _archive(bundle: Bundle, source: Source) -> tuple[Thread, int]:
    """Write the bundle's rows. Returns the thread, and how many checkpoints the writer refused.

    A row's versions come oldest first, so the writer makes the same revisions again.
    """
    thread_id, present = bundle.manifest["thread_id"], set[Slot]()
    batch: dict[Slot, Row] = {}
    size, keys = 0, set()
    for row, state in bundle.rows():
        if (slot := slot_of(row)) in batch or len(batch) >= BATCH_ROWS or size >= BATCH_BYTES:
            write_rows(source, batch.values(), whole=())
            batch, size = {}, 0
        batch[slot] = row
        size += row.size
        if isinstance(row, CheckpointRow):
            keys.add(row.key)
        if state == "current":
            present.add(slot)
    write_rows(source, batch.values(), whole=())
    write_rows(source, [], whole=[thread_id], present={thread_id: present})
    if (thread := source.threads.filter(checkpoint_count__gt=0).first()) is None:
        erased = "This installation has erased that thread, and does not take it back."
        raise Invalid(erased if keys else "This bundle holds no checkpoints.")
    return thread, len(keys) - thread.checkpoint_count


@transaction.atomic
def _keep(actor: Actor, bundle: Bundle, thread: Thread, *, key_checked: bool) -> None:
    manifest = bundle.manifest
    ImportedBundle.objects.create(
        thread=thread,
        manifest=manifest,
        receipts=bundle.document(RECEIPTS),
        entries=[line for line in bundle.trail() if "seq" in line],
        key_checked=key_checked,
    )
    details = {name: manifest[name] for name in ("made_by", "masked", "signature")}
    details |= {"made_at": manifest["at"], "signed_by": manifest["key"], "key_checked": key_checked}
    record(Event.BUNDLE_IMPORTED, actor=actor, thread=thread, details=details)
