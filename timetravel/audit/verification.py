"""Verifying the hash chain, in the database or in an export, and saying what that showed.

Both are read as the lines that `docs/audit.md` describes.
"""

import hashlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from django.db.models import Max, QuerySet

from timetravel.errors import Invalid
from timetravel.formats.cipher import KEY_VARIABLE
from timetravel.formats.english import counted
from timetravel.models import AuditEntry, AuditHead

from . import log, signatures
from .events import Event
from .signatures import Line, SavedHead, canonical, public_key, read_heads

_PAGE = 500

_ENTRY = {*log.HEADER_FIELDS, "hash", "salt", "payload"}
_SHAPES = (
    *(_ENTRY, {*_ENTRY, "masked"}, {*_ENTRY, "erased_by"}),
    *({"extract"}, {"head", "hash"}, {"head", "hash", "lines", *signatures.SIGNATURE_FIELDS}),
)


def in_order(entries: QuerySet[AuditEntry]) -> Iterator[AuditEntry]:
    """The entries, oldest first, a page at a time, so that a slow reader holds nothing open."""
    entries = entries.select_related("payload").order_by("seq")
    page = list(entries[:_PAGE])
    while page:
        yield from page
        page = list(entries.filter(seq__gt=page[-1].seq)[:_PAGE]) if len(page) == _PAGE else []


def line_of(entry: AuditEntry) -> Line:
    """An entry as a line. Details that cannot be decrypted are `locked`, as no file's can be."""
    line = log.header_of(entry) | {"hash": entry.hash, "salt": None, "payload": None}
    if (payload := log.payload_of(entry)) is None:
        return line
    if payload.stand_in:
        return line | {"locked": payload.stand_in}
    return line | {"salt": entry.payload.salt, "payload": payload.text}


def closing_line() -> Line:
    if (head := AuditHead.objects.first()) is None:
        raise Invalid("The trail's head was deleted from the database.")
    return {"head": head.seq, "hash": head.hash}


def export_lines() -> Iterator[Line]:
    """Every entry as stored, then the head, without which a file cut short would look whole."""
    unread, gaps = AuditEntry.objects.all(), True
    # An erasure may commit meanwhile, and then the entry that accounts for its gaps is needed too.
    while gaps:
        # Read before the head, this is past it only if somebody moved the head back.
        last = AuditEntry.objects.aggregate(last=Max("seq"))["last"] or 0
        closing, gaps = closing_line(), False
        last = max(last, closing["head"])
        for line in map(line_of, in_order(unread.filter(seq__lte=last))):
            gaps |= line["payload"] is None and "locked" not in line
            yield line
        unread = AuditEntry.objects.filter(seq__gt=last)
    yield closing


@dataclass(slots=True)
class VerificationResult:
    """What verifying an intact trail found."""

    count: int = 0
    last: str = log.GENESIS
    erased: int = 0
    # Entries whose details were masked, so that only the file's signature vouches for them.
    withheld: int = 0
    # Entries whose details are encrypted with a key that this process lacks.
    locked: int = 0
    extract: bool = False
    signer: str = ""
    signed_at: str = ""
    heads: int = 0
    later_heads: int = 0  # signed after the file was written, so they say nothing about it


def read_lines(path: Path) -> Iterator[Line]:
    return trail_lines(signatures.lines_at(path))


def trail_lines(lines: Iterable[tuple[str, Any]]) -> Iterator[Line]:
    for where, line in lines:
        if not isinstance(line, dict) or line.keys() not in _SHAPES:
            raise Invalid(f"{where} is not an audit entry.")
        yield line


def verify(lines: Iterable[Line]) -> tuple[int, str]:
    """Verify a trail, and return its number of entries and its last hash."""
    result = examine(lines)
    return result.count, result.last


def examine(
    lines: Iterable[Line], heads: Iterable[SavedHead] = (), trusted: Collection[str] = ()
) -> VerificationResult:
    """Verify a trail, also against saved heads. Raises `Invalid`, naming the first bad entry.

    If there are trusted keys, one of them must have signed.
    """
    walk, rest = _TrailWalk(heads, trusted), iter(lines)
    try:
        for line in rest:
            walk.take(line)
    except Invalid:
        # A gap before the fault is the first bad entry, unless a later erasure accounts for it.
        if not walk.has_gap_despite(rest):
            raise
    else:
        if not walk.ended:
            raise Invalid(
                f"The trail is cut short after entry {walk.seq}: its closing line is missing."
            )
    if walk.gaps:
        raise Invalid(
            f"The details of entry {min(walk.gaps)} were removed, and no erasure says so."
        )
    return walk.result


def own_heads(paths: Collection[Path] = (), keys: Collection[str] = ()) -> list[SavedHead]:
    """The heads at the paths and in the configured folder, signed by this or a given key."""
    folder = signatures.heads_folder()
    places = [*paths, *([folder] if folder and signatures.head_files(folder) else [])]
    return [head for place in places for head in read_heads(place, {*keys, public_key()})]


def trail_sentences(result: VerificationResult, *, key_given: bool = False) -> list[str]:
    """Say what a verification did and did not show."""
    entries = counted(result.count, "entry", "entries")
    found = [
        f"The extract is intact: {entries}. It is a part of the trail, not all of it."
        if result.extract
        else f"The trail is intact: {entries}, ending in {result.last}."
    ]
    for count, fate in (
        (result.erased, "were erased, and the trail records that"),
        (result.withheld, "are masked: only the signature vouches for them"),
        (result.locked, "are encrypted, and their ciphertext is unchanged"),
    ):
        if count:
            found.append(f"The details of {counted(count, 'entry', 'entries')} {fate}.")
    if result.signer:
        found.append(signer_sentence(result.signer, result.signed_at, key_given))
    if result.heads:
        found.append(f"It matches {counted(result.heads, 'saved head')}.")
    if result.later_heads:
        found.append(f"It is older than {counted(result.later_heads, 'saved head')}.")
    if not (result.heads or result.signer):
        found.append("No saved head was compared, so a trail cut short or rewritten would pass.")
    return found


def signer_sentence(key: str, at: str, key_given: bool) -> str:
    signed = f"It was signed at {at[:19].replace('T', ' ')} UTC with the key"
    if key_given:
        return f"{signed} that you gave."
    return f"{signed} {key}. Anybody can make a key: check that this is the installation's."


class _TrailWalk:
    """One pass over a trail's lines. `gaps` are missing payloads that no erasure explains yet."""

    def __init__(self, heads: Iterable[SavedHead], trusted: Collection[str]) -> None:
        self.result, self.seq, self.ended = VerificationResult(), 0, False
        self.gaps: set[int] = set()
        self._trusted, self._content, self._agreed = trusted, hashlib.sha256(), 0
        self._heads: dict[int, list[SavedHead]] = defaultdict(list)
        for head in heads:
            self._heads[head.seq].append(head)
        self._compare(0, log.GENESIS)

    def take(self, line: Line) -> None:
        if self.ended:
            raise Invalid(f"Entries follow the end of the trail, after entry {self.seq}.")
        if "head" in line:
            self._close(line)
            return
        self._content.update(canonical(line))
        if "extract" not in line:
            self._follow(line)
            self._open(line)
            self._compare(self.seq, line["hash"])
        elif self.seq:
            raise Invalid(f"Another trail starts after entry {self.seq}.")
        else:
            self.result.extract = True

    def _follow(self, line: Line) -> None:
        result, seq = self.result, line["seq"]
        adjacent = seq == self.seq + 1
        if type(seq) is not int:
            raise Invalid(f"The entry after {self.seq} was altered: its number is not an integer.")
        if not (adjacent or (result.extract and seq > self.seq)):
            raise Invalid(f"Entry {self.seq + 1} is missing or out of order.")
        if line["hash"] != log.header_hash(line):
            raise Invalid(f"Entry {seq} was altered.")
        if adjacent and line["previous"] != result.last:
            raise Invalid(
                f"Entry {self.seq} was altered and given a new hash, or else entry {seq} was: "
                "they no longer link."
                if self.seq
                else "Entry 1 was altered."
            )
        self.seq, result.last, result.count = seq, line["hash"], result.count + 1

    def _open(self, line: Line) -> None:
        if line["payload"] is not None:
            whole = line["payload_digest"] == log.payload_digest(line["salt"], line["payload"])
            if not whole and log.mark_of() in str(line["payload"]):
                raise Invalid(
                    f"The details of entry {self.seq} were altered, or neither the secret key nor "
                    f"{KEY_VARIABLE} is the one that they were encrypted with."
                )
            if not whole or line.keys() != _ENTRY:
                raise Invalid(f"The details of entry {self.seq} were altered.")
        elif "locked" in line:
            self.result.locked += 1
        elif "masked" in line:
            self.result.withheld += 1
        else:
            self.result.erased += 1
            if not (self.result.extract and line.get("erased_by")):
                self.gaps.add(self.seq)
        self._excuse(line)

    def _excuse(self, line: Line) -> None:
        if line.get("event") == Event.THREAD_ERASED:
            self.gaps.difference_update(
                log.erased_by(line["payload"] or canonical(line.get("masked")))
            )

    def has_gap_despite(self, rest: Iterator[Line]) -> bool:
        """Whether a gap is left at the end. False if the rest is unreadable: it may explain it."""
        with suppress(Invalid):
            for line in rest if self.gaps else ():
                self._excuse(line)
                self.ended |= "head" in line
        return self.ended and bool(self.gaps)

    def _compare(self, seq: int, found: str) -> None:
        for head in self._heads.pop(seq, ()):
            if head.hash != found:
                raise Invalid(
                    f"The trail was rewritten between entries {self._agreed + 1} and {seq}: "
                    f"it does not match {head}."
                )
            self._agreed = seq
            self.result.heads += 1

    def _close(self, line: Line) -> None:
        result = self.result
        if not result.extract and line["head"] != self.seq:
            raise Invalid(f"The trail stops at entry {self.seq}, but its head is {line['head']}.")
        if not result.extract and line["hash"] != result.last:
            raise Invalid(f"Entry {self.seq} was altered: it does not match the trail's head.")
        if "signature" in line or self._trusted or result.extract or result.withheld:
            result.signer = signatures.check_signature(line, "The closing line", self._trusted)
            result.signed_at = str(line["at"])
            if line["lines"] != self._content.hexdigest() or type(line["head"]) is not int:
                raise Invalid("Lines were removed, added or altered after the file was signed.")
        self._compare(line["head"], line["hash"])
        for seq, heads in sorted(self._heads.items(), reverse=True):
            for head in heads if seq > line["head"] else ():
                if not (result.signer and head.at > result.signed_at):
                    raise Invalid(
                        f"The trail was cut short: entry {line['head'] + 1} is missing, and "
                        f"{head} is at entry {seq}."
                    )
                result.later_heads += 1
        self.ended = True
