"""Bytes as LangGraph stores them, and ways to damage them."""

import json

import msgpack
from hypothesis import strategies as st
from langchain_core.messages import AIMessage, HumanMessage
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

from timetravel.formats.decoder import decode
from timetravel.formats.rows import Encoded

SERDE = JsonPlusSerializer()
# Bytes that open a container, an object or a long length, where damage does the most.
TAGS = b'\x00\x80\x81\x90\x91\x93\xa0\xc0\xc1\xc4\xc7\xc9\xcb\xd4\xd6\xdc\xdd\xde\xdf\xff[{"\\'

scalars = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-(2**63), 2**64 - 1),
    st.floats(),
    st.text(max_size=20),
    st.text("ab é漢", min_size=50, max_size=120),
    st.binary(max_size=60),
    st.dates(),
    st.decimals(),
    st.uuids(),
)
messages = st.builds(
    lambda kind, text, number: kind(text, id=f"m{number}"),
    st.sampled_from([HumanMessage, AIMessage]),
    st.text(max_size=30),
    st.integers(0, 9),
)
values = st.recursive(
    scalars | messages,
    lambda inner: (
        st.lists(inner, max_size=5)
        | st.dictionaries(st.text(max_size=4) | st.integers(0, 3), inner, max_size=10)
    ),
    max_leaves=10,
)


def dump(value):
    return Encoded(*SERDE.dumps_typed(value))


def reread(value):
    return decode(dump(value))


def packed(value):
    return Encoded("msgpack", msgpack.packb(value))


def as_json(value):
    return Encoded("json", json.dumps(value).encode())


def ext(code, *payload):
    return msgpack.ExtType(code, msgpack.packb(payload))


def envelope(path, **fields):
    return {"lc": 2, "type": "constructor", "id": path.split("."), **fields}


def mutate(data, random):
    data = bytearray(data)
    for _ in range(random.choice([1, 1, 1, 2, 5])):
        at = random.randrange(len(data) + 1)
        source = random.randrange(len(data) + 1)
        start, stop, new = random.choice(
            [
                (at, at + 1, random.randbytes(1)),
                (at, at + 1, bytes([random.choice(TAGS)])),
                (at, at + 1, bytes([random.choice(TAGS)])),
                (at, at, data[source : source + 20]),
                (at, at + random.randrange(8), b""),
                (at, len(data), b""),
            ]
        )
        data[start:stop] = new
    return bytes(data)
