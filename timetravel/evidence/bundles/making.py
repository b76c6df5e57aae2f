"""Writing a thread's bundle."""

import hashlib
import json
import tempfile
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from typing import IO, Any

import zstandard

from timetravel.audit.actors import Actor
from timetravel.audit.lines import Line, dump_line
from timetravel.audit.signing import signed
from timetravel.errors import Invalid
from timetravel.evidence.rows import HeldRows
from timetravel.formats import wire
from timetravel.formats.rows import CheckpointRow
from timetravel.models import Thread

from . import FORMAT, LOGS, MANIFEST, MAX_BYTES, RECEIPTS, REPORT, ROWS, SEALS, TRAIL
from .gathering import Evidence
from .redacting import Redactor
from .reporting import render_report


def file_name(thread: Thread) -> str:
    return f"evidence-{thread.pk}.zip"


def make_bundle(*, actor: Actor, thread: Thread, file: IO[bytes], reveal: str | None) -> Line:
    """Returns its manifest. Given a reason to `reveal`, it holds the stored bytes, unmasked."""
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
    """A bundle that no reader would accept is not made."""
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
    """A row that no longer rebuilds is left out. The manifest's findings tell of it."""
    rows = HeldRows(evidence.thread)
    redactor = evidence.masks and Redactor(evidence.masks)
    for held in rows:
        if (row := rows.rebuild(held)) is None:
            continue
        row = replace(redactor.row(row) if redactor else row, thread_id=evidence.about["thread_id"])
        kind = "checkpoint" if isinstance(row, CheckpointRow) else "write"
        standing = "replaced" if held.replaced else "gone" if held.gone else "current"
        yield {"standing": standing, kind: wire.dump(row, wire.REPLACE)}


def _seals(evidence: Evidence) -> Iterator[dict[str, Any]]:
    """None with masks: given a row's digest, a short secret in it could be found by trying."""
    if not evidence.masks:
        for seal in evidence.thread.seals.filter(seq__lte=evidence.last_seal).order_by("seq"):
            yield {"seq": seal.seq, "salt": seal.salt, "leaves": bytes(seal.leaves).hex()}
