"""Values built to exhaust memory or stack. Run as a script, it reads each under a memory cap."""

import resource

import msgpack

from timetravel.formats.decoder import decode
from timetravel.formats.rows import Encoded
from timetravel.formats.spans import MAX_DEPTH, MAX_ELEMENTS, MAX_OBJECT_DEPTH, MAX_VALUE_BYTES
from timetravel.formats.values import Unreadable

MEMORY_CAP = 512 * 2**20
ALMOST = MAX_ELEMENTS - 10
JSON_OBJECT = b'{"lc":2,"type":"constructor","id":["a","B"],"args":['


def array(count):
    return b"\xdd" + count.to_bytes(4)


def mapping(count):
    return b"\xdf" + count.to_bytes(4)


def ext(code, data):
    return b"\xc9" + len(data).to_bytes(4) + bytes([code]) + data


def nest(levels, data, lead=b""):
    headers = b""
    for _ in range(levels):
        size = len(lead) + len(headers) + len(data)
        headers = b"\xc9" + size.to_bytes(4) + b"\x07" + lead + headers
    return headers + data


def numbers(count):
    return ext(6, msgpack.packb(["<f2", [count], "C", b"\x01\x3c" * count]))


def lying_headers():
    return array(ALMOST) * 500 + b"\xc0" * ALMOST


# Each name maps to a part of the reason for its refusal, its codec and its maker.
BOMBS = {
    "too many bytes": ("larger than", "bytes", lambda: bytes(MAX_VALUE_BYTES + 1)),
    "giant array header": ("corrupt", "msgpack", lambda: array(2**32 - 1)),
    "giant map header": ("corrupt", "msgpack", lambda: mapping(2**32 - 1)),
    "giant text header": ("corrupt", "msgpack", lambda: b"\xdb\xff\xff\xff\xff"),
    "giant object header": ("corrupt", "msgpack", lambda: b"\xc9\xff\xff\xff\xff\x07"),
    "nested giant headers": ("elements", "msgpack", lying_headers),
    "giant headers in an object": ("elements", "msgpack", lambda: ext(7, lying_headers())),
    "nested false headers": ("corrupt", "msgpack", lambda: array(10**6) * 500 + bytes(10**6)),
    "one level too deep": ("levels deep", "msgpack", lambda: b"\x91" * (MAX_DEPTH + 1) + b"\0"),
    "deep lists": ("levels deep", "msgpack", lambda: b"\x91" * 10**6 + b"\0"),
    "deep maps": ("levels deep", "msgpack", lambda: b"\x81\0" * 10**5 + b"\0"),
    "deep key": ("levels deep", "msgpack", lambda: b"\x81" + b"\x91" * 1000 + b"\0\0"),
    "deep json": ("levels deep", "json", lambda: b"[" * 10**6),
    "deep lists across objects": ("levels deep", "msgpack", lambda: nest(30, b"\0", b"\x91" * 900)),
    "one object too deep": ("objects nested", "msgpack", lambda: nest(MAX_OBJECT_DEPTH + 1, b"\0")),
    "deep objects": ("objects nested", "msgpack", lambda: nest(5000, b"\0")),
    "deep json objects": ("objects nested", "json", lambda: JSON_OBJECT * 190 + b"]}" * 190),
    "a large text in nested objects": (
        "objects nested",
        "msgpack",
        lambda: nest(30, msgpack.packb(bytes(MAX_VALUE_BYTES // 3))),
    ),
    "one long list": ("elements", "msgpack", lambda: array(3 * 10**7) + b"\x90" * 3 * 10**7),
    "lists that end in lists": (
        "elements",
        "msgpack",
        lambda: (array(10**6 + 1) + bytes(10**6)) * 60 + b"\0",
    ),
    "one long map": ("elements", "msgpack", lambda: mapping(3 * 10**7) + bytes(6 * 10**7)),
    "lists spread over objects": (
        "elements",
        "msgpack",
        lambda: array(60) + ext(7, array(10**6) + bytes(10**6)) * 60,
    ),
    "many arrays": ("elements", "msgpack", lambda: array(30) + numbers(10**6) * 30),
    "json elements": ("elements", "json", lambda: b"[" + b"{}," * 10**7 + b"0]"),
    "json strings": ("elements", "json", lambda: b"[" + b'"",' * 10**7 + b"0]"),
}

if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_CAP, MEMORY_CAP))
    for name, (_, codec, make) in BOMBS.items():
        value = decode(Encoded(codec, make()))
        print(name, value.reason if isinstance(value, Unreadable) else "read", sep=": ", flush=True)
        del value
