import json
import subprocess
import sys

import msgpack
import numpy as np
import pytest

from tests.formats import bombs
from tests.formats.stored import as_json, packed, reread
from timetravel.formats.decoder import decode
from timetravel.formats.diffs import diff_fields
from timetravel.formats.rows import OVERSIZE, Encoded
from timetravel.formats.spans import (
    MAX_DEPTH,
    MAX_ELEMENTS,
    MAX_OBJECT_DEPTH,
    MAX_VALUE_BYTES,
    count_elements,
)
from timetravel.formats.values import plain, types_in


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_AS")
def test_every_bomb_is_refused_within_a_memory_cap():
    command = [sys.executable, bombs.__file__]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stdout + result.stderr
    reasons = dict(line.split(": ", 1) for line in result.stdout.splitlines())
    assert reasons.keys() == bombs.BOMBS.keys()
    assert {name: why for name, why in reasons.items() if bombs.BOMBS[name][0] not in why} == {}


def test_a_value_that_was_too_large_to_copy_says_so():
    assert decode(Encoded(OVERSIZE, b"99999999")).reason == "larger than the limit of 64 MiB"


def test_the_deepest_value_allowed_can_be_shown_and_compared():
    def deepest(leaf):
        lists = b"\x91" * (MAX_DEPTH - MAX_OBJECT_DEPTH - 1)
        return decode(Encoded("msgpack", b"\x91" + bombs.nest(MAX_OBJECT_DEPTH, lists + leaf)))

    one, other = deepest(b"\1"), deepest(b"\2")
    assert json.dumps(plain(one)).strip("[]") == "1"
    assert list(types_in(one)) == [("/0", "DeltaSnapshot")]
    [change] = diff_fields({"x": one}, {"x": other})
    assert change.as_json()["kind"] == "changed"


def test_the_longest_list_allowed_is_read_and_a_longer_one_is_not():
    numbers = [0.5] * (MAX_ELEMENTS - 1)
    assert decode(packed(numbers)) == numbers
    assert "elements" in decode(packed([*numbers, 0.5, 0.5])).reason


def test_elements_are_counted_through_lists_maps_and_embeddings():
    value = {"a": [[0.5, 1.5], [0.5, [], "x"]], "b": {1: [2.5]}}
    assert count_elements(msgpack.packb(value), limit=100) == 11


def test_a_text_of_nearly_the_largest_size_is_read_inside_two_objects():
    text = "x" * (MAX_VALUE_BYTES - 1000)
    value = decode(Encoded("msgpack", bombs.nest(2, msgpack.packb(text))))
    assert len(plain(value)) == len(text)


def test_commas_inside_a_json_text_are_not_elements():
    table = '"' + "1," * (MAX_ELEMENTS + 1)
    assert decode(as_json({"table": table})) == {"table": table}


def test_an_array_too_large_to_list_keeps_its_bytes():
    assert reread(np.zeros(MAX_ELEMENTS + 1, "u1")).value == bytes(MAX_ELEMENTS + 1)
