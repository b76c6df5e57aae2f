"""Exporting the trail, and checking it in the database or in a file."""

import codecs
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from timetravel.errors import Invalid
from timetravel.models import AuditEntry, AuditHead

from .chain import GENESIS, HEADER_FIELDS, header_hash, header_of, payload_digest
from .erasing import erased_by
from .events import Event

Line = dict[str, Any]


def export_lines() -> Iterator[Line]:
    """Every entry, then the head, without which a file cut short would look whole."""
    done, gaps = 0, True
    # An erasure may commit meanwhile, and then the entry that accounts for its gaps is needed too.
    while gaps:
        head, gaps = AuditHead.objects.get(), False
        entries = AuditEntry.objects.filter(seq__gt=done, seq__lte=head.seq)
        for entry in entries.select_related("payload").order_by("seq").iterator(chunk_size=500):
            payload = getattr(entry, "payload", None)
            gaps |= payload is None
            yield header_of(entry) | {
                "hash": entry.hash,
                "salt": payload and payload.salt,
                "payload": payload and payload.text,
            }
        done = head.seq
    yield {"head": head.seq, "hash": head.hash}


def read_lines(path: Path) -> Iterator[Line]:
    try:
        with path.open("rb") as probe:
            wide = probe.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        with path.open(encoding="utf-16" if wide else "utf-8-sig", errors="replace") as file:
            for number, text in enumerate(file, 1):
                if text.strip():
                    yield _parse(text, f"Line {number} of {path}")
    except OSError as error:
        raise Invalid(f"{path} cannot be read: {error.strerror}.") from None


def _parse(text: str, where: str) -> Line:
    try:
        line = json.loads(text)
    except (ValueError, RecursionError):
        raise Invalid(f"{where} is not JSON.") from None
    known = ({"head", "hash"}, {*HEADER_FIELDS, "hash", "salt", "payload"})
    if not isinstance(line, dict) or line.keys() not in known:
        raise Invalid(f"{where} is not an audit entry.")
    return line


def verify(lines: Iterable[Line]) -> tuple[int, str]:
    """The number of entries and the last hash. Raises Invalid, naming the first bad entry."""
    count, previous, ended = 0, GENESIS, False
    gaps: set[int] = set()
    for line in lines:
        if ended:
            raise Invalid(f"Entries follow the end of the trail, after entry {count}.")
        if "head" in line:
            if (line["head"], line["hash"]) != (count, previous):
                raise Invalid(f"The trail stops at entry {count}, but its head is {line['head']}.")
            ended = True
            continue
        count += 1
        if line["seq"] != count:
            raise Invalid(f"Entry {count} is missing or out of order.")
        if line["previous"] != previous or line["hash"] != header_hash(line):
            raise Invalid(f"Entry {count} was altered.")
        if line["payload"] is None:
            gaps.add(count)
        elif line["payload_digest"] != payload_digest(line["salt"], line["payload"]):
            raise Invalid(f"The details of entry {count} were altered.")
        elif line["event"] == Event.THREAD_ERASED:
            gaps.difference_update(erased_by(line["payload"]))
        previous = line["hash"]
    if not ended:
        raise Invalid(f"The trail is cut short after entry {count}: its closing line is missing.")
    if gaps:
        raise Invalid(f"The details of entry {min(gaps)} were removed, and no erasure says so.")
    return count, previous
