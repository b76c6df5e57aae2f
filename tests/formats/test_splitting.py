import random

import msgpack
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from langchain_core.messages import HumanMessage
from langgraph.checkpoint.base import empty_checkpoint
from langgraph.checkpoint.serde.types import _DeltaSnapshot

from tests.formats.stored import dump, messages, mutate, scalars, values
from timetravel.formats.rows import Encoded
from timetravel.formats.spans import BLOCK_SIZE, Joiner, Splitter


def checkpoint(**channels):
    return dump(empty_checkpoint() | {"channel_values": channels})


WRAPPERS = {
    "list": dump,
    "input": lambda items: dump({"messages": items, "user": "u-1"}),
    "snapshot": lambda items: dump(_DeltaSnapshot(items)),
    "checkpoint": lambda items: checkpoint(messages=items, step=len(items)),
    "snapshot in a checkpoint": lambda items: checkpoint(messages=_DeltaSnapshot(items)),
}


class Thread:
    """Keeps items as an archive would, and may start a new Splitter between values."""

    def __init__(self):
        self.items, self.known, self.saved, self.fetches = {}, {}, [], []
        self.restart()

    def restart(self):
        self.splitter = Splitter(self.known, len(self.items))

    def save(self, value, whole=False):
        parts = self.splitter.checkpoint(value) if whole else self.splitter.value(value, "channel")
        for number, digest, data in reversed(self.splitter.new_items):
            if number in self.items:
                break
            self.items[number], self.known[digest] = data, number
        self.saved.append((parts, value.data))

    def fetch(self, numbers):
        self.fetches.append(numbers)
        return {number: self.items[number] for number in numbers}

    def assert_rebuilds(self):
        joiner = Joiner(self.fetch)
        for parts, data in self.saved:
            assert joiner.join(parts) == data

    def stored(self):
        return [*self.items.values(), *(msgpack.packb(parts) for parts, _ in self.saved)]


def conversation(length):
    return [HumanMessage(f"<turn {n}> " + "words " * 20, id=str(n)) for n in range(length)]


# Each edit replaces a slice with a repeated run, which covers growing, shrinking and rewriting.
edits = st.tuples(
    st.none() | st.integers(0, 80),
    st.integers(0, 80),
    st.lists(scalars | messages, max_size=3),
    st.sampled_from([1, 1, 20]),
    st.booleans(),
)


@pytest.mark.parametrize("wrapper", WRAPPERS)
@settings(max_examples=25)
@given(st.lists(edits, min_size=2, max_size=8))
def test_a_list_is_rebuilt_exactly_as_it_grows_shrinks_and_is_edited(wrapper, history):
    thread, items = Thread(), []
    for at, removed, added, repeats, restart in history:
        at = len(items) if at is None else at
        items[at : at + removed] = added * repeats
        if restart:
            thread.restart()
        thread.save(WRAPPERS[wrapper](items), whole="checkpoint" in wrapper)
    thread.assert_rebuilds()


@settings(max_examples=50)
@given(st.lists(values, min_size=1, max_size=4))
@pytest.mark.slow
def test_any_values_that_langgraph_writes_are_rebuilt_exactly(history):
    thread = Thread()
    for value in history:
        thread.save(dump(value))
        thread.save(checkpoint(first=value, all=history), whole=True)
    thread.assert_rebuilds()


@given(
    st.sampled_from([b"", b"\x92", b"\xdc\x00\x30", b"\x82", b"\xc7\x60\x07", b"\xdd"]),
    st.binary(max_size=30) | st.binary(min_size=100, max_size=200),
    st.sampled_from(["msgpack", "msgpack", "json", "msgpack+aes"]),
)
def test_arbitrary_bytes_are_rebuilt_exactly(header, body, codec):
    thread = Thread()
    for whole in (False, True):
        thread.save(Encoded(codec, header + body), whole)
    thread.assert_rebuilds()


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_damaged_values_are_rebuilt_exactly_and_do_not_harm_their_neighbours(wrapper):
    thread, chance = Thread(), random.Random(1)
    intact = WRAPPERS[wrapper]([*conversation(2), *range(600), "x" * 60, None])
    for _ in range(400):
        for data in (mutate(intact.data, chance), intact.data):
            thread.save(Encoded("msgpack", data), whole="checkpoint" in wrapper)
    thread.assert_rebuilds()


def test_headers_that_are_longer_than_they_need_be_are_kept():
    text = b"\xdb\x00\x00\x00\x40" + b"t" * 64
    one = b"\xcf" + (1).to_bytes(8)
    body = text + one + text
    thread = Thread()
    for header in (b"\x93", b"\xdc\x00\x03", b"\xdd\x00\x00\x00\x03"):
        array = header + body
        thread.save(Encoded("msgpack", array))
        thread.save(Encoded("msgpack", array + b"trailing"))
        thread.save(Encoded("msgpack", b"\xc9" + len(array).to_bytes(4) + b"\x07" + array))
        twice = b"\xdf\x00\x00\x00\x02" + (b"\xd9\x01k" + array) * 2
        thread.save(Encoded("msgpack", b"\xde\x00\x01\xd9\x0echannel_values" + twice), whole=True)
    thread.assert_rebuilds()
    assert thread.items == {0: text, 1: one}


def test_each_message_is_stored_once_whatever_holds_it():
    thread, turns = Thread(), conversation(70)
    for length in range(1, 71):
        for name, wrap in WRAPPERS.items():
            thread.save(wrap(turns[:length]), whole="checkpoint" in name)
        thread.save(dump(turns[length // 2 : length]))
        thread.restart()
    thread.assert_rebuilds()
    stored = b"".join(thread.stored())
    assert [stored.count(f"<turn {n}>".encode()) for n in range(70)] == [1] * 70


@pytest.mark.slow
@pytest.mark.parametrize("element", [lambda n: f"{n:060}", float], ids=["long", "short"])
def test_a_growing_list_takes_nearly_linear_space(element):
    def size(steps):
        thread, items = Thread(), []
        for step in range(steps):
            items.append(element(step))
            thread.save(dump(items))
        return sum(map(len, thread.stored()))

    # Both lengths end on a full block of blocks, so they compare like with like.
    # Whole copies would take four times the space.
    assert size(2 * BLOCK_SIZE**2) < 2.2 * size(BLOCK_SIZE**2)


def test_blocks_of_blocks_are_fetched_a_level_at_a_time_and_only_once():
    thread = Thread()
    items = [f"{n:060}" for n in range(BLOCK_SIZE**2 + BLOCK_SIZE + 1)]
    thread.save(dump(items))
    thread.save(dump(items))
    thread.assert_rebuilds()
    assert [len(numbers) for numbers in thread.fetches] == [3, 2 * BLOCK_SIZE, BLOCK_SIZE**2]
