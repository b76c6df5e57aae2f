"""Decrypting what LangGraph's EncryptedSerializer wrote."""

import os

from .rows import Encoded
from .values import Unreadable

KEY_VARIABLE = "LANGGRAPH_AES_KEY"
_proven: set[str] = set()


def given_key() -> str:
    return os.environ.get(KEY_VARIABLE, "")


def has_key() -> bool:
    return bool(given_key())


def proven_key() -> bool:
    """Whether the key has opened a stored value. Only then is it safe to encrypt with."""
    return given_key() in _proven


def is_encrypted(value: Encoded) -> bool:
    return "+" in value.codec


def decrypt(value: Encoded) -> Encoded | Unreadable:
    """The clear bytes of a value. One that is not encrypted is returned as it is."""
    if not is_encrypted(value):
        return value
    codec, _, cipher = value.codec.partition("+")
    if not cipher:
        return value
    if cipher != "aes":
        return Unreadable(f"encrypted with {cipher[:40]!r}, a cipher that timetravel does not have")
    if len(value.data) < 32:
        return Unreadable("corrupt: too short to be an encrypted value")
    if not has_key():
        return Unreadable(f"encrypted; set {KEY_VARIABLE} to read it", sealed=True)
    from Crypto.Cipher import AES  # slow to import, and most stores are not encrypted

    nonce, tag, text = value.data[:16], value.data[16:32], value.data[32:]
    try:
        opener = AES.new(os.environ[KEY_VARIABLE].encode(), AES.MODE_EAX, nonce=nonce)
        clear = opener.decrypt_and_verify(text, tag)
    except ValueError:
        return Unreadable(f"encrypted, and {KEY_VARIABLE} is not its key", sealed=True)
    _proven.add(given_key())
    return Encoded(codec, clear)
