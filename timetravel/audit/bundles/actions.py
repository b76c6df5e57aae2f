"""Writing a thread's bundle, and importing one as a source that never runs live."""

import hashlib
import json
import tempfile
import zipfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import msgpack
import zstandard
from django.db import transaction
from django.utils import timezone

from timetravel.accounts.permissions import Permission, require
from timetravel.archive.changes import Slot, slot_of
from timetravel.archive.writer import write_rows
from timetravel.audit.events import Actor, Event
from timetravel.audit.log import record
from timetravel.audit.seals.actions import seal
from timetravel.audit.seals.digests import RowVersions
from timetravel.audit.signatures import Line, dump_line, signed
from timetravel.errors import Invalid
from timetravel.formats import channels, wire
from timetravel.formats.decoder import SNAPSHOT, decode
from timetravel.formats.english import counted
from timetravel.formats.masks import Masks
from timetravel.formats.outline import LISTING, Contents
from timetravel.formats.rows import CheckpointRow, Encoded, Row, WriteRow
from timetravel.formats.spans import DELTA_SNAPSHOT
from timetravel.formats.values import Typed, Unreadable, plain
from timetravel.models import ImportedBundle, Source, Thread
from timetravel.sources.actions import check_name, create_source, name_taken, remove_source
from timetravel.sources.sync import BATCH_BYTES, BATCH_ROWS
from timetravel.threads.logs.storage import store_lines

from . import FORMAT, LOGS, MANIFEST, MAX_BYTES, RECEIPTS, REPORT, ROWS, SEALS, TRAIL
from .reader import Bundle, open_bundle, verify_bundle
from .report import Evidence, render_report

_WITHHELD = Encoded("withheld", b"")
_CONSTRUCTOR = 0
# These hold only counters, IDs, and names from the graph's code.
_ENVELOPE = {"v", "id", "ts", "channel_versions", "versions_seen", "updated_channels", LISTING}
_METADATA = {"source", "step", "parents", "counters_since_delta_snapshot"}
_REMEMBERED_ITEMS = 20_000


def bundle_file_name(thread: Thread) -> str:
    return f"evidence-{thread.pk}.zip"


def make_bundle(*, actor: Actor, thread: Thread, file: IO[bytes], reveal: str | None) -> Line:
    """Write a bundle, and return its manifest. With a reason to `reveal`, nothing is masked."""
    evidence = Evidence(actor=actor, thread=thread, reveal=reveal, what="evidence bundle")
    members: dict[str, Iterable[bytes]] = {
        REPORT: [render_report(evidence, standalone=True)],
        ROWS: _compressed(map(dump_line, _rows(evidence))),
        LOGS: map(dump_line, evidence.log_lines()),
        RECEIPTS: [json.dumps(evidence.receipts, indent=1).encode()],
        TRAIL: map(dump_line, evidence.trail),
        SEALS: map(dump_line, _seals(evidence)),
    }
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as bundle:
        files = {name: _add(bundle, name, chunks) for name, chunks in members.items()}
        manifest = signed({"format": FORMAT, **evidence.about, "files": files})
        bundle.writestr(MANIFEST, json.dumps(manifest, indent=1))
    return manifest


def bundle_file(*, actor: Actor, thread: Thread, reveal: str | None = None) -> IO[bytes]:
    """The bundle in a temporary file, which goes when it is closed."""
    with ExitStack() as unless_done:
        file = unless_done.enter_context(tempfile.TemporaryFile())
        make_bundle(actor=actor, thread=thread, file=file, reveal=reveal)
        unless_done.pop_all()
    file.seek(0)
    return file


def _add(bundle: zipfile.ZipFile, name: str, chunks: Iterable[bytes]) -> str:
    digest, used = hashlib.sha256(), sum(member.file_size for member in bundle.infolist())
    with bundle.open(name, "w", force_zip64=name in (ROWS, LOGS)) as member:
        for chunk in _limited(chunks, used):
            digest.update(chunk)
            member.write(chunk)
    return digest.hexdigest()


def _limited(chunks: Iterable[bytes], size: int = 0) -> Iterator[bytes]:
    """Pass the chunks on, up to the size beyond which no reader would accept the bundle."""
    for chunk in chunks:
        if (size := size + len(chunk)) > MAX_BYTES:
            raise Invalid(f"This thread is beyond a bundle's limit of {MAX_BYTES >> 30} GiB.")
        yield chunk


def _compressed(chunks: Iterable[bytes]) -> Iterator[bytes]:
    settings = zstandard.ZstdCompressionParameters.from_level(3, window_log=25, enable_ldm=True)
    compressor = zstandard.ZstdCompressor(compression_params=settings).compressobj()
    yield from map(compressor.compress, _limited(chunks))
    yield compressor.flush()


def _rows(evidence: Evidence) -> Iterator[Line]:
    """The thread's rows as lines. One that no longer rebuilds is left out, and is a finding."""
    rows = RowVersions(evidence.thread)
    redactor = evidence.masks and _Redactor(evidence.masks)
    for version in rows:
        if (row := rows.rebuild(version)) is None:
            continue
        row = replace(redactor.row(row) if redactor else row, thread_id=evidence.about["thread_id"])
        kind = "checkpoint" if isinstance(row, CheckpointRow) else "write"
        standing = "replaced" if version.replaced else "gone" if version.gone else "current"
        yield {"standing": standing, kind: wire.dump(row, wire.REPLACE)}


def _seals(evidence: Evidence) -> Iterator[dict[str, Any]]:
    """The thread's seals as lines. None with masks: a row's digest could betray a short secret."""
    if not evidence.masks:
        for row in evidence.thread.seals.filter(seq__lte=evidence.last_seal).order_by("seq"):
            yield {"seq": row.seq, "salt": row.salt, "leaves": bytes(row.leaves).hex()}


class _Redactor:
    """Masks rows, in a form that another installation reads like any other.

    Every value is decoded, masked and encoded anew. No stored bytes are passed on, so nothing slips
    through in a part that could not be read.
    """

    def __init__(self, masks: Masks) -> None:
        self._masks = masks
        self._items: dict[tuple[str, str], Any] = {}

    def row(self, row: Row) -> Row:
        if isinstance(row, WriteRow):
            return replace(row, value=_encoded(self._channel(row.channel, decode(row.value))))
        metadata = decode(row.metadata) if row.metadata.data else {}
        metadata = self._except(metadata, _METADATA) if isinstance(metadata, dict) else None
        body, blobs = self._body(row)
        return replace(row, body=body, metadata=_encoded(metadata), blobs=blobs)

    def _body(self, row: CheckpointRow) -> tuple[Encoded, dict[str, Encoded]]:
        contents = Contents(row)
        if contents.problem:
            return _WITHHELD, {}
        envelope = self._except(contents.envelope | {"channel_values": {}}, _ENVELOPE)
        values = {name: self._channel(name, contents.value(name)) for name in contents.names}
        if row.body.codec != "jsonb":
            return _encoded(envelope | {"channel_values": values}), {}
        # Old Postgres rows keep their Sends elsewhere, which is told by this codec.
        blobs = {name: _encoded(values.pop(name)) for name in contents.encoded}
        text = json.dumps(plain(envelope | {"channel_values": values}))
        return Encoded("jsonb", text.encode()), blobs

    def _except(self, fields: dict[str, Any], harmless: set[str]) -> dict[str, Any]:
        kept = {name: value for name, value in fields.items() if name in harmless}
        return kept | dict(self._masks.value({n: v for n, v in fields.items() if n not in kept}))

    def _channel(self, name: str, value: Any) -> Any:
        if channels.is_trigger(name) or value == name:
            return value
        masks, path = self._masks, (name,)
        if not isinstance(value, list) or masks.hides(path) or masks.labelled(value, path):
            return masks.value(value, path)
        return [self._item(name, item) for item in value]

    def _item(self, name: str, item: Any) -> Any:
        """Mask a list's item. Cached, since each checkpoint of a chat repeats all its messages."""
        if (key := (name, repr(item))) not in self._items:
            if len(self._items) >= _REMEMBERED_ITEMS:
                self._items.clear()
            self._items[key] = self._masks.value(item, (name,))
        return self._items[key]


def _encoded(value: Any) -> Encoded:
    return _WITHHELD if isinstance(value, Unreadable) else Encoded("msgpack", _packed(value))


def _packed(value: Any) -> bytes:
    return bytes(msgpack.packb(value, default=_object, unicode_errors="replace"))


def _object(value: Any) -> Any:
    if isinstance(value, int):  # beyond 64 bits, as JSON allows
        value = Typed("builtins", "int", str(value))
    if not isinstance(value, Typed):
        return plain(value)
    if value.label == SNAPSHOT:
        return msgpack.ExtType(DELTA_SNAPSHOT, _packed(value.shown))
    return msgpack.ExtType(_CONSTRUCTOR, _packed([value.module, value.name, value.shown]))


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
