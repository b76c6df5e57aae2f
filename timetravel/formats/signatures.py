"""Signing webhooks and checking them, by the Standard Webhooks scheme."""

import base64
import hmac
import json
import time
from collections.abc import Mapping
from typing import Any

from timetravel.errors import Invalid, TimetravelError

PREFIX = "whsec_"
MIN_KEY_BYTES = 16
_HEADERS = ("webhook-id", "webhook-timestamp", "webhook-signature")


class BadSignature(TimetravelError):
    """The request is not a fresh one from the holder of the secret."""


def keys_of(secret: str) -> list[bytes]:
    """Several secrets, parted by spaces, let one be replaced without a gap."""
    keys = []
    for word in secret.split() or [""]:
        try:
            encoded = word.removeprefix(PREFIX).rstrip("=")
            padded = encoded + "=" * (-len(encoded) % 4)
            key = base64.b64decode(padded, validate=True) if word.startswith(PREFIX) else b""
        except ValueError:
            key = b""
        if len(key) < MIN_KEY_BYTES:
            raise Invalid(
                f"A signing secret is {PREFIX} and then at least {MIN_KEY_BYTES} bytes in base64."
            )
        keys.append(key)
    return keys


def _signatures(secret: str, name: str, timestamp: str, body: bytes) -> list[bytes]:
    signed = f"{name}.{timestamp}.".encode(errors="replace") + body
    return [b"v1," + base64.b64encode(hmac.digest(k, signed, "sha256")) for k in keys_of(secret)]


def signed_headers(secret: str, name: str, body: bytes) -> dict[str, str]:
    timestamp = str(int(time.time()))
    signature = b" ".join(_signatures(secret, name, timestamp, body)).decode()
    return dict(zip(_HEADERS, (name, timestamp, signature), strict=True))


def verify_webhook(
    body: bytes | str, headers: Mapping[str, str], secret: str, *, tolerance: float = 300
) -> dict[str, Any]:
    """The event in a request's raw body. Raises BadSignature if it is forged or stale."""
    if not isinstance(body, bytes | str):
        raise Invalid("Pass the request's raw body: parsed JSON has lost the signed bytes.")
    body = body.encode(errors="replace") if isinstance(body, str) else body
    given = {name.lower(): value for name, value in headers.items()}
    name, timestamp, signature = (given.get(header, "") for header in _HEADERS)
    expected = _signatures(secret, name, timestamp, body)
    if missing := [header for header in _HEADERS if not given.get(header)]:
        raise BadSignature(f"The request has no {missing[0]} header.")
    offered = signature.encode(errors="replace").split()
    if not any(hmac.compare_digest(one, other) for one in offered for other in expected):
        raise BadSignature("The signature does not match: the secret or the body differs.")
    if not timestamp.isdecimal() or abs(time.time() - float(timestamp)) > tolerance:
        raise BadSignature(f"The request was not signed within {tolerance:g} seconds of now.")
    event: dict[str, Any] = json.loads(body)
    return event
