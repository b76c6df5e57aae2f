"""An entry's details as the database holds them: encrypted, if they are of an encrypted thread.

The entry's digest is always that of the clear text, so an export verifies anywhere without a key.
Who acted on which thread stays readable beside the ciphertext, for the filters. A keyed hash ties
both to the digest, so that a process without the store's key still notices a change.
"""

import hashlib
import json
from dataclasses import dataclass
from typing import Any

from django.utils.crypto import constant_time_compare, salted_hmac

from timetravel.models.encryption import decrypt, encrypt, why_locked

from .events import Event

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
