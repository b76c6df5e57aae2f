import dataclasses
import datetime as dt
import enum
import typing
import uuid
from decimal import Decimal
from typing import Any

import pytest
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from pydantic import BaseModel, SecretStr, field_validator

from tests.corpus import graphs as corpus
from tests.runner.harness import Thread, wire
from timetravel.formats.values import MASK
from timetravel.runner.fields import StateChannel
from timetravel.runner.values import Misfit, coerce, shown


class Speed(enum.Enum):
    SLOW = "slow"
    FAST = "fast"


class Card(BaseModel):
    number: SecretStr
    limit: Decimal = Decimal(0)


class Bank(BaseModel):
    iban: str

    @field_validator("iban")
    @classmethod
    def capitals(cls, iban):
        return iban.upper()


@dataclasses.dataclass
class Line:
    price: Decimal
    count: int = 1


class Untyped(typing.TypedDict):
    price: Decimal


def edit(old, data, declared=Any):
    return coerce("field", data, old, StateChannel(declared))


def test_neighbours_of_an_edit_keep_their_objects():
    old = {"key": SecretStr("s3"), "rates": {1: Decimal("0.50")}, "ratio": 1.0, "note": "a"}
    new = edit(old, {**shown(old), "ratio": 1, "note": "b"}, dict[str, Any])
    assert new == {**old, "note": "b"}
    assert all(new[name] is old[name] for name in ("key", "rates", "ratio"))


@pytest.mark.parametrize(
    ("old", "data", "new"),
    [
        (Decimal("1.10"), "2.50", Decimal("2.50")),
        (Decimal("1.10"), 0.1, Decimal("0.1")),
        (1.5, 2, 2.0),
        (Speed.SLOW, "fast", Speed.FAST),
        (dt.date(2024, 1, 1), "2025-02-03", dt.date(2025, 2, 3)),
        (
            dt.datetime(2024, 1, 1),
            "2025-02-03T04:05Z",
            dt.datetime(2025, 2, 3, 4, 5, tzinfo=dt.UTC),
        ),
        (dt.timedelta(1), "2 days, 1:00:00", dt.timedelta(2, 3600)),
        (uuid.UUID(int=1), str(uuid.UUID(int=2)), uuid.UUID(int=2)),
        (b"a", "AP8=", b"\x00\xff"),
        (SecretStr("old"), "new", SecretStr("new")),
        ({1, 2}, [3, 1], {1, 3}),
        ({1: "a"}, {"1": "b", "2": "c"}, {1: "b", 2: "c"}),
        ([Decimal(1)], ["1", "2"], [Decimal(1), Decimal(2)]),
        (Line(Decimal(1)), {"price": "2", "count": 3}, Line(Decimal(2), 3)),
        (Card(number="42"), {"number": MASK, "limit": "9"}, Card(number="42", limit=9)),
        (Decimal(1), None, None),
    ],
)
def test_a_changed_part_takes_the_type_that_it_replaces(old, data, new):
    result = edit({"part": old}, {"part": data})["part"]
    assert (result, type(result)) == (new, type(new))


@pytest.mark.parametrize(
    ("old", "data", "declared", "new"),
    [
        (None, "1.50", Decimal | None, Decimal("1.50")),
        (None, {"price": "2"}, Line, Line(Decimal(2))),
        (Card(number="1"), {"iban": "NO93"}, Card | Bank, Bank(iban="NO93")),
        ({"price": Decimal(1)}, {"price": "2"}, Untyped, {"price": Decimal(2)}),
    ],
)
def test_the_declared_type_converts_what_the_old_value_cannot(old, data, declared, new):
    assert edit(old, data, declared) == new


@pytest.mark.parametrize(
    ("old", "data", "declared", "reason"),
    [
        (Decimal(1), "1,50", Any, "is a Decimal"),
        (Decimal(1), "NaN", Any, "is a Decimal"),
        (Speed.SLOW, "warp", Any, "is a Speed"),
        (1, True, int, "would be stored as 1"),
        (1, "2", int, "would be stored as 2"),
        ({1}, [2, 2], Any, "1 items, not 2"),
        (None, {"iban": "NO93", "bic": "X"}, Bank, "bic would be dropped"),
        (Bank(iban="A"), {"iban": "B", "bic": "X"}, Any, "no field 'bic'"),
        (Bank(iban="A"), {"iban": "no93"}, Bank, "would be stored as 'NO93'"),
        ({"a": SecretStr("s")}, {"b": MASK}, Any, "is masked"),
        ([SecretStr("a"), SecretStr("b")], [MASK], Any, "is masked"),
        (
            [Card(number="1"), Card(number="2", limit=2)],
            [{"number": MASK, "limit": "3"}],
            Any,
            "mask",
        ),
    ],
)
def test_an_edit_that_would_not_be_stored_as_typed_is_refused(old, data, declared, reason):
    with pytest.raises(Misfit, match=reason):
        edit(old, data, declared)


def test_reordered_items_keep_their_own_secrets():
    old = [{"id": n, "key": SecretStr(f"key {n}"), "note": ""} for n in (1, 2)]
    new = edit(old, [{**shown(old[1]), "note": "x"}, shown(old[0])])
    assert new == [{**old[1], "note": "x"}, old[0]]


def test_a_message_keeps_what_the_edit_did_not_touch():
    old = [ToolMessage("a", tool_call_id="c", id="1", artifact={"sum": Decimal(3)})]
    assert edit(old, [{**shown(old[0]), "content": "b"}]) == [
        old[0].model_copy(update={"content": "b"})
    ]


@pytest.mark.parametrize(
    "data",
    [
        "hello",
        [{"content": "no type"}],
        [{"type": "tool", "content": "no call id"}],
        [{"type": "remove", "id": "1", "content": ""}],
        shown([HumanMessage("a", id="1"), AIMessage("b", id="1")]),
    ],
)
def test_a_malformed_list_of_messages_is_refused(data):
    with pytest.raises(Misfit):
        edit([HumanMessage("a", id="1")], data)


def test_every_stored_type_survives_an_edit_beside_it(store):
    graph = wire(dict, {"keep": lambda state: state}).compile(interrupt_before=["keep"])
    thread = Thread(store, graph).invoke({"all": corpus.RICH})
    thread.decide(edits={"all": {**shown(corpus.RICH), "price": "5.00"}})
    assert thread.values == {"all": {**corpus.RICH, "price": Decimal("5.00")}}


def test_text_that_postgres_cannot_store_is_refused_before_the_start(postgres_store):
    thread = Thread(postgres_store, corpus.static_pause).invoke(corpus.GO)
    assert thread.refusal(edits={"topic": "a\0b"}).field == "edits.topic"
