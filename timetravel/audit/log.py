"""The audit log: appending entries to the hash chain, and reading or erasing their details.

An entry is a header, which the chain covers, and a payload of details, which it covers only by a
digest. So the chain still verifies once a payload is erased.
"""

import datetime as dt
import hashlib
import json
import secrets
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from django.db import transaction
from django.db.models import Q, QuerySet
from django.utils import timezone
from django.utils.crypto import constant_time_compare, salted_hmac

from timetravel.errors import Invalid
from timetravel.models import AuditEntry, AuditHead, AuditPayload, Review, Run, Source, Thread
from timetravel.models.encryption import decrypt, encrypt, why_locked

from .events import Actor, Event

# Events that are never encrypted. They hold none of a thread's values, and verifying and erasing
# read them with or without a key.
ALWAYS_CLEAR = (
    *(Event.THREAD_ERASED, Event.THREAD_PRUNED, Event.STORE_TRIM_PLANNED, Event.STORE_TRIMMED),
    *(Event.SEALED, Event.ACKNOWLEDGED, Event.EXPERIMENT_DELETED, Event.HOLD_PLACED),
    *(Event.HOLD_LIFTED, Event.THREAD_VIEWED, Event.UNMASKED, Event.EXPORTED),
)
_READABLE = ("actor", "source", "thread_id")
_CIPHERTEXT, _WITNESS = "$encrypted", "$witness"

VERSION = 1
GENESIS = "0" * 64
# The detail in which an entry lists the keys of the experiments' threads that it removed.
EXPERIMENT_THREADS = "experiment_threads"
HEADER_FIELDS = (
    *("version", "seq", "at", "event", "actor"),
    *("source_key", "thread_key", "review_key", "run_key", "payload_digest", "previous"),
)

_PAGE = 500
_MAX_REASON = 2000


@dataclass(frozen=True, slots=True)
class Payload:
    """An entry's details. `text` is what was hashed.

    Where that cannot be decrypted, `stand_in` has what is known without the key.
    """

    text: str
    stand_in: dict[str, Any] | None = None


def payload_digest(salt: str, text: str) -> str:
    """The digest of a payload. It is salted, so that an erased one cannot be guessed."""
    return hashlib.sha256(f"{salt}:{text}".encode(errors="surrogatepass")).hexdigest()


def header_of(entry: AuditEntry) -> dict[str, Any]:
    header = {name: getattr(entry, name) for name in HEADER_FIELDS}
    return header | {"at": entry.at.astimezone(dt.UTC).isoformat(timespec="microseconds")}


def header_hash(header: dict[str, Any]) -> str:
    text = _compact([header[name] for name in HEADER_FIELDS])
    return hashlib.sha256(text.encode()).hexdigest()


@transaction.atomic
def record(
    event: Event,
    *,
    actor: Actor,
    source: Source | None = None,
    thread: Thread | None = None,
    review: Review | None = None,
    run: Run | None = None,
    details: dict[str, Any] | None = None,
    name_thread: bool = True,
) -> AuditEntry:
    """Append an entry. Call this last in the change's transaction: it locks the head until commit.

    An erasure passes `name_thread=False`, so that its entry keeps the thread's key but not its ID.
    """
    source = source or (thread.source if thread else None)
    payload: dict[str, Any] = {"actor": actor.name}
    if source:
        payload["source"] = source.name
    if thread and name_thread:
        payload["thread_id"] = thread.thread_id
    text = _compact(payload | (details or {}))
    salt = secrets.token_hex(16)

    head = AuditHead.objects.select_for_update().get()
    entry = AuditEntry(
        seq=head.seq + 1,
        version=VERSION,
        at=timezone.now(),
        event=event.value,
        actor=actor.key,
        source_key=source.pk if source else None,
        thread_key=thread.pk if thread else None,
        review_key=review.pk if review else None,
        run_key=run.pk if run else None,
        payload_digest=payload_digest(salt, text),
        previous=head.hash,
    )
    entry.hash = header_hash(header_of(entry))
    entry.save(force_insert=True)
    if thread and thread.encrypted and event not in ALWAYS_CLEAR:
        text = encrypt_payload(text, entry.payload_digest)
    AuditPayload.objects.create(entry=entry, salt=salt, text=text)
    AuditHead.objects.update(seq=entry.seq, hash=entry.hash)
    return entry


def check_reason(reason: str) -> str:
    """A reason for an entry, without the spaces around it. It may be empty."""
    if len(reason := reason.strip()) > _MAX_REASON:
        raise Invalid(f"A reason is limited to {_MAX_REASON:,} characters.", field="reason")
    return reason


def find_entries(*, event: str = "") -> QuerySet[AuditEntry]:
    """All entries, or those of one event, newest first."""
    entries = AuditEntry.objects.select_related("payload").order_by("-seq")
    return entries.filter(event=event) if event else entries


def with_experiments(thread_keys: Iterable[int]) -> set[int]:
    """These threads' keys and those of their experiments, which hold copies of the same data.

    An experiment that is gone is known from the entry that recorded its deletion or erasure.
    """
    keys = set(thread_keys)
    forked = Thread.objects.filter(Q(experiment__root__in=keys) | Q(experiment__origin__in=keys))
    removals = AuditEntry.objects.select_related("payload").filter(
        thread_key__in=keys, event__in=[Event.EXPERIMENT_DELETED, Event.THREAD_ERASED]
    )
    found = set(forked.values_list("pk", flat=True))
    for entry in removals:
        listed = (details_of(entry) or {}).get(EXPERIMENT_THREADS)
        if isinstance(listed, list):
            found.update(key for key in listed if type(key) is int)
    return keys | found


def payload_of(entry: AuditEntry) -> Payload | None:
    """The entry's payload, or None if it was erased."""
    stored = getattr(entry, "payload", None)
    return open_payload(stored.text, entry.payload_digest) if stored else None


def details_of(entry: AuditEntry) -> dict[str, Any] | None:
    """The entry's details, unmasked, or None if they were erased."""
    payload = payload_of(entry)
    return (payload.stand_in or read_payload(payload.text)) if payload else None


def is_whole(entry: AuditEntry) -> bool:
    """Whether an entry matches its own digests. Only the chain shows that it belongs there."""
    payload = payload_of(entry)
    digest = payload and payload_digest(entry.payload.salt, payload.text)
    return digest == entry.payload_digest and entry.hash == header_hash(header_of(entry))


def read_payload(text: str) -> dict[str, Any]:
    """Parse a payload. One that was tampered with must not break the page that shows it."""
    try:
        return dict(json.loads(text))
    except (ValueError, TypeError, RecursionError):
        return {"unreadable": text}


def erase_details(entries: QuerySet[AuditEntry]) -> list[int]:
    """Delete these entries' payloads, and return their numbers.

    The caller must record them, in the same transaction, as `erased_entries` in the details of an
    `Event.THREAD_ERASED`. Verifying accepts no other gap. If an earlier erasure is among the
    entries, the numbers that it accounted for are returned too.
    """
    # A seal holds only numbers and digests, and covers other threads as well.
    payloads = AuditPayload.objects.filter(entry__in=entries.values("pk"))
    payloads = payloads.exclude(entry__event=Event.SEALED)
    numbers = list(payloads.values_list("pk", flat=True))
    erasures = payloads.filter(entry__event=Event.THREAD_ERASED).values_list("text", flat=True)
    earlier = [number for text in erasures for number in erased_by(text)]
    for start in range(0, len(numbers), _PAGE):
        AuditPayload.objects.filter(pk__in=numbers[start : start + _PAGE]).delete()
    return sorted({*numbers, *earlier})


def erased_by(payload: str | bytes) -> list[int]:
    """The entries whose details an erasure's payload accounts for."""
    try:
        return [number for number in json.loads(payload)["erased_entries"] if type(number) is int]
    except (ValueError, KeyError, TypeError, RecursionError):
        return []


def encrypt_payload(text: str, digest: str) -> str:
    """A payload as it is stored for an encrypted thread.

    Its digest stays that of the clear text, so an export verifies without a key. Who acted on which
    thread stays readable, for the filters. A keyed hash ties both to the digest, so that a process
    without the store's key still notices a change.
    """
    stored = _readable(text) | {_CIPHERTEXT: encrypt(text)}
    return _compact(stored | {_WITNESS: _witness(stored, digest)})


def open_payload(stored: str, digest: str) -> Payload:
    """Decrypt a stored payload. An altered one is returned as it is, and so fails its digest."""
    if mark_of() not in stored:
        return Payload(stored)
    try:
        outside = json.loads(stored)
        witness = outside.pop(_WITNESS)
        readable = {name: value for name, value in outside.items() if name != _CIPHERTEXT}
        text = decrypt(outside[_CIPHERTEXT])
        if text is not None and _readable(text) == readable:
            return Payload(text)
        if text is None and constant_time_compare(witness, _witness(outside, digest)):
            return Payload(stored, readable | {"details": why_locked(outside[_CIPHERTEXT])})
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        pass
    return Payload(stored)


def mark_of(prefix: str = "") -> str:
    """The text by which to find encrypted payloads, or those whose ciphertext starts so."""
    return _compact({_CIPHERTEXT: prefix})[1:-2]


def _readable(text: str) -> dict[str, Any]:
    details = json.loads(text)
    return {name: details[name] for name in _READABLE if name in details}


def _witness(outside: dict[str, Any], digest: str) -> str:
    return salted_hmac(
        "timetravel.audit", digest + _compact(outside), algorithm="sha256"
    ).hexdigest()


def _compact(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"))
