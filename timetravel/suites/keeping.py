"""Keeping what is derived from a thread's values: compressed, and encrypted if the thread is."""

import json
import os
import zlib
from typing import Any

from Crypto.Cipher import AES

from timetravel.errors import Invalid
from timetravel.formats.cipher import KEY_VARIABLE, decrypt, has_key
from timetravel.formats.rows import Encoded
from timetravel.formats.values import Unreadable
from timetravel.models import Thread

_CLEAR, _SEALED = b"z", b"a"


def keep(value: Any, thread: Thread) -> bytes:
    data = zlib.compress(json.dumps(value).encode())
    if not (thread.encrypted and has_key()):  # without the key, none of its values was read
        return _CLEAR + data
    cipher = AES.new(os.environ[KEY_VARIABLE].encode(), AES.MODE_EAX)
    text, tag = cipher.encrypt_and_digest(data)
    return _SEALED + bytes(cipher.nonce) + tag + text


def recall(kept: bytes | memoryview) -> Any:
    form, data = bytes(kept[:1]), bytes(kept[1:])
    clear = decrypt(Encoded("zlib+aes" if form == _SEALED else "zlib", data))
    if isinstance(clear, Unreadable):
        raise Invalid(f"The case is {clear.reason}.")
    return json.loads(zlib.decompress(clear.data))
