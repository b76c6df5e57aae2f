"""Appending to the trail."""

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

from timetravel.models import AuditEntry, AuditHead, AuditPayload, Review, Run, Source, Thread
from timetravel.models.encryption import decrypt, encrypt, why_locked

from .events import Actor, Event

# MERGED: An entry's details as the database holds them: encrypted, if they are of an encrypted
# thread.
#
# The entry's digest is always that of the clear text, so an export verifies anywhere without a key.
# Who acted on which thread stays readable beside the ciphertext, for the filters. A keyed hash ties
# both to the digest, so that a process without the store's key still notices a change.

# These hold none of a thread's values, and verifying and erasing read them with or without a key.
ALWAYS_CLEAR = (
    *(Event.THREAD_ERASED, Event.THREAD_PRUNED, Event.STORE_TRIM_PLANNED, Event.STORE_TRIMMED),
    *(Event.SEALED, Event.ACKNOWLEDGED, Event.EXPERIMENT_DELETED, Event.HOLD_PLACED),
    *(Event.HOLD_LIFTED, Event.THREAD_VIEWED, Event.UNMASKED, Event.EXPORTED),
)
_READABLE = ("actor", "source", "thread_id")
_CIPHERTEXT, _WITNESS = "$encrypted", "$witness"


@dataclass(frozen=True, slots=True)
class Payload:
    """`text` is what was hashed. Where that cannot be decrypted, `stand_in` says what is known."""

    text: str
    stand_in: dict[str, Any] | None = None


def payload_digest(salt: str, text: str) -> str:
    """Salted, so that an erased payload cannot be found again by guessing it."""
    return hashlib.sha256(f"{salt}:{text}".encode(errors="surrogatepass")).hexdigest()


def mark_of(prefix: str = "") -> str:
    """Text that every encrypted payload holds, or every one whose ciphertext starts so."""
    return _compact({_CIPHERTEXT: prefix})[1:-2]


def encrypt_payload(text: str, digest: str) -> str:
    stored = _readable(text) | {_CIPHERTEXT: encrypt(text)}
    return _compact(stored | {_WITNESS: _witness(stored, digest)})


def open_payload(stored: str, digest: str) -> Payload:
    """One that was altered is returned as it is, and so fails against its digest."""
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


def _readable(text: str) -> dict[str, Any]:
    details = json.loads(text)
    return {name: details[name] for name in _READABLE if name in details}


def _witness(outside: dict[str, Any], digest: str) -> str:
    return salted_hmac(
        "timetravel.audit", digest + _compact(outside), algorithm="sha256"
    ).hexdigest()


def _compact(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"))


VERSION = 1
GENESIS = "0" * 64
# The detail in which an entry lists the keys of the experiments' threads that it removed.
EXPERIMENT_THREADS = "experiment_threads"
HEADER_FIELDS = (
    *("version", "seq", "at", "event", "actor"),
    *("source_key", "thread_key", "review_key", "run_key", "payload_digest", "previous"),
)


def header_of(entry: AuditEntry) -> dict[str, Any]:
    header = {name: getattr(entry, name) for name in HEADER_FIELDS}
    return header | {"at": entry.at.astimezone(dt.UTC).isoformat(timespec="microseconds")}


def header_hash(header: dict[str, Any]) -> str:
    text = json.dumps([header[name] for name in HEADER_FIELDS], separators=(",", ":"))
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
    """Call this last in the transaction that makes the change: it locks the head until commit.

    An erasure passes `name_thread=False`, so that its entry keeps the thread's key but not its ID.
    """
    source = source or (thread.source if thread else None)
    payload: dict[str, Any] = {"actor": actor.name}
    if source:
        payload["source"] = source.name
    if thread and name_thread:
        payload["thread_id"] = thread.thread_id
    text = json.dumps(payload | (details or {}), separators=(",", ":"))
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


def find_entries(*, event: str = "", thread_id: str = "") -> QuerySet[AuditEntry]:
    """Newest first."""
    entries = AuditEntry.objects.select_related("payload").order_by("-seq")
    if event:
        entries = entries.filter(event=event)
    if thread_id:
        digests = map(Thread.digest_of, {thread_id, thread_id.strip()})
        threads = Thread.objects.filter(digest__in=[*digests])
        entries = entries.filter(
            thread_key__in=with_experiments(threads.values_list("pk", flat=True))
        )
    return entries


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
    """None if it was erased."""
    stored = getattr(entry, "payload", None)
    return open_payload(stored.text, entry.payload_digest) if stored else None


def details_of(entry: AuditEntry) -> dict[str, Any] | None:
    """None if the payload was erased."""
    payload = payload_of(entry)
    return (payload.stand_in or read_payload(payload.text)) if payload else None


def is_whole(entry: AuditEntry) -> bool:
    """Whether it agrees with itself. Only verifying the chain shows that it belongs there."""
    payload = payload_of(entry)
    digest = payload and payload_digest(entry.payload.salt, payload.text)
    return digest == entry.payload_digest and entry.hash == header_hash(header_of(entry))


def read_payload(text: str) -> dict[str, Any]:
    """One that was tampered with must not take down the page that would show it."""
    try:
        return dict(json.loads(text))
    except (ValueError, TypeError, RecursionError):
        return {"unreadable": text}


# MERGED: Erasing the values in entries. Their headers stay, so the chain still verifies.

_PAGE = 500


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
