"""Encrypting sources' URLs, what people give to an encrypted thread, and what runs take from it.

A thread's key is its store's. Where this process has not seen that key open anything, as with a
cipher that only the application has, it is the installation's secret key.
"""

import base64
from typing import Any

from Crypto.Cipher import AES
from django.utils.crypto import salted_hmac

from timetravel.errors import SourceError
from timetravel.formats.cipher import KEY_VARIABLE, given_key, proven_key

# Neither JSON nor an `AnyText` is ever stored with such a start.
ENCRYPTED = "\uffffencrypted:"
BY_STORE_KEY, _BY_SECRET_KEY = f"{ENCRYPTED}store:", f"{ENCRYPTED}secret:"


def _cipher(prefix: str, nonce: bytes | None = None) -> Any:
    from Crypto.Cipher import AES  # slow to import, and most stores are not encrypted

    secret = given_key() if prefix == BY_STORE_KEY else None
    key = salted_hmac("timetravel.values", "key", secret=secret, algorithm="sha256").digest()
    return AES.new(key, AES.MODE_GCM, nonce=nonce)


def best_prefix() -> str:
    """How the ciphertext starts that this process writes now."""
    return BY_STORE_KEY if proven_key() else _BY_SECRET_KEY


def encrypt(text: str) -> str:
    prefix = best_prefix()
    cipher = _cipher(prefix)
    data, tag = cipher.encrypt_and_digest(text.encode(errors="surrogatepass"))
    return prefix + base64.b64encode(cipher.nonce + tag + data).decode()


def decrypt(stored: str) -> str | None:
    """The clear text, or None if this process lacks the key or the text was altered."""
    prefix = BY_STORE_KEY if stored.startswith(BY_STORE_KEY) else _BY_SECRET_KEY
    try:
        raw = base64.b64decode(stored.removeprefix(prefix))
        clear: bytes = _cipher(prefix, raw[:16]).decrypt_and_verify(raw[32:], raw[16:32])
    except ValueError:
        return None
    return clear.decode(errors="surrogatepass")


def why_locked(stored: str) -> str:
    if stored.startswith(BY_STORE_KEY):
        return f"encrypted; set {KEY_VARIABLE} to the store's key to read it"
    return "encrypted with another secret key than this installation's"


def _key() -> bytes:
    return salted_hmac("timetravel.source", "url", algorithm="sha256").digest()


def encrypt_url(text: str) -> str:
    cipher = AES.new(_key(), AES.MODE_GCM)
    data, tag = cipher.encrypt_and_digest(text.encode())
    return base64.b64encode(cipher.nonce + tag + data).decode()


def decrypt_url(sealed: str) -> str:
    raw = base64.b64decode(sealed)
    cipher = AES.new(_key(), AES.MODE_GCM, nonce=raw[:16])
    try:
        return cipher.decrypt_and_verify(raw[32:], raw[16:32]).decode()
    except ValueError:
        raise SourceError(
            "The saved URL was encrypted with another secret key. Attach the store again."
        ) from None
