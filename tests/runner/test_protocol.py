"""The messages between the server and the runner, as bytes."""

import json
import math
from decimal import Decimal
from enum import StrEnum
from typing import get_args

import pytest

from timetravel.formats.rows import CheckpointRow, Encoded, Key, WriteRow
from timetravel.formats.values import Typed, Unreadable
from timetravel.runner.program import VERBS
from timetravel.runner.protocol.forks import Fork, ForkJob
from timetravel.runner.protocol.messages import (
    JobDone,
    JobRequest,
    StoreAccess,
    Verb,
    decode,
    encode,
)

VALUES = {
    "scalars": [None, True, 1, 1.0, -0.0, 0.1 + 0.2, "", "a\nb\0\u2028é"],
    "long integers": [2**53 + 1, 2**64, -(2**200)],
    "not finite": [math.nan, math.inf, -math.inf],
    "lone surrogates": ["\udc80", "\ud83d" + "\ude00", "\U0001f600", {"\ud800": 1}],
    "collections": [(), (1, [2, (3,)]), {1}, frozenset({"a"})],
    "keys": {1: "a", "1": "b", None: "c", (1, 2): "d", b"k": "e", 1.5: "f"},
    "look-alikes": [{"$": "tuple", "value": [1]}, {"$": None}, {"$": "Key", "ns": ""}],
    "decimals": [Decimal("1.10"), Decimal("-0"), Decimal("NaN"), Decimal("1E+999")],
    "bytes": [b"", b"\n", bytes(range(256)), b"\n"],
    "decoded values": [Typed("uuid", "UUID", "0" * 32), Unreadable("too deep"), Key("", "1")],
}


@pytest.mark.parametrize("value", VALUES.values(), ids=VALUES)
def test_a_value_arrives_as_it_was_sent(value):
    assert ascii(decode(encode(JobDone(value))).result) == ascii(value)


def test_an_integer_arrives_that_is_too_long_to_print():
    assert decode(encode(-(10**5000))) == -(10**5000)


@pytest.mark.parametrize(
    "wrap", [lambda v: [v], lambda v: (v,), lambda v: {"a": v}, lambda v: {1: v}]
)
def test_a_value_arrives_that_is_twice_as_deep_as_a_stored_one_may_be(wrap):
    value = 0
    for _ in range(400):
        value = wrap(value)
    assert decode(encode(value)) == value


def test_a_job_is_a_line_of_strict_json_and_then_its_rows_bytes():
    body, blob = Encoded("msgpack", b"\x80\n"), Encoded("bytes", b"\xff")
    rows = [CheckpointRow("t", "", "1", None, body, body, {"file": blob})]
    writes = [WriteRow("t", "", "1", "task", -1, "", "file", blob)]
    job = ForkJob("t", Key("", "1"), rows, writes, fork=Fork(edits={"rate": math.inf}))
    request = JobRequest("fork", None, (job,))
    line, _, binary = encode(request).partition(b"\n")
    assert json.loads(line, parse_constant=pytest.fail)["verb"] == "fork"
    assert binary == b"\x80\n\x80\n\xff\xff"
    assert (arrived := decode(encode(request))) == request
    assert arrived.arguments[0].writes[0].value.codec == "bytes"


def test_an_applications_subclass_arrives_as_its_built_in_type():
    class Node(StrEnum):
        PAY = "pay"

    assert (
        ascii(decode(encode({Node.PAY: [Node.PAY, bytearray(b"a")]}))) == "{'pay': ['pay', b'a']}"
    )


def test_no_other_class_is_sent_or_built():
    with pytest.raises(TypeError, match="type complex cannot pass"):
        encode(JobDone(1j))
    for line in (b'{"$":"Path"}', b'{"$":"Key","ns":"","checkpoint_id":"","more":1}', b"paid"):
        with pytest.raises(ValueError):
            decode(line + b"\n")


def test_a_stores_address_stays_out_of_tracebacks():
    assert "secret" not in repr(JobRequest("trim", store=StoreAccess("postgresql://a:secret@b")))


def test_the_runner_knows_every_verb():
    assert VERBS.keys() == set(get_args(Verb))
