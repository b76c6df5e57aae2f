"""Encrypting sources' URLs, what people give to an encrypted thread, and what runs take from it.

A thread's key is its store's. Where this process has not seen that key open anything, as with a
cipher that only the application has, it is the installation's secret key.
"""

import base64
from typing import Any

from django.utils.crypto import salted_hmac

from timetravel.errors import SourceError
from timetravel.formats.cipher import KEY_VARIABLE, given_key, proven_key

# Neither JSON nor an `AnyText` is ever stored with such a start.
ENCRYPTED = "\uffffencrypted:"
BY_STORE_KEY, _BY_SECRET_KEY = f"{ENCRYPTED}store:", f"{ENCRYPTED}secret:"


def _encrypted(key: bytes, clear: bytes) -> str:
    cipher = _cipher(key)
    data, tag = cipher.encrypt_and_digest(clear)
    return base64.b64encode(cipher.nonce + tag + data).decode()


def _decrypted(key: bytes, text: str) -> bytes:
    """Raises `ValueError` for another key, or a text that was altered."""
    raw = base64.b64decode(text)
    return bytes(_cipher(key, raw[:16]).decrypt_and_verify(raw[32:], raw[16:32]))


def _cipher(key: bytes, nonce: bytes | None = None) -> Any:
    from Crypto.Cipher import AES  # slow to import, and most stores are not encrypted

    return AES.new(key, AES.MODE_GCM, nonce=nonce)


def encrypt_with(key: bytes, text: str) -> str:
    return _encrypted(key, text.encode())


def decrypt_with(key: bytes, stored: str) -> str:
    return _decrypted(key, stored).decode()


def _values_key(prefix: str) -> bytes:
    secret = given_key() if prefix == BY_STORE_KEY else None
    return salted_hmac("timetravel.values", "key", secret=secret, algorithm="sha256").digest()


def best_prefix() -> str:
    """How the ciphertext starts that this process writes now."""
    return BY_STORE_KEY if proven_key() else _BY_SECRET_KEY


def encrypt(text: str) -> str:
    prefix = best_prefix()
    return prefix + _encrypted(_values_key(prefix), text.encode(errors="surrogatepass"))


def decrypt(stored: str) -> str | None:
    """The clear text, or None if this process lacks the key or the text was altered."""
    prefix = BY_STORE_KEY if stored.startswith(BY_STORE_KEY) else _BY_SECRET_KEY
    try:
        clear = _decrypted(_values_key(prefix), stored.removeprefix(prefix))
    except ValueError:
        return None
    return clear.decode(errors="surrogatepass")


def why_locked(stored: str) -> str:
    if stored.startswith(BY_STORE_KEY):
        return f"encrypted; set {KEY_VARIABLE} to the store's key to read it"
    return "encrypted with another secret key than this installation's"


def _url_key() -> bytes:
    return salted_hmac("timetravel.source", "url", algorithm="sha256").digest()


def encrypt_url(text: str) -> str:
    return _encrypted(_url_key(), text.encode())


def decrypt_url(stored: str) -> str:
    try:
        return _decrypted(_url_key(), stored).decode()
    except ValueError:
        raise SourceError(
            "The saved URL was encrypted with another secret key. Attach the store again."
        ) from None
