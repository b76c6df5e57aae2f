"""Encrypting a source's URL, so that a copy of the archive does not give away its password."""

import base64

from Crypto.Cipher import AES
from django.utils.crypto import salted_hmac

from timetravel.errors import SourceError


def _key() -> bytes:
    return salted_hmac("timetravel.source", "url", algorithm="sha256").digest()


def seal(text: str) -> str:
    cipher = AES.new(_key(), AES.MODE_GCM)
    data, tag = cipher.encrypt_and_digest(text.encode())
    return base64.b64encode(cipher.nonce + tag + data).decode()


def unseal(sealed: str) -> str:
    raw = base64.b64decode(sealed)
    cipher = AES.new(_key(), AES.MODE_GCM, nonce=raw[:16])
    try:
        return cipher.decrypt_and_verify(raw[32:], raw[16:32]).decode()
    except ValueError:
        raise SourceError(
            "The saved URL was encrypted with another secret key. Attach the store again."
        ) from None
